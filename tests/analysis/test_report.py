import json
import subprocess
import sys

import numpy as np
import pytest
import torch.distributed as dist

import affinec
from affinec.analysis.cells import NOTHING, cells_of
from affinec.analysis.replay import replay
from affinec.cli import main
from affinec.ir.topology import Copier, Link
from tests.analysis.support import HALVES, llama, random_program, random_topology
from tests.launch import launch
from tests.support import buffers_at, compiled, counts, slow_network

COPY = (
    "tensor w : u8[1000]\nlayout a on mesh(r = 1) { w = w }\nlayout b on mesh(r = %d) at %d { w = w }\nreshard a -> b"
)
CLUSTER = affinec.Topology(2, Link(1000, 0.25), Link(100, 0.5), Copier(500))


@pytest.mark.parametrize("seed", range(60))
def test_figures_are_the_schedules(seed):
    program, topology = random_program(seed), random_topology(seed)
    report = affinec.inspect(program, topology)
    schedules = [program.schedule(process) for process in program.transfer_schedule.processes]
    assert [row[:6] for row in report.processes] == [
        (s.process, s.sent_bytes, s.received_bytes, s.local_copy_bytes, s.staging_bytes, s.rounds) for s in schedules
    ]
    sends = [(s.process, peer, each) for s in schedules for peer, rounds in s.sends.items() for each in rounds]
    receives = [each for s in schedules for rounds in s.receives.values() for each in rounds]
    node = topology.processes_per_node
    assert report.messages == len(sends)
    assert report.inter_node_bytes == sum(each.nbytes for a, b, each in sends if a // node != b // node)
    assert report.direct_sent_bytes == sum(each.nbytes for *_, each in sends if each.direct)
    assert report.staged_received_bytes == sum(each.nbytes for each in receives if not each.direct)
    assert sum(t.network_bytes * (t.alike + 1) for t in report.tensors) == pytest.approx(report.network_bytes, abs=4)
    assert sum(t.local_copy_bytes * (t.alike + 1) for t in report.tensors) == pytest.approx(
        report.local_copy_bytes, abs=4
    )
    assert report.lower_bound_seconds <= report.seconds
    json.dumps(report.to_json(), allow_nan=False)
    assert report.html().endswith("</html>\n")


def test_the_bound_is_the_same_for_every_schedule_and_below_each():
    for seed in range(20):
        program, topology = random_program(seed), random_topology(seed + 1000)
        others = [affinec.compile(program.plan, topology=each) for each in (topology, slow_network(1), slow_network(3))]
        reports = [affinec.inspect(each, topology) for each in (program, *others)]
        assert len({report.lower_bound_seconds for report in reports}) == 1
        assert reports[0].lower_bound_seconds <= min(report.seconds for report in reports)


def test_the_bound_covers_the_elements_that_a_node_lacks():
    topology = affinec.Topology(1, inter_node=Link(1, 0))
    for seed in range(0, 60, 2):
        program, lacking = random_program(seed), [0]
        for cells in cells_of(program).values():
            missing = np.setdiff1d(cells.element[cells.sources :], [NOTHING, *cells.element[: cells.sources]])
            sizes = np.array([tensor.dtype.size for tensor in program.target.tensors.values()])
            lacking.append(sizes[np.searchsorted(cells.tensors.starts, missing, side="right") - 1].sum())
        assert affinec.inspect(program, topology).lower_bound_seconds >= max(lacking) * (1 - 1e-6), seed


@pytest.mark.parametrize(
    ("ranks", "at", "seconds", "bottleneck"),
    [
        (1, 0, 2, "writing the targets of process 0"),
        (1, 1, 1.25, "the links out of process 0"),
        (1, 2, 10.5, "the links out of node 0"),
    ],
)
def test_a_single_copy_meets_its_bound(ranks, at, seconds, bottleneck):
    report = affinec.inspect(affinec.parse(COPY % (ranks, at)), CLUSTER)
    assert (report.seconds, report.lower_bound_seconds) == pytest.approx((seconds, seconds))
    assert (report.bottleneck, report.bottleneck_bytes) == (bottleneck, 1000)


def test_rows_and_copies_are_priced():
    # Each process packs 32 rows, copies 32 rows locally, and receives direct.
    free = Link(1e18, 0)
    report = affinec.inspect(
        affinec.parse(HALVES), affinec.Topology(2, free, free, Copier(1024, per_copy=100, per_row=1))
    )
    assert report.seconds == pytest.approx(2 * (1 + 100 + 32))


def test_gather_and_broadcast():
    spec = affinec.parse(HALVES.replace("columns on mesh(r = 2)", "columns on mesh(r = 2) at 2"))
    usual = affinec.inspect(spec, CLUSTER).gather_and_broadcast
    assert usual == (pytest.approx(0.25 + 2.048 + 0.5 + 40.96), 2048 + 2 * 4096, 4096)


def test_llama_8b_leaves_its_node_once():
    spec = affinec.parse(llama(32, 4096, 14336, 1024, 128256, trainers=8, replicas=16, tp=2))
    program = affinec.compile(spec, topology=affinec.Topology())
    report, links = affinec.inspect(program), program.transfer_schedule.links
    model = sum(2 * tensor.numel for tensor in program.plan.tensors)
    assert model / (8 * 50e9) <= report.lower_bound_seconds <= report.seconds <= 1.1 * model / (8 * 50e9)
    assert report.bottleneck == "the links out of node 0"
    far = links.sender // 8 != links.receiver // 8
    assert np.bincount(links.receiver[far] // 8, program.overview.link_bytes[far]).tolist() == [0, *[model] * 4]


def test_llama_8b_is_near_the_bound_on_nccl_in_large_messages():
    spec = affinec.parse(llama(32, 4096, 14336, 1024, 128256, trainers=8, replicas=16, tp=2))
    report = affinec.inspect(affinec.compile(spec))
    assert report.seconds <= 1.2 * report.lower_bound_seconds
    assert report.network_bytes / report.messages > 0.8 * affinec.StagingBudget().bytes_per_peer / 2


SMALL_RELAY = llama(2, 64, 160, 16, 250, trainers=4, replicas=4, tp=2)


def run_relay():
    program, samples = compiled(SMALL_RELAY, topology=slow_network(4))
    sources, targets, faults = buffers_at(program, samples, dist.get_rank())
    stats = affinec.execute_transfers(program, sources, targets, transport="gloo")
    return counts(stats), faults()


def test_a_small_relay_runs_as_reported():
    program = affinec.compile(affinec.parse(SMALL_RELAY), topology=slow_network(4))
    report = affinec.inspect(program)
    assert report.relayed_bytes > report.network_bytes / 2 and program.transfer_schedule.lag == 2 and replay(program)
    assert report.inter_node_bytes == 2 * sum(2 * tensor.numel for tensor in program.plan.tensors)
    assert launch(run_relay, 12) == [((*row[1:4], row.rounds), []) for row in report.processes]


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "halves.shard").write_text(HALVES)
    return tmp_path / "halves.shard"


def call(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_:
        main(["inspect", *map(str, arguments)])
    return exit_.value.code, capsys.readouterr()


def test_the_command(capsys, spec, tmp_path):
    outputs = "--trace", tmp_path / "t.json", "--html", tmp_path / "r.html"
    code, printed = call(capsys, spec, "-D", "N=128", "--staging-per-peer", "1KiB", "--json", "--replay", *outputs)
    report = json.loads(printed.out)
    assert code == 0 and "4,096 target elements" in printed.err
    totals = [report[key] for key in ("network_bytes", "local_copy_bytes", "messages", "rounds", "staging_bytes")]
    assert totals == [4096, 4096, 8, 4, 1024]
    assert report["processes"][1].items() >= {"process": 1, "sent_bytes": 2048, "received_bytes": 2048}.items()
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"] and "<svg" in (tmp_path / "r.html").read_text()
    code, printed = call(capsys, spec)
    assert ["1", "1", "KiB", "1", "KiB", "1", "KiB", "1", "KiB", "2", "1"] in [
        line.split()[:11] for line in printed.out.splitlines()
    ]


def test_a_program_is_priced_unchanged_without_lark_sympy_or_torch(tmp_path):
    program = affinec.compile(affinec.parse(COPY % (6, 2)))
    program.save(tmp_path / "p.aprog")
    (tmp_path / "t.toml").write_text('processes_per_node = 2\n[inter_node]\nbandwidth = "1 kB/s"')
    code = "import sys; sys.modules.update(lark=None, sympy=None, torch=None); from affinec.cli import main; main()"
    arguments = ["inspect", "p.aprog", "--topology", "t.toml", "--json", "--html", "r.html", "--trace", "t.json"]
    report = json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=tmp_path))
    assert (report["relayed_bytes"], report["inter_node_bytes"]) == (0, 6000)
    assert report["seconds"] == pytest.approx(6, rel=1e-3)
    assert affinec.inspect(program.plan, affinec.Topology.load(tmp_path / "t.toml")).seconds < 4


def test_wrong_calls(capsys, spec, tmp_path):
    affinec.compile(affinec.load(spec)).save(tmp_path / "p.aprog")
    assert call(capsys, tmp_path / "p.aprog", "-D", "N=2")[0] == 2
    assert call(capsys, tmp_path / "p.aprog", "--staging-total", "1MiB")[0] == 2
    assert call(capsys, spec, "--html", tmp_path / "x", "--trace", tmp_path / "x")[0] == 2
    assert "would replace the input" in call(capsys, spec, "--html", spec)[0]
    assert "cannot write" in call(capsys, spec, "--html", tmp_path / "no" / "r.html")[0]
    assert "neither a file nor a built-in" in call(capsys, spec, "--topology", "nowhere")[0]
    assert spec.read_text() == HALVES
    for arguments in ([str(spec)], [affinec.load(spec), "h100"]):
        with pytest.raises(affinec.AffinecError, match="not str"):
            affinec.inspect(*arguments)
