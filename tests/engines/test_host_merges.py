"""The host's merge of low-rank factors, against exact arithmetic."""

import math

import numpy as np
import pytest

from affinec.engines.host.engine import HostEngine
from affinec.engines.host.jit import Cpu, this_cpu
from affinec.lower.merges import square_sums
from tests.engines.merges import random_case


@pytest.mark.parametrize("cpu", [this_cpu(), Cpu(this_cpu().triple)], ids=["this CPU", "one with no extensions"])
def test_merges_have_the_bits_of_exact_arithmetic(cpu):
    for seed in range(40):
        case = random_case(seed)
        memory = case.arena
        records, bounds = case.records(memory.ctypes.data)
        bound = HostEngine(cpu=cpu).bind_merges(records, bounds)
        for step in range(len(bounds) - 1):
            bound.run(step)
        np.testing.assert_array_equal(memory, case.expected(), f"seed {seed}")


@pytest.mark.parametrize("size", [1e-4, 1.0, 100.0])
def test_sums_of_squares_do_not_depend_on_how_a_row_is_cut(size):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(3, 5000)) * size).astype(np.float32).astype(np.float64)
    whole = np.stack(list(square_sums(values, 1)))
    parts = np.split(rng.permuted(values, axis=1), [7, 1900], axis=1)
    np.testing.assert_array_equal(sum(np.stack(list(square_sums(part, 1))) for part in parts), whole)
    np.testing.assert_allclose(whole.sum(axis=0), [math.fsum(row**2) for row in values], rtol=1e-15)
