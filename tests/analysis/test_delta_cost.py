"""`inspect --changed`. tests/runtime/delta/test_deltas.py compares its bytes with those of real runs."""

import json
import subprocess
import sys

import pytest

import affinec
from affinec.ir.topology import Link
from tests.support import halves

SLOW = affinec.Topology(1, inter_node=Link(125e6, 1e-4))


def test_a_delta_run_pays_on_a_slow_link_only():
    spec = affinec.parse(halves(4096, 4096).replace("f32", "bf16"))
    slow, fast = (affinec.inspect(spec, topology, changed="1%") for topology in (SLOW, None))
    assert slow.delta.wire_bytes == pytest.approx(0.01 * 1.5 * slow.network_bytes / 2, rel=0.05)
    assert slow.delta.snapshot_bytes == slow.network_bytes / 2
    assert slow.delta.seconds < slow.seconds / 10 and fast.delta.seconds > fast.seconds
    assert "delta run" in slow.html() and "delta" not in affinec.inspect(spec).to_json()
    assert affinec.inspect(spec, SLOW, changed=0).delta.wire_bytes == 0
    everything = affinec.inspect(spec, SLOW, changed=1).delta
    assert (everything.wire_bytes, everything.seconds) == (slow.network_bytes, slow.seconds)


def test_sums_are_priced_in_full_and_a_lone_process_sends_nothing():
    sums = affinec.inspect(affinec.parse(halves().replace("split(w, 0, r)", "partial(w, r)")), changed=0.01)
    assert sums.delta.wire_bytes == sums.network_bytes > 0
    assert affinec.inspect(affinec.parse(halves(ranks=1)), changed=0.01).delta[1:4] == (0, 0, 0)


@pytest.mark.parametrize("changed", ["", "%", "101%", "-1%", "1", "0.5", 2, "nan%", "one", "1%%", True, [0.1]])
def test_what_is_no_share_is_refused(changed):
    with pytest.raises(affinec.AffinecError, match="from 0% to 100%, such as 1%"):
        affinec.inspect(affinec.parse(halves()), changed=changed)


def test_the_command(tmp_path):
    affinec.compile(affinec.parse(halves())).save(tmp_path / "a.aprog")
    command = [sys.executable, "-m", "affinec", "inspect", tmp_path / "a.aprog", "--changed", "2.5%", "--json"]
    assert json.loads(subprocess.check_output(command))["delta"]["changed_share"] == 0.025
