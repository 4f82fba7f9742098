"""Whole transfers that run unchanged on the stand-in and on GPUs. Every process calls each check."""

import functools
import itertools
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import affinec
from affinec.ir.topology import Link
from affinec.layouts.dsl.reference import Reference
from affinec.runtime.local import LocalTransfer
from affinec.runtime.transfer import Transfer
from affinec.trial.run import filled
from affinec.trial.samples import Samples
from tests.launch import launch
from tests.quantized_support import SCHEMES, SchemeCase, edge_values
from tests.random_specs import random_spec
from tests.support import POISON, rank_at

TIMEOUT = 30

RESHARD = """
tensor big : bf16[48 * {n}, 64]
tensor master : f32[24, 16 * {n}]
tensor norm : f16[37]
layout train on mesh(dp = {n}) {{
    big = chunk(big, 0, dp)
    master = chunk(master, 0, dp)
    norm = chunk(norm, 0, dp)
}}
layout serve on mesh(tp = {n}) {{
    big = split(big, 0, {n}, (tp + 1) % {n})
    master = cast(split(master, 1, tp), bf16).T
    norm = pad(scale(norm, 1 / 2), 0, 16)
}}
reshard train -> serve
"""

BROADCAST = """
tensor w : bf16[96, 64]
layout one on mesh(a = 1) {{ w = w.T }}
layout all on mesh(b = {n}) {{ w = w }}
reshard one -> all
"""

ALL_REDUCE = """
tensor y : bf16[30, 128]
layout parts on mesh(tp = {n}) {{ y = partial(y, tp) }}
layout whole on mesh(tp = {n}) {{ y = y }}
reshard parts -> whole
"""


QUANTIZED = """
tensor w : bf16[20, 96]
tensor master : f32[2, 9, 40]
tensor wide : f64[7, 12]
tensor stored : bf16[12, 64]
layout train on mesh(dp = {n}) {{
    w = chunk(w, 0, dp)
    master = scale(chunk(flatten(master), 0, dp), 3)
    wide = chunk(wide, 1, dp)
    q = chunk(quantize(stored, [8, 32]), 0, dp)
    if dp == 1 {{ s = cast(scales(stored, [8, 32]), bf16) }}
}}
layout serve on mesh(tp = {n}) {{
    w = chunk(quantize(w, [16, 32]), 1, tp)
    w_scales = scales(w, [16, 32])
    master = chunk(quantize(cast(master, bf16), [4, 16], "power_of_two"), 2, tp).T
    master_scales = scales(cast(master, bf16), [4, 16], "power_of_two")
    wide = scale(cast(quantize(wide, [1, 12]), f64), 3)
    wide_scales = scales(wide, [1, 12])
    stored = chunk(stored, 0, {n}, (tp + 1) % {n})
}}
reshard train -> serve
"""


def _poison(tensors):
    return {
        name: torch.full((t.nbytes,), 0xA5, dtype=torch.uint8).view(t.dtype).view(t.shape) if t.numel() else t
        for name, t in tensors.items()
    }


def _blank(program, rank):
    shapes = {} if rank is None else program.target.shapes(rank)
    return _poison(
        {name: torch.empty(shape, dtype=getattr(torch, str(dtype))) for name, (shape, dtype) in shapes.items()}
    )


@functools.cache
def _compiled(text, per_peer, topology):
    """Most specs run on every transport."""
    spec = affinec.parse(text)
    return spec, Reference(text), affinec.compile(spec, budget=affinec.StagingBudget(per_peer), topology=topology)


class Job:
    """One process's part of a spec, with generated data."""

    def __init__(self, kit, text, per_peer=1024, places=None, topology=None):
        text = text.format(n=dist.get_world_size()) if "{n}" in text else text
        spec, reference, self.program = _compiled(text, per_peer, topology)
        self.kit, self.samples = kit, Samples(spec, reference)
        source_rank, self.rank = (
            {process: rank for rank, process in side.items()}.get(dist.get_rank())
            for side in (self.program.endpoints.source, self.program.endpoints.target)
        )
        self.data = {} if source_rank is None else self.samples.sources(source_rank)
        self.blank = _blank(self.program, self.rank)
        self.places = places or (kit.gpu(), kit.gpu())
        self.source = {name: kit.empty(tensor, self.places[0]) for name, tensor in self.data.items()}
        self.target = {name: kit.empty(tensor, self.places[1]) for name, tensor in self.blank.items()}

    def prepare(self, transport, timeout=TIMEOUT, **options):
        return affinec.prepare(self.program, self.source, self.target, transport=transport, timeout=timeout, **options)

    def train(self):
        """Queues the writes that a run must wait for."""
        self.kit.fill(self.target, self.blank)
        self.kit.fill(self.source, _poison(self.data))
        self.kit.fill(self.source, self.data)

    def check(self, stats):
        if self.rank is not None:
            assert not (faults := self.samples.faults(self.rank, self.kit.fetch(self.target))), faults
        mine = self.program.schedule(dist.get_rank())
        assert (stats.rounds, stats.local_copy_bytes) == (mine.rounds, mine.local_copy_bytes)
        assert stats.sent_bytes == sum(message.nbytes for messages in mine.sends.values() for message in messages)

    def run_twice(self, transport):
        """First on the default stream, then on another and with checksums."""
        with self.prepare(transport) as transfer:
            self.train()
            self.check(transfer.run())
            with self.kit.new_streams():
                self.train()
                self.check(stats := transfer.run(verify=True))
        return stats


def direct_and_staged_rounds_with_casts(kit, transport):
    job = Job(kit, RESHARD)
    mine = job.program.schedule(dist.get_rank())
    assert {message.direct for messages in mine.sends.values() for message in messages} == {False, True}
    on_gpu = job.run_twice(transport)
    assert on_gpu.checksums == Job(kit, RESHARD, places=("cpu", "cpu")).run_twice("gloo").checksums != {}


def every_scheme(kit, transport):
    """Each rule on values at the edges, and then random layouts."""

    def edges(_, scheme):
        x = edge_values((torch.bfloat16, torch.float16, torch.float32)[seed])
        return x.mT.contiguous() if "gpt_oss" in scheme else x

    for seed in range(9):
        options = {"schemes": SCHEMES[seed % 2 :: 1 + (seed > 0)], "values": edges} if seed < 3 else {}
        case, process = SchemeCase(seed, dist.get_world_size(), **options), dist.get_rank()
        program = affinec.compile(case.spec)
        source, target = rank_at(program.source, process), rank_at(program.target, process)
        sources = kit.place({} if source is None else case.buffers("source", source), kit.gpu())
        targets = kit.place(filled(program.target, target, POISON), kit.gpu())
        affinec.execute_transfers(program, sources, targets, transport=transport, verify=seed % 2 == 1, timeout=60)
        assert target is None or not case.faults(target, kit.fetch(targets))


def quantizing_and_dequantizing(kit, transport):
    on_gpu = Job(kit, QUANTIZED).run_twice(transport)
    assert on_gpu.checksums == Job(kit, QUANTIZED, places=("cpu", "cpu")).run_twice("gloo").checksums != {}
    if transport == "gloo":
        Job(kit, QUANTIZED, places=(kit.gpu(), "cpu")).run_twice("auto")


def relays(kit, transport):
    job = Job(kit, BROADCAST, topology=affinec.Topology(processes_per_node=1, inter_node=Link(1e6, 0)))
    assert dist.get_world_size() == 2 or any(job.program.schedule(process).sends for process in (1, 2))
    job.run_twice(transport)


def partial_sums_apart_and_in_place(kit, transport):
    for per_peer, in_place in [(512, False), (512, True), (1 << 20, True)]:
        job = Job(kit, ALL_REDUCE, per_peer)
        job.target = job.source if in_place else job.target
        job.run_twice(transport)


def random_specs(kit, transport):
    for seed in range(8):
        Job(kit, random_spec(seed, seed % 2 == 1, dist.get_world_size()), 64).run_twice(transport)


def two_transfers_started_in_different_orders(kit, transport):
    jobs = [Job(kit, RESHARD, 512), Job(kit, ALL_REDUCE, 512)]
    with jobs[0].prepare(transport) as first, jobs[1].prepare(transport) as second:
        pairs = list(zip(jobs, (first, second), strict=True))[:: -1 if dist.get_rank() % 2 else 1]
        with kit.new_streams():
            started = []
            for job, transfer in pairs:
                job.train()
                started.append((job, transfer.start()))
        for job, handle in started:
            job.check(handle.wait())


def rebinding(kit, transport):
    job = Job(kit, RESHARD)
    with job.prepare(transport) as transfer:
        for _ in range(2):
            job.train()
            job.check(transfer.run())
            job.source = {name: kit.empty(tensor, kit.gpu()) for name, tensor in job.data.items()}
            transfer.rebind(source=job.source)


def replicas_that_differ_fail_the_first_run(kit, transport):
    job = Job(kit, BROADCAST.replace("one -> all", "all -> one"))
    job.data["w"].view(torch.int16)[3, 5] ^= dist.get_rank() == 1
    with job.prepare(transport) as transfer, pytest.raises(affinec.TransferError, match="differ in `w`"):
        job.train()
        transfer.run()
    kit.cuda.current_stream(torch.device(kit.gpu()).index).synchronize()


def _nearly(tensors):
    """Copies in which one byte in 200 differs."""
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    for tensor in copies.values():
        tensor.view(-1).view(torch.uint8)[::200] ^= 1
    return copies


def deltas_and_snapshots(kit, transport):
    relayed = affinec.Topology(processes_per_node=1, inter_node=Link(1e6, 0))
    jobs = [Job(kit, RESHARD, 4096), Job(kit, BROADCAST, 4096, topology=relayed), Job(kit, ALL_REDUCE, 1 << 20)]
    if transport == "gloo":
        jobs.append(Job(kit, RESHARD, 4096, ("cpu", kit.gpu())))
    for job, delta in [*((job, True) for job in jobs), (jobs[0], False)]:
        with job.prepare(transport, delta=delta) as transfer:
            for snapshot in (False, True):
                kit.fill(job.source, _nearly(job.data))
                transfer.run()
                kit.fill(job.source, job.data)
                handle = transfer.start(verify=True, snapshot=snapshot)
                if snapshot:
                    kit.fill(job.source, _poison(job.data))
                job.check(stats := handle.wait())
                assert stats.wire_bytes <= stats.sent_bytes / (4 if delta and job is not jobs[2] else 1)
        kit.cuda.current_stream(torch.device(kit.gpu()).index).synchronize()


def writes_are_judged_by_content(kit, transport):
    for text in (RESHARD, ALL_REDUCE):
        job = Job(kit, text, 4096)
        with job.prepare(transport, delta=True) as transfer:
            job.train()
            transfer.run()
            kit.fill(job.target, _nearly(kit.fetch(job.target)))
            job.check(transfer.run())
            handle = transfer.start() if dist.get_rank() else None
            kit.fill(job.source, _nearly(job.data))
            kit.cuda.current_stream(torch.device(kit.gpu()).index).synchronize()
            dist.barrier()
            with pytest.raises(affinec.TransferError, match="was written after `start`"):
                handle.wait() if handle else transfer.run()


def a_cast_stops_at_a_value_that_overflows(kit, transport):
    job = Job(kit, BROADCAST.replace("w = w }}", "w = cast(w, f16) }}"))
    with Transfer(job.program, job.source, job.target, transport=transport, refuses_overflow=True) as transfer:
        data = {name: torch.ones_like(tensor) for name, tensor in job.data.items()}
        for value in (1.0, -torch.inf, 1e5):
            kit.fill(job.source, {name: t.index_fill(0, torch.tensor([7]), value) for name, t in data.items()})
            if value == 1e5:
                with pytest.raises(affinec.TransferError, match="`w` has the value 99840"):
                    transfer.run()
            else:
                transfer.run()
                assert kit.fetch(job.target)["w"][:, 7].eq(value).all()


def telemetry_and_timeline(kit, transport):
    job, windows = Job(kit, RESHARD), []
    with job.prepare(transport, on_window=windows.append, window=2) as transfer:
        transfer.timeline = []
        for _ in range(3):
            job.train()
            job.check(transfer.run())
    assert [window.runs for window in windows] == [2, 1]
    assert all(window.seconds[phase] > 0 for window in windows for phase in ("pack", "unpack", "local"))
    assert transfer.timeline and all(span.start <= span.end for span in transfer.timeline)


def source_and_target_on_different_devices(kit, transport):
    choices = [("cpu", kit.gpu()), (kit.gpu(), "cpu"), (kit.gpu(), kit.gpu(1)), ("cpu", "cpu")]
    for shift in range(len(choices)):
        Job(kit, RESHARD, 256, choices[(dist.get_rank() + shift) % len(choices)]).run_twice("auto")


def a_source_that_is_still_on_its_way_to_the_host(kit, transport):
    for text in (RESHARD, BROADCAST.replace("a = 1", "a = {n}")):  # with messages, and with none
        job = Job(kit, text, places=("cpu", kit.gpu()))
        on_gpu = kit.place(job.data, kit.gpu())
        with job.prepare(transport) as transfer:
            kit.fill(on_gpu, job.data)
            transfer.rebind(source={name: kit.offload(tensor) for name, tensor in on_gpu.items()})
            job.check(transfer.run())


def every_rank_in_one_process(kit, transport):
    for text in (RESHARD, ALL_REDUCE, QUANTIZED):
        job = Job(kit, text)
        with kit.new_streams():
            ranks = range(dist.get_world_size())
            sources = {rank: kit.place(job.samples.sources(rank), kit.gpu()) for rank in ranks}
            targets = {rank: kit.place(_blank(job.program, rank), kit.gpu()) for rank in ranks}
            LocalTransfer(job.program, sources, targets).run()
        assert [fault for rank in ranks for fault in job.samples.faults(rank, kit.fetch(targets[rank]))] == []


def a_checkpoint_loads_into_two_gpus_and_the_host(kit, _):
    weights = {name: torch.randn(7, 300) for name in ("a", "b", "c")}
    wanted = {name: torch.cat([t.flatten(), torch.zeros(4)])[-263:].bfloat16() for name, t in weights.items()}
    with tempfile.TemporaryDirectory() as folder, kit.new_streams():
        save_file(weights, f"{folder}/model.safetensors")
        target = {}
        for (name, tensor), device in zip(_poison(wanted).items(), (kit.gpu(), kit.gpu(1), "cpu"), strict=True):
            target |= kit.place({name: tensor}, device)
        affinec.load_into(folder, target, preset="zero:dp=8", rank=7)  # a cast, and padding
        torch.testing.assert_close(kit.fetch(target), wanted, rtol=0, atol=0)


_ON_ALL = [
    direct_and_staged_rounds_with_casts,
    quantizing_and_dequantizing,
    relays,
    partial_sums_apart_and_in_place,
    random_specs,
    two_transfers_started_in_different_orders,
    rebinding,
    deltas_and_snapshots,
    replicas_that_differ_fail_the_first_run,
    writes_are_judged_by_content,
    a_cast_stops_at_a_value_that_overflows,
    telemetry_and_timeline,
]
ON_NCCL = [(check, "nccl") for check in _ON_ALL]
ON_IPC = [(check, "ipc") for check in _ON_ALL]
ON_GLOO = [
    (check, "gloo")
    for check in (
        *_ON_ALL,
        source_and_target_on_different_devices,
        a_source_that_is_still_on_its_way_to_the_host,
        every_rank_in_one_process,
        every_scheme,
        a_checkpoint_loads_into_two_gpus_and_the_host,
    )
]


def _run_here(kit, checks):
    kit.set_up()
    outcomes = []
    for check, transport in checks:
        try:
            check(kit, transport)
            errors = []
        except (Exception, pytest.fail.Exception):
            errors = [traceback.format_exc()]
        outcomes.append([f"process {dist.get_rank()}: {fault}" for fault in kit.faults() + errors])
        dist.barrier()
    return outcomes


def run_checks(kit, checks, processes):
    """Runs (check, transport) pairs on one set of new processes, and returns what went wrong in each."""
    by_check = zip(*launch(_run_here, processes, kit, checks), strict=True)
    return {pair: "\n".join(itertools.chain(*faults)) for pair, faults in zip(checks, by_check, strict=True)}
