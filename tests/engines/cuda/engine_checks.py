"""Checks of the engine that run unchanged on the stand-in and on a GPU. Each takes a `Machine`."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from numpy.testing import assert_array_equal

from affinec.engines.cuda import tables as cuda_tables
from affinec.engines.table import ZERO, Copies, Repeats
from affinec.geometry.blocks import dense_strides
from affinec.ir.dtypes import DType
from tests.engines import merges, oracle
from tests.engines.oracle import FLOATS, Case, random_case, table, unsigned

ALL = []


def check(function):
    ALL.append(function)
    return function


def _noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, dtype=np.uint8)


def _compare(machine, case, note=""):
    address = machine.upload(case.arena)
    if case.checksum:
        assert_array_equal(machine.engine.checksums(case.at(address)), case.expected(), note)
        assert_array_equal(machine.read(address, len(case.arena)), case.arena, note)
        return
    bound = machine.engine.bind(case.at(address), case.bounds, case.reread)
    for step in range(case.steps):
        bound.run(step)
    assert_array_equal(machine.read(address, len(case.arena)), case.expected(), note)


def _compare_rows(machine, rows, nbytes):
    _compare(machine, Case(_noise(nbytes), table(rows), np.array([0, len(rows)]), None))


def _cast(machine, bits, read, write, factor=1.0):
    """The result of a cast, which must be the same in vectors and one element at a time."""
    source, count = machine.upload(bits), len(bits)
    dense, spaced = machine.allocate(count * write.size), machine.allocate(2 * count * write.size)
    places = [(dense, [write.size]), (spaced, [2 * write.size])]
    machine.run(table([([count], (source, [read.size]), place, read, write, factor) for place in places]))
    result = machine.read(dense, count, unsigned(write))
    assert_array_equal(machine.read(spaced, 2 * count, unsigned(write))[::2], result, f"{read} to {write}")
    return result


def _torch_cast(bits, read, write):
    """Torch's bits, but with the one NaN of the engines, and saturating as f8e4m3 does from torch 2.13."""
    values = torch.from_numpy(bits.view(np.uint8)).view(getattr(torch, read.torch_name))
    if write == DType.f8e4m3:
        values = values.float().clamp(-448, 448)
    result = values.to(getattr(torch, write.torch_name))
    expected = result.view(torch.uint8).numpy().view(unsigned(write)).copy()
    expected[result.double().isnan().numpy()] = (1 << 8 * write.size - 1) - 1
    return expected


def _near_ties(wide, narrow):
    """The patterns of `wide` at and beside the midpoints between neighbouring values of `narrow`."""
    if narrow.size <= 2:
        patterns = np.arange(1 << 8 * narrow.size - 1)
        patterns = np.concatenate([patterns[:1100], patterns[1100:-1100:7], patterns[-1100:]])
    else:
        patterns = np.concatenate([np.arange(100), 0x7F800000 - np.arange(100), np.arange(0, 1 << 31, 1_000_003)])
    here, below = (oracle.decode(np.maximum(patterns - n, 0).astype(unsigned(narrow)), narrow) for n in (0, 1))
    with np.errstate(all="ignore"):
        ties = oracle.encode(here + (here - below) / 2, wide)
    bits = np.concatenate([ties - 1, ties, ties + 1])
    return np.concatenate([bits, bits | unsigned(wide).type(1 << 8 * wide.size - 1)])


@check
def random_tables(machine):
    for seed in range(60):
        _compare(machine, random_case(seed), f"seed {seed}")


@check
def random_tables_that_repeat(machine):
    for seed in range(24):
        _compare(machine, oracle.repeating_case(seed, rows=6), f"seed {seed}")


@check
def wide_accesses_that_repeat_at_any_distance(machine):
    """Moves, casts and transposes whose first time is aligned, and whose later ones may not be."""
    rows = [
        ([20_000], (0, [2]), (40_000, [2]), DType.bf16, DType.bf16),
        ([1024], (0, [4]), (80_000, [2]), DType.f32, DType.bf16),
        ([32, 32], (0, [2, 64]), (90_000, [64, 2]), DType.bf16, DType.bf16),
    ]
    for skew in [(0, 0), (4, 0), (0, 2), (8, 8)]:
        bases = np.array([[0, 0], [100_000, 100_000], [200_000 + skew[0], 200_000 + skew[1]]])
        copies = replace(table(rows), repeats=Repeats(np.full(3, 3), np.zeros(3, np.int64), bases))
        _compare(machine, Case(_noise(300_000), copies, np.array([0, 3]), None), f"skew {skew}")


@check
def random_checksums(machine):
    for seed in range(20):
        _compare(machine, random_case(seed, elements=20_000, rows=6, checksum=True), f"seed {seed}")


@check
def copies_too_large_for_one_record(machine):
    with mock.patch.object(cuda_tables, "_MOST_ACCESSES", 37):
        for seed in range(100, 108):
            _compare(machine, random_case(seed, elements=600, checksum=seed % 2 == 1), f"seed {seed}")


@check
def every_narrow_pattern_casts_as_torch_does(machine):
    for read, write in itertools.permutations(FLOATS, 2):
        if read.size <= 2:
            bits = np.arange(1 << 8 * read.size).astype(unsigned(read))
            assert_array_equal(_cast(machine, bits, read, write), _torch_cast(bits, read, write), f"{read} to {write}")


@check
def f32_casts_as_torch_does(machine):
    for write in set(FLOATS) - {DType.f32}:
        ties = [_near_ties(DType.f32, write)] if write.size < 4 else []
        bits = np.concatenate([_noise(200_000).view(np.uint32), np.array([0x7F800000, 0xFF800000], np.uint32), *ties])
        assert_array_equal(_cast(machine, bits, DType.f32, write), _torch_cast(bits, DType.f32, write), str(write))


@check
def f64_is_rounded_once(machine):
    for write in set(FLOATS) - {DType.f64}:
        bits = np.concatenate([_noise(8000).view(np.uint64), _near_ties(DType.f64, write)])
        expected = oracle.encode(bits.view(np.float64), write)
        assert_array_equal(_cast(machine, bits, DType.f64, write), expected, str(write))


@check
def subnormal_products_are_kept(machine):
    values = np.float32(2.0**-126) * np.linspace(-4, 4, 1001, dtype=np.float32)
    result = _cast(machine, values.view(np.uint32), DType.f32, DType.f32, 1 / 3)
    assert_array_equal(result, (values * np.float32(1 / 3)).view(np.uint32))


@check
def sums_in_vectors_keep_their_order_and_work_in_place(machine):
    rng = np.random.default_rng(0)
    for read, write in itertools.product(FLOATS, FLOATS):
        arena = oracle.encode(rng.normal(size=5 * 4096) * 2.0 ** rng.integers(-6, 6, 5 * 4096), read).view(np.uint8)
        terms = [(term * 4096 * read.size + read.size, [(400 + 16 * term) * read.size, read.size]) for term in range(4)]
        apart = (len(arena) + write.size, [400 * write.size, write.size])
        target = terms[2] if read.size == write.size else apart
        rows = [([3, 333], term, target, read, write, 1 / 3, term is not terms[0]) for term in terms]
        _compare(machine, Case(np.concatenate([arena, _noise(10_000)]), table(rows), np.array([0, 4]), None))


@check
def every_pair_of_alignments(machine):
    pairs = list(itertools.product(range(16), range(16)))
    rows = [
        ([2, 256 + n % 23], (read, [320, 1]), (1024 * (n + 1) + write, [336, 1]), DType.u8, DType.u8)
        for n, (read, write) in enumerate(pairs)
    ]
    rows += [([300 + n], (0, [0]), (1024 * (n + 1) + 700 + n, [1]), ZERO, DType.u8) for n in range(12)]
    _compare_rows(machine, rows, 1024 * (len(pairs) + 1))


@check
def counts_at_the_edges_of_tiles(machine):
    counts = [1, 255, 256, 257, 1023, 1024, 1025, 2048, 2049]
    for read, write in [(DType.i16, DType.i16), (DType.f16, DType.bf16)]:
        rows = [([count], (0, [4]), (10_000 * (n + 1), [2]), read, write) for n, count in enumerate(counts)]
        _compare_rows(machine, rows, 10_000 * (len(counts) + 1))


@check
def many_tiny_copies(machine):
    _compare(machine, random_case(7, rows=700, elements=9))


@check
def full_rank_between_buffers_that_fit_exactly(machine):
    shape, order = (3, 2, 5, 2, 3, 7), (4, 2, 0, 3, 1, 5)
    for inner, dtype in [(1, DType.u8), (8, DType.i16), (3, DType.i64)]:
        source = _noise(int(np.prod(shape)) * inner * dtype.size).view(unsigned(dtype)).reshape(*shape[:-1], -1)
        view = source.transpose(order)
        target, strides = machine.allocate(source.nbytes), dense_strides(np.array([view.shape]))[0] * dtype.size
        machine.run(table([(view.shape, (machine.upload(source), view.strides), (target, strides), dtype, dtype)]))
        assert_array_equal(machine.read(target, source.size, source.dtype), view.reshape(-1))


@check
def transposes_in_squares_and_beside_them(machine):
    for dtype, (rows, columns), shift in itertools.product(
        [DType.u8, DType.i16, DType.i32, DType.i64], [(8, 8), (96, 40), (24, 72), (24, 9)], [0, 1]
    ):
        size, plane = dtype.size, (rows + 8) * (columns + 8) * dtype.size
        read, write = (shift * size, [plane, size, (rows + 8) * size]), (3 * plane, [plane, columns * size, size])
        with mock.patch.object(cuda_tables, "_MOST_ACCESSES", 9 if rows == 24 else 1 << 30):
            _compare_rows(machine, [([3, rows, columns], read, write, dtype, dtype)], 6 * plane)


@check
def checksums_in_vectors(machine):
    copied = [(dtype, dtype, 1.0) for dtype in (DType.u8, DType.i16, DType.i32, DType.i64)]
    for read, write, factor in copied + [(*pair, 0.75) for pair in itertools.product(FLOATS, FLOATS)]:
        size, arena = read.size, _noise(1000 * read.size)
        rows = table([([2, 333], (size, [400 * size, size]), (5, [1001, 1]), read, write, factor)])
        _compare(machine, Case(arena, rows, np.array([0, 1]), None, checksum=True), f"{read} to {write}")


@check
def strides_over_4_gib(machine):
    far, values = (1 << 32) + 64, np.arange(32, dtype=np.float32)
    wide, dense = machine.allocate(far + 64), machine.upload(values)
    spread, packed = (wide, [far, 4]), (dense, [64, 4])
    machine.run(table([([2, 16], packed, spread, DType.f32, DType.f32)]))
    assert_array_equal(machine.read(wide + far, 16, np.float32), values[16:])
    machine.run(
        table([([2, 16], place, packed, DType.f32, DType.f32, 2.0, place is spread) for place in (packed, spread)])
    )
    assert_array_equal(machine.read(dense, 32, np.float32), 4 * values)
    indices = (1 << 40, [1 << 33, 1])
    assert_array_equal(
        machine.engine.checksums(table([([2, 16], spread, indices, DType.f32, DType.f32)])),
        oracle.checksums(table([([2, 16], (0, [64, 4]), indices, DType.f32, DType.f32)]), values.view(np.uint8)),
    )


@check
def nothing_to_do(machine):
    nothing = Copies.concatenate([])
    bound = machine.engine.bind(nothing, np.array([0, 0, 0]))
    bound.run(0)
    bound.run(1)
    assert machine.engine.checksums(nothing).shape == (0,)


@check
def a_step_runs_only_its_own_rows(machine):
    memory = machine.upload(np.full(4, 9, np.uint8))
    rows = table([([1], (0, [0]), (memory + n, [1]), ZERO, DType.u8) for n in range(4)])
    machine.engine.bind(rows, np.array([1, 2, 2, 3])).run(2)
    assert_array_equal(machine.read(memory, 4), [9, 9, 0, 9])


@check
def each_run_takes_the_stream_of_the_moment_and_outlives_its_tables(machine):
    source, target = machine.allocate(5000), machine.allocate(5000)
    bound = machine.engine.bind(table([([5000], (source, [1]), (target, [1]), DType.u8, DType.u8)]), np.array([0, 1]))
    for seed in range(3):
        machine.stream = machine.new_stream()
        machine.write(source, _noise(5000, seed))
        bound.run(0)
        if seed == 2:
            del bound
            gc.collect()
        assert_array_equal(machine.read(target, 5000), _noise(5000, seed))


@check
def threads_need_no_context_and_are_left_with_none(machine):
    def work(seed):
        _compare(machine, random_case(seed, checksum=seed % 2 == 1))
        return int(machine.gpu.call("cuCtxGetCurrent"))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(8))) == [0] * 8


@check
def merges_have_the_bits_of_exact_arithmetic(machine):
    for seed in range(6):
        case = merges.random_case(seed)
        address = machine.upload(case.arena)
        records, bounds = case.records(address)
        bound = machine.engine.bind_merges(records, bounds)
        for step in range(len(bounds) - 1):
            bound.run(step)
        assert_array_equal(machine.read(address, len(case.arena)), case.expected(), f"seed {seed}")
