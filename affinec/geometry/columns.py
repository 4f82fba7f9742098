"""Small operations on int64 columns that every array stage shares."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

_KEY_LIMIT = 1 << 62
_FEW_ROWS = 256  # are sorted column by column sooner than their columns are joined into one key


def ints(values: ArrayLike | Sequence[Any]) -> Ints:
    return np.asarray(values, dtype=np.int64)


def ceildiv(a: Any, b: Any) -> Any:
    return -(-a // b)


def bounds_of(counts: ArrayLike) -> Ints:
    """Where each of some consecutive runs starts, and where the last one ends."""
    counts = np.asarray(counts).ravel()
    bounds = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(dtype=np.int64, out=bounds[1:])
    return bounds


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Repeats row i `counts[i]` times. Returns the row and the repeat's number: [2, 1] gives [0, 0, 1], [0, 1, 0]."""
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]


def gather_runs(bounds: Ints, runs: Ints) -> tuple[Ints, Ints]:
    """The values of the chosen runs, in order: for each, its place in `runs` and its own index."""
    starts = bounds[runs]
    rows, within = expand(bounds[runs + 1] - starts)
    return rows, starts[rows] + within


def changes(*columns: NDArray[Any]) -> Bools:
    """True for the first row, and for each that differs from the one before."""
    changed = np.zeros(len(columns[0]), dtype=bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def groups_of(values: Ints, *keys: Ints) -> list[Ints]:
    """Cuts `values` wherever one of the keys changes."""
    return np.split(values, np.flatnonzero(changes(*keys)))[1:]


def rows_of(*columns: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
    """Each row as plain Python values."""
    return zip(*(column.tolist() for column in columns), strict=True)


def all_in_row(table: Bools) -> Bools:
    """`table.all(axis=1)`, which NumPy is slow at when rows are short."""
    return np.logical_and.reduce(np.ascontiguousarray(table.T))


def dense_ranks(key: Ints) -> Ints:
    """Numbers the distinct values from 0, in ascending order."""
    return np.unique(key, return_inverse=True)[1]


def numbered(keys: Iterable[Hashable]) -> Ints:
    """For each of some Python values, the place of the first that equals it."""
    return np.fromiter(map(dict[Hashable, int]().setdefault, keys, count()), np.int64)


def sort_key(columns: Sequence[NDArray[Any]]) -> Ints:
    """One column that sorts and compares as the given ones do, the first being the most significant."""
    if len(columns) == 1 or not len(columns[0]):
        return ints(columns[0])
    key, extent = np.zeros(len(columns[0]), dtype=np.int64), 1
    for column in map(np.ascontiguousarray, columns):
        low = int(column.min())
        width = int(column.max()) - low + 1
        if width == 1:
            continue
        if extent * width >= _KEY_LIMIT:
            key, extent = dense_ranks(key), len(key)
        if extent * width >= _KEY_LIMIT:
            column, low, width = dense_ranks(column), 0, len(key)
        key *= width
        key += ints(column) - low if low else ints(column)
        extent *= width
    return key


def order_by(*columns: NDArray[Any]) -> Ints:
    """The stable order of the rows, the first column being the most significant."""
    if len(columns[0]) <= _FEW_ROWS:
        return np.lexsort(columns[::-1])
    return sort_key(columns).argsort(kind="stable")


def distinct(*columns: NDArray[Any]) -> tuple[Ints, Ints]:
    """Numbers the distinct rows in ascending order. Returns each row's number and each number's first row."""
    key = sort_key(columns)
    order = key.argsort(kind="stable")
    first = changes(key[order])
    numbers = np.empty(len(key), dtype=np.int64)
    numbers[order] = first.cumsum() - 1
    return numbers, order[first]


def are_distinct(values: Ints) -> bool:
    """Several times as fast as `distinct`, since it needs no stable order."""
    return bool(changes(np.sort(values)).all())


def sum_by(groups: Ints, values: NDArray[Any], size: int) -> Ints:
    """The exact sum of each group's values."""
    totals = np.zeros(size, dtype=np.int64)
    np.add.at(totals, groups, ints(values))
    return totals


def max_by(groups: Ints, values: Ints, size: int) -> Ints:
    """The largest of each group's values, and at least 0."""
    largest = np.zeros(size, dtype=np.int64)
    np.maximum.at(largest, groups, values)
    return largest


def offsets_within(sizes: Ints, first: Bools) -> Ints:
    """The sum of the sizes before each row, counted anew from each row where `first` is true."""
    before = np.cumsum(sizes) - sizes
    return before - before[first][np.cumsum(first) - 1]


def fingerprint(*arrays: NDArray[Any]) -> bytes:
    """A digest that is equal just for arrays of equal shapes and values."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array, dtype=np.int64).reshape(-1).data)
    return digest.digest()


def distinct_runs(bounds: Ints, values: Ints) -> tuple[Ints, Ints]:
    """Like `distinct`, for rows of any length: row i is `values[bounds[i]:bounds[i + 1]]`, which is not empty."""
    lengths = np.diff(bounds)
    numbers = np.empty(len(lengths), dtype=np.int64)
    firsts = [np.zeros(0, np.int64)]
    found = 0
    for length in np.flatnonzero(np.bincount(lengths)).tolist():
        rows = np.flatnonzero(lengths == length)
        starts = bounds[rows]
        if length > 8:
            table = values[starts[:, None] + np.arange(length)]
            whole_rows = table.astype(">i8").view(f"V{8 * length}").reshape(-1)
            _, first, number = np.unique(whole_rows, return_index=True, return_inverse=True)
        else:
            number, first = distinct(*(values[place:][starts] for place in range(length)))
        numbers[rows] = number + found
        firsts.append(rows[first])
        found += len(first)
    return numbers, np.concatenate(firsts)
