"""Writes to sources and targets at random moments, in ways that torch does not count. A run is right, or raises."""

import collections
import contextlib
import itertools
import random
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import affinec
from affinec.cluster.control import Control
from affinec.runtime import runner
from affinec.runtime.fingerprints import Fingerprints
from affinec.runtime.handle import Handle
from tests.launch import launch

SPEC = """
tensor w : f32[32, 24]
tensor y : f32[16, 24]
layout train on mesh(dp = 2) {{
    w = split(w, 0, dp)
    y = {y}
}}
layout serve on mesh(tp = 2) at 1 {{
    w = split(w, 1, tp)
    y = split(y, 0, tp)
}}
reshard train -> serve
"""
"""Process 0 only sends, process 2 only receives, and process 1 does both."""


def writers(alone):
    """Each changes a tensor in place. `alone` is a group of this process."""
    parameter = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([parameter], lr=1, fused=True)

    def stepping(step):
        def write(tensor):
            parameter.data, parameter.grad = tensor, None
            parameter.grad = torch.ones_like(tensor)
            step()

        return write

    def one_element(tensor):
        tensor.numpy()[-1, 3] += 1

    def collective(tensor):
        dist.all_gather([tensor], tensor + 1, group=alone)

    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    return [lambda tensor: tensor.data.add_(1), one_element, collective, stepping(optimizer.step), stepping(compiled)]


@contextlib.contextmanager
def at_moment(number, action):
    """Calls `action` on a started run's thread, at one of the points between its pieces of work. Yields if it has."""
    count, done = itertools.count(), []

    def counting(method):
        def counted(*arguments):
            if threading.current_thread().name == "affinec-run" and next(count) == number:
                done.append(action())
            return method(*arguments)

        return counted

    with (
        mock.patch.object(Control, "tick", counting(Control.tick)),
        mock.patch.object(Fingerprints, "take", counting(Fingerprints.take)),
        mock.patch.object(Control, "begin", counting(Control.begin)),
    ):
        yield done


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def expected(sources, sums):
    """Of this process's targets, from those of all processes."""
    w, y = ([each[name] for each in sources[:2]] for name in "wy")
    whole = {"w": torch.cat(w).chunk(2, 1), "y": (sum(y) if sums else torch.cat(y)).chunk(2)}
    return {name: halves[dist.get_rank() - 1] for name, halves in whole.items() if dist.get_rank()}


def random_writes(rng, write_with, delta, sums, transport):
    """Counts how the runs end. All processes draw the same numbers."""
    text = SPEC.format(y="partial(y, dp)" if sums else "split(y, 0, dp)")
    program, me = affinec.compile(affinec.parse(text), budget=affinec.StagingBudget(1024)), dist.get_rank()
    sides = [
        {name: torch.randint(99, shape).float() for name, (shape, _) in layout.shapes(rank).items() if rank in (0, 1)}
        for layout, rank in ((program.source, me), (program.target, me - 1))
    ]
    outcomes = collections.Counter()
    with affinec.prepare(program, *sides, transport=transport, delta=delta) as transfer:
        for _ in range(40):
            side, name, write = rng.randrange(2), rng.choice("wy"), rng.choice(write_with)
            tensor = sides[side][name] if me == side + rng.randrange(2) else None
            moment, snapshot = rng.choice([None, rng.randrange(6), rng.randrange(30)]), rng.random() < 0.25
            if tensor is not None and moment is None:
                write(tensor)
            wanted = expected(gathered(sides[0]), sums)
            snapshot &= side == 1 or moment is None  # until `start` returns, its source is the caller's own to keep
            writes = tensor is not None and moment is not None
            # What is written after the run's last look at the targets is as if it came after the run.
            with at_moment(moment if writes else -1, lambda: write(tensor)) as done:  # noqa: B023
                try:
                    transfer.start(snapshot=snapshot).wait() if writes or snapshot else transfer.run()
                    outcome = "right"
                except affinec.TransferError as error:
                    assert "wait for the run first" in str(error)
                    outcome = "raised"
            was_written = any(gathered(bool(done)))
            assert was_written or outcome == "right"
            if outcome == "right" and not (done and side == 1 and is_wanted_and_then(write, tensor, wanted[name])):
                torch.testing.assert_close(sides[1], wanted, rtol=0, atol=0)
            outcomes[outcome, was_written] += 1
    return outcomes


def is_wanted_and_then(write, tensor, wanted):
    """Whether the tensor was right before the write."""
    write(after := wanted.clone())
    return torch.equal(tensor, after)


def all_random_writes():
    alone = [dist.new_group([process]) for process in range(3)][dist.get_rank()]
    rng, write_with = random.Random(0), writers(alone)
    cases = itertools.product((False, True), (False, True), ("gloo", "shm"))
    return sum((random_writes(rng, write_with, *case) for case in cases), collections.Counter())


def test_every_run_is_right_or_raises_whatever_is_written_whenever():
    outcomes = launch(all_random_writes, 3)[0]
    assert min(outcomes["right", False], outcomes["right", True], outcomes["raised", True]) >= 20, outcomes


def one_tensor(shape="4", target="w = w"):
    layouts = f"layout a on mesh(r = 1) {{ w = w }}\nlayout b on mesh(r = 1) {{\n{target}\n}}"
    return affinec.compile(affinec.parse(f"tensor w : f32[{shape}]\n{layouts}\nreshard a -> b"))


def test_a_write_that_is_undone_again_is_never_delivered():
    """As when averaged weights are swapped in for an evaluation."""
    source, target, outcomes = {"w": torch.ones(4)}, {"w": torch.zeros(4)}, set()
    with affinec.prepare(one_tensor(), source, target) as transfer:
        for written, undone in itertools.combinations(range(6), 2):
            source["w"].fill_(1), target["w"].zero_()
            with at_moment(written, lambda: source["w"].add_(1)), at_moment(undone, lambda: source["w"].sub_(1)):
                try:
                    transfer.start().wait()
                    outcomes.add(tuple(target["w"].tolist()))
                except affinec.TransferError as error:
                    assert "wait for the run first" in str(error)
                    outcomes.add("raised")
    assert outcomes == {(1, 1, 1, 1), "raised"}


def test_scales_are_never_those_of_a_write_that_is_undone_while_the_run_waits():
    program = one_tensor("2, 4", "q = quantize(w, [2, 4])\ns = scales(w, [2, 4])")
    source = {"w": torch.full([2, 4], 448.0)}
    target = {"q": torch.zeros(2, 4, dtype=torch.float8_e4m3fn), "s": torch.zeros(1, 1)}
    agree_to_start = runner.agree_to_start

    def undo_and_agree(*arguments):
        source["w"].fill_(448)
        return agree_to_start(*arguments)

    with affinec.prepare(program, source, target) as transfer:
        with (
            at_moment(0, lambda: source["w"].fill_(1)),
            mock.patch.object(runner, "agree_to_start", undo_and_agree),
            pytest.raises(affinec.TransferError, match="`w` was written after `start`"),
        ):
            transfer.start().wait()
        transfer.start().wait()
    assert torch.equal(target["q"].float() * target["s"], source["w"])


def test_neither_rebind_nor_run_overtakes_a_queued_run():
    first, second, ends_within = {"w": torch.zeros(4)}, {"w": torch.zeros(4)}, Handle._ends_within

    def slow_to_wake(*arguments):
        time.sleep(0.1 if threading.current_thread().name == "affinec-run" else 0)
        return ends_within(*arguments)

    with (
        affinec.prepare(one_tensor(), {"w": torch.ones(4)}, first) as transfer,
        mock.patch.object(Handle, "_ends_within", slow_to_wake),
    ):
        transfer.start().wait()
        queued = transfer.start()
        transfer.run()
        assert queued.done()
        first["w"].zero_()
        queued = transfer.start()
        transfer.rebind(target=second)
        queued.wait()
    assert first["w"].all() and not second["w"].any()


def test_memory_that_is_freed_or_left_while_a_run_waits_is_an_error():
    source, model = {"w": torch.ones(4)}, torch.nn.ParameterDict({"w": torch.zeros(4)})
    with affinec.prepare(one_tensor(), source, model.state_dict()) as transfer:
        with at_moment(0, lambda: model._apply(torch.clone)), pytest.raises(affinec.TransferError, match="was moved"):
            transfer.start().wait()
        transfer.run()
        assert model["w"].tolist() == [1] * 4
        free = source["w"].untyped_storage().resize_
        with at_moment(0, lambda: free(0)), pytest.raises(affinec.TransferError, match="`w` has lost its memory"):
            transfer.start().wait()
