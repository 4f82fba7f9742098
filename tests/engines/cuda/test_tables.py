"""What the tables ask of the kernel: how wide its accesses are, and its limits."""

import numpy as np
import pytest

from affinec.engines.cuda.tables import copy_tables, divisors, hash_tables
from affinec.engines.table import ZERO
from affinec.errors import LimitError
from affinec.ir.dtypes import DType
from tests.engines.oracle import table

F64, F32, BF16, U8 = DType.f64, DType.f32, DType.bf16, DType.u8


def records(*rows):
    return copy_tables(table(rows), np.array([0, len(rows)])).copies


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (([64, 64], (0, [128, 2]), (16, [128, 2]), BF16, BF16), [(16, 512, 1)]),
        (([64, 64], (0, [2, 256]), (16, [2, 128]), BF16, BF16), [(16, 512, 2)]),
        (([64, 64], (0, [136, 2]), (16, [128, 2]), BF16, BF16), [(8, 1024, 2)]),
        (([64, 64], (0, [2, 128]), (16, [128, 2]), BF16, BF16), [(8, 512, 4)]),
        (([64, 64], (0, [4, 256]), (16, [256, 4]), F32, F32), [(4, 1024, 4)]),
        (([64, 64], (2, [2, 128]), (16, [128, 2]), BF16, BF16), [(2, 4096, 2)]),
        (([1000], (2, [2]), (18, [2]), BF16, BF16), [(2, 7, 1), (16, 124, 1), (2, 1, 0)]),
        (([1000], (2, [2]), (16, [2]), BF16, BF16), [(2, 1000, 1)]),
        (([1001], (3, [7]), (0, [1]), ZERO, U8), [(16, 62, 1), (1, 9, 1)]),
        (([4, 64], (0, [512, 4]), (0, [128, 2]), F32, BF16), [(8, 32, 2)]),
        (([1000], (4, [4]), (2, [2]), F32, BF16), [(1, 7, 1), (8, 124, 1), (1, 1, 0)]),
        (([1000], (4, [4]), (0, [2]), F32, BF16), [(1, 1000, 1)]),
        (([64], (0, [8]), (8, [2]), F64, BF16), [(4, 16, 1)]),
    ],
)
def test_accesses_are_as_wide_as_alignment_allows(row, expected):
    assert records(row)[["width", "accesses", "axes"]].tolist() == expected


def test_a_checksum_loads_vectors_wherever_its_indices_start():
    rows = table([([1000], (2, [2]), (12, [1]), BF16, BF16), ([64], (0, [4]), (3, [1]), F32, BF16)])
    assert hash_tables(rows).copies[["width", "accesses"]].tolist() == [(1, 7), (8, 124), (1, 1), (8, 8)]


def test_a_sum_is_as_wide_as_its_worst_term():
    def widths(*offsets):
        rows = [([64], (offset, [2]), (0, [2]), BF16, BF16, 1.0, n > 0) for n, offset in enumerate(offsets)]
        return records(*rows)["width"].tolist()

    assert widths(0, 256, 512) == [8, 8, 8]
    assert widths(0, 256, 514) == [1, 1, 1]


def test_a_huge_copy_is_cut_below_the_kernels_largest_index():
    accesses = records(([3, 1 << 33], (0, [1 << 35, 2]), (0, [1 << 33, 1]), U8, U8))["accesses"]
    assert accesses.max() <= 1 << 30
    assert accesses.sum(dtype=np.int64) == 3 << 33


def test_a_step_too_large_for_a_grid_is_refused():
    with pytest.raises(LimitError, match="2,147,483,647"):
        records(([1 << 41], (0, [2]), (0, [1]), U8, U8))


def test_multiply_and_shift_divides_exactly():
    rng = np.random.default_rng(0)
    powers = 1 << np.arange(2, 31)
    extent = np.concatenate([np.arange(2, 3000), powers - 1, powers, powers[:-1] + 1, rng.integers(2, 1 << 30, 3000)])
    multiplier, shift = divisors(extent)
    top = (1 << 31) - 1
    assert multiplier.max() < 1 << 32
    for n in (extent - 1, extent, top, top // extent * extent, top // extent * extent - 1):
        assert (((n * multiplier >> 32) + n) >> shift == n // extent).all()
