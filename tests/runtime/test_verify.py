"""`run(verify=True)` and telemetry."""

import itertools
import threading

import pytest
import torch
import torch.distributed as dist

import affinec
from affinec import TransferError
from tests.launch import launch
from tests.support import buffers_at, compiled, halves

SPEC = """
tensor w : f32[12, 6]
tensor norm : bf16[6]
tensor master : f32[6]
tensor grad : f32[4]
layout a on mesh(r = 3) {{
    w = {source}
    norm = norm
    master = chunk(master, 0, r)
    grad = partial(grad, r)
}}
layout b on mesh(r = 3) {{
    w = {target}
    norm = norm
    master = cast(scale(master, 1 / 3), bf16)
    grad = grad
}}
reshard a -> b
"""


def run_verified():
    me, sums = dist.get_rank(), []
    for source, target in (("w[r::3].T", "chunk(flatten(w), 0, r)"), ("split(w, 0, r)", "split(w, 1, r)")):
        program, samples = compiled(SPEC.format(source=source, target=target))
        source, target, _ = buffers_at(program, samples, me)
        transfer = affinec.prepare(program, source, target)
        stats = transfer.run(verify=me == 1)
        sums.append(stats.checksums)
        assert stats.unverified == ("grad",) and len(set(stats.checksums.values())) == 4
    assert sums[0] == sums[1]

    def flip(tensor):
        tensor.view(torch.uint8).view(-1)[3] ^= 4

    def swap(tensor):
        tensor[[2, 7]] = tensor[[7, 2]]

    run = transfer._runner.pipeline.run
    for name, damage in (("w", flip), ("w", swap), ("master", flip), ("grad", flip)):
        transfer._runner.pipeline.run = lambda *a: (run(*a), me == 2 and damage(target[name]))[0]  # noqa: B023
        with pytest.raises(TransferError, match=f"values of `{name}`; the targets were written") as caught:
            transfer.run(verify=True)
        assert caught.value.processes == (2,) and type(caught.value) is TransferError
    transfer._runner.pipeline.run = run

    if me == 2:
        flip(source["norm"])
    for verify in (True, False):
        with pytest.raises(TransferError, match="process 2: the source's replicas differ in `norm`; no target was"):
            transfer.run(verify)
    if me == 2:
        flip(source["norm"])
    return transfer.run(verify=True).checksums


def test_checksums_ignore_the_layout_and_catch_damage_by_name():
    first, *others = launch(run_verified, 3)
    assert others == [first, first]


def run_with_telemetry():
    program, samples = compiled(halves())
    windows = []
    with affinec.prepare(program, *buffers_at(program, samples, dist.get_rank())[:2], on_window=windows.append) as t:
        for _ in range(245):
            t.run()
    assert (t.telemetry.exported, t.telemetry.dropped) == (8, 0)
    return windows


def test_telemetry_comes_in_windows_that_abut():
    windows = launch(run_with_telemetry, 2)[1]
    assert [(window.index, window.runs) for window in windows] == [*((n, 32) for n in range(7)), (7, 21)]
    assert all(a.start < a.end == b.start for a, b in itertools.pairwise(windows))
    for window in windows:
        assert window.messages == {4096: 2 * window.runs}
        assert window.seconds.keys() == {"agree", "wait", "pack", "unpack", "local"}
        assert 0 < sum(window.seconds.values()) <= window.end - window.start


def test_a_slow_or_failing_callback_costs_windows_and_never_a_run(caplog):
    program, samples = compiled(halves(ranks=1))
    release, seen = threading.Event(), []

    def callback(window):
        release.wait()
        if window.index == 1:
            raise ValueError("the exporter is down")
        seen.append(window)

    with affinec.prepare(program, *buffers_at(program, samples, 0)[:2], on_window=callback, window=2) as transfer:
        for _ in range(101):
            transfer.run()
        release.set()
    telemetry = transfer.telemetry
    assert telemetry.exported == len(seen) and telemetry.exported + telemetry.dropped == 51 and telemetry.dropped > 30
    assert (seen[-1].index, seen[-1].runs, seen[-1].dropped) == (50, 1, telemetry.dropped)
    assert seen[-1].seconds.keys() == {"agree", "local"} and "the exporter is down" in caplog.text
