import sys

import pytest

import affinec
from affinec.analysis import estimate
from affinec.cli import main
from tests.support import halves


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_shows_progress_and_never_among_the_results(is_terminal, tmp_path, monkeypatch, capsys):
    (spec := tmp_path / "halves.shard").write_text(halves())
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(spec), "--json"])
    printed = capsys.readouterr()
    assert printed.out.startswith("{") and printed.out.endswith("}\n")
    assert ("compiling" in printed.err and "simulating" in printed.err) if is_terminal else not printed.err


def test_the_share_that_is_done_rises_to_the_end(monkeypatch):
    monkeypatch.setattr(estimate, "MAX_LISTED", 0)
    program, shares = affinec.compile(affinec.parse(halves()), budget=affinec.StagingBudget(64, 640)), []
    affinec.inspect(program, progress=shares.append)
    assert shares == sorted(shares) and shares[0] == 0 and 0.9 < shares[-1] <= 1
