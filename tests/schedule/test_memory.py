"""Compiling for very many pairs of ranks either fits in memory or stops with a LimitError."""

import subprocess
import sys
import tracemalloc

import pytest

import affinec
from affinec.geometry import meter


def rows_to_columns(ranks, target="split(w, 1, r)"):
    return (
        f"tensor w : bf16[65536, 65536]\nlayout a on mesh(r = {ranks}) {{ w = split(w, 0, r) }}\n"
        f"layout b on mesh(r = {ranks}) at {ranks} {{ w = {target} }}\nreshard a -> b"
    )


def test_a_pair_of_ranks_takes_so_little_that_2048_by_2048_fit_in_2_gib():
    spec = affinec.parse(rows_to_columns(256))
    tracemalloc.start()
    try:
        assert affinec.compile(spec).digest
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak / 256**2 < 2**31 / 2048**2


@pytest.mark.parametrize(
    ("text", "stage"),
    [(rows_to_columns(512), "planning 262,144 regions"), (rows_to_columns(1024, "w"), "scheduling 1,048,576 routes")],
    ids=["regions", "routes"],
)
def test_a_stage_that_cannot_fit_in_its_container_is_refused(text, stage, tmp_path, monkeypatch):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text(f"{64 << 20}\n")
    monkeypatch.setattr(meter, "_CONTAINER_LIMITS", [tmp_path / name for name in ("none", "unlimited", "limited")])
    with pytest.raises(affinec.LimitError, match=f"{stage} needs at least .* limit of 64 MiB"):
        affinec.compile(affinec.parse(text))


def test_a_refused_allocation_is_a_limit_error():
    script = f"""
import resource
import affinec
spec, compile = affinec.parse({rows_to_columns(512)!r}), affinec.compile
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (40 << 20),) * 2)
try:
    compile(spec)
except affinec.LimitError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "compiling needs more memory than this process may use" in done.stdout, done.stderr
