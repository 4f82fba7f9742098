"""Quantizing and dequantizing across real processes. One launch runs all the checks."""

import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import affinec
from affinec.trial.run import filled
from tests.launch import launch
from tests.quantized_support import Case, SchemeCase, formula, same_bits, weights
from tests.support import POISON, counts, random_options, rank_at

PROCESSES = 3


def random_layouts():
    process = dist.get_rank()
    for seed in range(100, 112):
        case = (SchemeCase if seed >= 104 else Case)(seed, PROCESSES)
        program = affinec.compile(case.spec, **random_options(seed))
        source, target = rank_at(program.source, process), rank_at(program.target, process)
        sources = {} if source is None else case.buffers("source", source)
        targets = filled(program.target, target, POISON)
        with affinec.prepare(program, sources, targets, transport=["auto", "gloo"][seed % 2], timeout=60) as transfer:
            assert counts(transfer.run(verify=seed % 4 < 3)) == counts(program.schedule(process))
        assert target is None or not case.faults(target, targets), case.faults(target, targets)


SYNC = """tensor w : f32[1000, 384]
layout train on mesh(dp = 3) { w = chunk(w, 0, dp) }
layout serve on mesh(tp = 3) {
    q = split(quantize(cast(w, bf16), [128, 128]), 1, tp)
    s = split(scales(cast(w, bf16), [128, 128]), 1, tp)
}
reshard train -> serve"""


def _job(x, text=SYNC):
    program = affinec.compile(affinec.parse(text))
    return program, {"w": x.chunk(3)[dist.get_rank()].clone()}, filled(program.target, dist.get_rank(), POISON)


def _is_right(target, x):
    return all(map(same_bits, target.values(), (form.chunk(3, 1)[dist.get_rank()] for form in formula(x.bfloat16()))))


def scales_follow_the_source_from_run_to_run():
    x = weights([1000, 384], 2, torch.float32)
    program, source, target = _job(x)
    with affinec.prepare(program, source, target, timeout=60) as transfer:
        stats = transfer.run(verify=True)
        assert _is_right(target, x) and 0 < stats.wire_bytes - stats.sent_bytes <= 2 * 3 * 4
        source["w"] /= 7  # every maximum falls
        transfer.run()
        assert _is_right(target, x / 7)
        source["w"] = _job(x * 3)[1]["w"] if dist.get_rank() == 1 else source["w"].copy_(_job(x * 3)[1]["w"])
        handle = transfer.start(snapshot=True)
        source["w"].zero_()
        handle.wait()
        assert _is_right(target, x * 3)


def deltas_see_the_quantized_bytes():
    x = weights([1000, 384], 5, torch.float32)
    program, source, target = _job(x)
    with affinec.prepare(program, source, target, transport="gloo", timeout=60, delta=True) as transfer:
        first = transfer.run()
        x *= 1 + 1e-5  # every master changes, and few values do
        x[333, 200] = 100  # and the scale of a block that two ranks hold
        source["w"].copy_(_job(x)[1]["w"])
        second = transfer.run(verify=True)
        assert _is_right(target, x) and second.wire_bytes < first.wire_bytes / 4


def verify_finds_replicas_that_differ():
    x = weights([1000, 384], 2, torch.float32)
    program, _, target = _job(x, SYNC.replace("chunk(w, 0, dp)", "w"))
    x[0, 0] += dist.get_rank()
    with pytest.raises(affinec.TransferError, match=r"replicas differ in `quantize\(cast\(w, bf16"):
        affinec.execute_transfers(program, {"w": x}, target, verify=True, timeout=60)


def fsdp_sends_little_more_than_half_of_bf16():
    mesh, x, sent = init_device_mesh("cpu", (PROCESSES,)), weights([4096, 256], 2), []
    source = {"w": distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None)}
    for wanted in ({"w": x}, dict(zip(["w", "w_scale_inv"], formula(x), strict=True))):
        target = {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
        with affinec.prepare_state_dicts(source, target, timeout=60) as transfer:
            sent.append(transfer.run().wire_bytes)
        assert all(map(same_bits, target.values(), wanted.values()))
    assert 0.5 < sent[1] / sent[0] < 0.505


CHECKS = [
    fsdp_sends_little_more_than_half_of_bf16,
    random_layouts,
    scales_follow_the_source_from_run_to_run,
    deltas_see_the_quantized_bytes,
    verify_finds_replicas_that_differ,
]


def _run_checks():
    faults = {}
    for check in CHECKS:
        try:
            check()
        except BaseException:
            faults[check.__name__] = traceback.format_exc()
    return faults


@pytest.fixture(scope="module")
def faults():
    return launch(_run_checks, PROCESSES)


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_on_processes(faults, name):
    found = [each[name] for each in faults if name in each]
    assert not found, "\n".join(found)
