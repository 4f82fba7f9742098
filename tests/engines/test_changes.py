"""The kernels behind deltas beside NumPy, and deltas that are damaged."""

import ctypes
import mmap
import zlib

import numpy as np
import pytest

from affinec.engines.host.changes import ChangeFinder, Changes, Patcher
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ints
from affinec.runtime.delta.encoding import NO_RANGES, DamagedDelta, Delta, DeltaEncoding


def random_changes(rng, nbytes, share):
    positions = np.flatnonzero(rng.random(nbytes) < share)
    return Changes(positions, rng.choice([1, 255, 8, 9, 249, 248, 128], len(positions)).astype(np.uint8))


def between_guard_pages(nbytes):
    """Bytes, in whole pages. Reading or writing the one before or after them ends the process."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, nbytes + 2 * page), np.uint8)
    for guard in (memory[:page], memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), 0) == 0
    return memory[page:-page]


def test_the_finder_lists_what_numpy_does_and_touches_no_neighbour():
    """The bytes on either side of a chunk are another thread's. Even writing them back as they were loses changes."""
    finder, listed, snapshot = ChangeFinder(1 << 16, 0.4), 0, between_guard_pages(1 << 16)
    for seed in range(120):
        rng = np.random.default_rng(seed)
        width, memory = int(rng.choice([1, 2, 4, 8])), rng.integers(0, 256, 1 << 16, np.uint8)
        runs = [(rng.integers(99), width * rng.choice([1, 7, 64, 1100]), rng.integers(1, 3), 9001) for _ in range(3)]
        new = np.concatenate([memory[at + n * step :][:size] for at, size, count, step in runs for n in range(count)])
        expected = random_changes(rng, len(new), rng.choice([0, 0.001, 0.02, 0.2, 1]))
        old = snapshot[-len(new) :] if seed % 4 else snapshot[: len(new)]
        old[:] = new
        old[expected.positions] -= expected.differences
        found = finder.update(ints(runs) + ints([memory.ctypes.data, 0, 0, 0]), old.ctypes.data, len(new), width)
        assert old.tobytes() == new.tobytes()
        assert found.elements == len(set(expected.positions // width))
        assert (found.changes is None) == (found.elements > 0.4 * len(new) / width)
        assert found.changes is None or all(map(np.array_equal, found.changes, expected))
        listed += bool(found.changes and found.elements)
    assert listed > 30


def test_the_patcher_reaches_strided_elements():
    rng, memory = np.random.default_rng(0), np.zeros((6, 10, 12), np.int32)
    views = [memory[0], memory[1:3, 2:9:2, 3:8].transpose(2, 0, 1), memory[4, :, 5:6], memory[5, :1, :1]]
    views = [view.reshape((1,) * (3 - view.ndim) + view.shape) for view in views]
    columns = zip(*((view.shape, [view.ctypes.data], [view.strides]) for view in views), strict=True)
    stops = np.cumsum([view.nbytes for view in views])
    changes, expected = random_changes(rng, stops[-1], 0.6), np.zeros(stops[-1], np.uint8)
    Patcher(Blocks(*map(ints, columns)), ints([4] * 4), -ints([0, *stops[:-1]])).apply(0, stops, changes)
    expected[changes.positions] = changes.differences
    assert b"".join(view.tobytes() for view in views) == expected.tobytes()
    assert np.count_nonzero(memory.view(np.uint8)) == len(changes.positions)


@pytest.mark.parametrize("share", [0, 2e-5, 0.001, 0.3])
def test_a_delta_comes_back_as_it_was(share):
    encoding, changes = DeltaEncoding(), random_changes(np.random.default_rng(1), 1 << 19, share)
    for ranges, plain in ((NO_RANGES, []), (ints([[3, 8]]), [np.arange(5, dtype=np.uint8)])):
        data = np.frombuffer(b"".join(encoding.encode(Delta(changes, ranges, plain), 4)), np.uint8)
        back = encoding.decode(data, 4, 1 << 19)
        assert all(map(np.array_equal, [*back.changes, back.ranges, back.plain], [*changes, ranges, plain]))


def test_a_damaged_delta_never_reaches_outside_its_message():
    """Its checksum is then made right again, so that only the other checks stand in its way."""
    rng, encoding, nbytes, refused = np.random.default_rng(2), DeltaEncoding(), 100_000, 0
    delta = Delta(random_changes(rng, nbytes, 0.0004), ints([[10, 14], [99_990, nbytes]]), [np.ones(14, np.uint8)])
    sound = np.concatenate(encoding.encode(delta, 1))
    for place in range(4, len(sound)):
        flipped = sound.copy()
        flipped[place] ^= 1 << rng.integers(8)
        for data in (flipped, sound[:place].copy()):
            with pytest.raises(DamagedDelta, match="checksum"):
                encoding.decode(data, 1, nbytes)
            data[:4].view("<u4")[0] = zlib.crc32(data[4:].data)
            try:
                decoded = encoding.decode(data, 1, nbytes)
            except DamagedDelta:
                refused += 1
                continue
            reach = np.concatenate([decoded.changes.positions, decoded.ranges[:, 0], decoded.ranges[:, 1] - 1])
            assert reach.min() >= 0 and reach.max() < nbytes
            decoded.apply(np.zeros(nbytes, np.uint8))
    assert refused > len(sound)
