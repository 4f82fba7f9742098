"""What the tracer makes of a loader. The oracle is the loader itself, on real tensors."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from affinec.ir.dtypes import DType
from affinec.ir.layout import Tensor
from affinec.sync.engine import Reloadable
from affinec.sync.reload import WorkerWeights
from tests.sync.mock_model import MockEngine

SHAPE = (4, 6, 2)


class OneWeight(torch.nn.Module):
    def __init__(self, shape, load, dtype=torch.float32):
        super().__init__()
        self.w, self._load = torch.nn.Parameter(torch.full(shape, 7, dtype=dtype), requires_grad=False), load
        self.register_buffer("table", torch.zeros(shape), persistent=False)

    def load_weights(self, tensors):
        for _, tensor in tensors:
            self._load(self, tensor)


def updated(shape, load, dtype=torch.float32):
    """Fills a model as a worker would. Returns whether the tensor went whole."""
    tensor, model, oracle = torch.randn(SHAPE), OneWeight(shape, load, dtype), OneWeight(shape, load, dtype)
    engine = MockEngine({}, 0, 1)
    engine.models = [Reloadable(model, None)]
    weights = WorkerWeights(engine)
    (served,) = weights.survey({"x": Tensor("x", DType.f32, SHAPE)}, (), asleep=False)
    assert (model.w == 7).all() and not model.table.any(), "a trace changes nothing"
    arrived = {
        name: tensor.as_strided(part.shape, part.strides, part.offset).to(getattr(torch, part.dtype.torch_name))
        for name, part in served.needs.slices.items()
    }
    weights.take(served, arrived)
    weights.repack()
    oracle.load_weights([("x", tensor)])
    assert torch.equal(model.w, oracle.w) and torch.equal(model.table, oracle.table)
    return bool(served.needs.staged)


def in_a_pool(model, x):
    with ThreadPoolExecutor() as pool:
        pool.submit(model.w.data.copy_, x[1]).result()


def padded(model, x):
    model.w[:2].copy_(x[0, :2])
    model.w[2:].fill_(3)


def masked(model, x):
    model.w.copy_(x[0])
    model.w[0].zero_()


def twice(model, x):
    model.w.copy_(x[0])
    model.w.copy_(x[1])


def derived(model, x):
    model.w.copy_(x[0])
    torch.add(model.w, 1, out=model.table)


def in_garbage(model, x):
    model.w.copy_(x[0])
    cycle = [x]
    cycle.append(cycle)


def kept(model, x):
    model.w.copy_(x[0])
    model.kept = x[1].clone()


@pytest.mark.parametrize(
    ("load", "goes_whole"),
    [
        (lambda model, x: model.w.copy_(x[2]), False),
        (lambda model, x: model.w.t().copy_(x[::2, :, 1]), False),
        (lambda model, x: model.w.zero_().copy_(x.transpose(0, 1).contiguous()[:, 1].double()), False),
        (in_a_pool, False),
        (padded, False),
        (in_garbage, False),
        (lambda model, x: model.w.copy_(x[0].bfloat16()), True),
        (lambda model, x: model.w.copy_(x[0]).view(torch.uint8)[1:, 3].zero_(), True),
        (lambda model, x: model.w.copy_(x[0].view(torch.int32)), True),
        (lambda model, x: model.w.copy_(x[0, :1]), True),
        (lambda model, x: model.w.copy_(x[0].clone().neg_()), True),
        (lambda model, x: model.w.copy_(x[0]).exp_(), True),
        (lambda model, x: model.w.copy_(x[0]).zero_(), True),
        (lambda model, x: model.w.zero_()[2:4].copy_(x[0, :2]).data.fill_(3), True),
        (lambda model, x: model.w.copy_(torch.cat([x[0, :3], torch.ones(3, 2)])), True),
        (lambda model, x: model.w.fill_(x[0, 0, 0].item()), True),
        (lambda model, x: setattr(model.w, "data", x[0].clone()), True),
        *((load, True) for load in (masked, twice, derived, kept)),
    ],
)
def test_only_plain_copies_are_done_in_the_loaders_place(load, goes_whole):
    assert updated((6, 2), load) == goes_whole


def test_a_cast_that_rounds_once_is_plain():
    assert not updated((6, 2), lambda model, x: model.w.copy_(x[0].bfloat16()), torch.bfloat16)


def test_random_chains_of_views_and_clones():
    def chain(seed, x):
        rng = random.Random(seed)
        for _ in range(rng.randint(1, 6)):
            axis = rng.randrange(x.ndim)
            start = rng.randrange(x.shape[axis])
            x = rng.choice(
                [
                    x.clone(),
                    x.contiguous(),
                    x.transpose(axis, 0),
                    x.narrow(axis, start, rng.randint(1, x.shape[axis] - start)),
                    x[::2],
                    x.flatten(axis) if rng.random() < 0.5 else x.reshape(-1, 2 - x.numel() % 2),
                ]
            )
        return x

    outcomes = [
        updated(chain(seed, torch.empty(SHAPE)).shape, lambda model, x, seed=seed: model.w.copy_(chain(seed, x)))
        for seed in range(200)
    ]
    assert 0 < sum(outcomes) < 40


def test_random_copies_and_constants_that_may_overlap():
    """Only writes that meet a copy make the tensor go whole."""

    def writes(seed):
        """Each is a part of the weight, and its constant or None."""
        rng = random.Random(seed)
        for _ in range(rng.randint(2, 4)):
            row, column = rng.randrange(6), rng.randrange(2)
            part = slice(row, row + rng.randint(1, 3), rng.randint(1, 2)), slice(column, column + rng.randint(1, 2))
            yield part, rng.choice([None, None, rng.random()])

    def load(model, x, seed):
        model.w.zero_()
        for number, (part, constant) in enumerate(writes(seed)):
            model.w[part].copy_(x[number][part]) if constant is None else model.w[part].fill_(constant)

    outcomes = []
    for seed in range(300):
        counts = torch.zeros(6, 2)
        for part, constant in writes(seed):
            counts[part] += constant is None or bool(counts.any())
        outcomes.append(updated((6, 2), partial(load, seed=seed)))
        assert counts.max() != 1 or not outcomes[-1], seed
    assert 50 < sum(outcomes) < 250


def test_constants_are_written_in_the_loaders_order():
    def load(model, x):
        for part, constant in ((slice(4), 1), (slice(2, 6), 2), (slice(4), 3)):
            model.w[part].fill_(constant)
        model.w[0].copy_(x[0, 0])

    assert not updated((6, 2), load)
