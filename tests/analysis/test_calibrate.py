import subprocess
import sys
from dataclasses import astuple, replace

import pytest
import torch.distributed as dist

import affinec
from affinec.analysis.replay import replay
from affinec.calibration import measure
from affinec.calibration.fit import fitted_topology
from affinec.calibration.probes import COPY_PROBES, LINK_PROBES
from affinec.cli import main
from affinec.ir.topology import Copier, Link
from tests.launch import launch


def test_the_fit_finds_the_cluster_that_gave_the_times():
    cluster = affinec.Topology(
        2, Link(9e9, 3e-5, 1e-5, shared_memory=True), Link(2e9, 9e-5, 3e-5, 0.7), Copier(7e9, 4e-8, 3e-9), 2e-4, 5e-7
    )
    measured = {"nodes": 2, "processes_per_node": 2, "scale": 0.5}
    for name, probes in (("intra_node", LINK_PROBES | COPY_PROBES), ("inter_node", LINK_PROBES)):
        programs = {key: probe.scaled(0.5).program(2, 2, name == "inter_node") for key, probe in probes.items()}
        seconds = {key: affinec.inspect(program, cluster).seconds for key, program in programs.items()}
        measured[name] = {"seconds": seconds, "shared_memory": name == "intra_node"}
    found = fitted_topology(measured)
    for name in ("intra_node", "inter_node", "copy"):
        assert astuple(getattr(found, name)) == pytest.approx(astuple(getattr(cluster, name)), rel=0.1), name
    assert (found.per_run, found.per_buffer) == pytest.approx((2e-4, 5e-7), rel=0.1)


@pytest.mark.parametrize("across", [False, True])
def test_a_probe_uses_one_kind_of_link(across):
    program = LINK_PROBES["messages and copies"].scaled(0.001).program(3, 4, across)
    report = affinec.inspect(program, affinec.Topology(4))
    assert replay(program) and report.inter_node_bytes == report.network_bytes * across
    assert {row[1:4] for row in report.processes} == {(3 * 3 * 5120,) * 3}


def test_hosts_must_be_alike_and_in_order():
    assert measure.node_size([7, 7, 3, 3]) == 2
    for hosts in ([1, 2, 1, 2], [1, 1, 2]):
        with pytest.raises(affinec.TransferError, match="host by host"):
            measure.node_size(hosts)


def measure_as_two_hosts():
    measure.host.host_identity = lambda: f"host {dist.get_rank() // 2}"
    return measure.measure("cpu", "auto", 1, 0.01)


def test_two_hosts_measure_both_links():
    topology = fitted_topology(launch(measure_as_two_hosts, 4)[0])
    assert topology.processes_per_node == 2
    assert topology.intra_node.shared_memory and not topology.inter_node.shared_memory
    assert topology.inter_node != affinec.Topology().inter_node


@pytest.mark.parametrize("torchrun", [False, True])
def test_the_command_writes_a_topology(tmp_path, torchrun):
    starter = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"] * torchrun
    options = ["-o", tmp_path / "t.toml", "--repeat=1", "--scale=0.01", "--transport", "gloo" if torchrun else "auto"]
    printed = subprocess.check_output([sys.executable, *starter, "-m", "affinec", "calibrate", *options], text=True)
    assert printed == (tmp_path / "t.toml").read_text() and "[inter_node] was not measured" in printed
    topology, default = affinec.Topology.load(tmp_path / "t.toml"), affinec.Topology()
    assert topology.intra_node.shared_memory != torchrun
    assert replace(topology.intra_node, shared_memory=False) != default.intra_node and topology.copy != default.copy
    assert topology.inter_node == default.inter_node


def test_a_bad_output_is_refused_before_measuring(tmp_path):
    for path in (tmp_path, tmp_path / "no" / "t.toml"):
        with pytest.raises(SystemExit, match="cannot write"):
            main(["calibrate", "-o", str(path)])
