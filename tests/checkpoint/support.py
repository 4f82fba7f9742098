"""Checkpoints written and read by the safetensors library, and what NumPy says that a conversion gives."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from affinec.api.layout import parse
from affinec.checkpoint.convert import Conversion
from affinec.checkpoint.decide.layouts import tensors_in
from affinec.checkpoint.decide.locate import locate
from affinec.checkpoint.decide.weights import Choices, Weights
from affinec.checkpoint.execute.destination import Destination
from affinec.cli import main
from affinec.cluster.agreement import ALONE, connected
from affinec.engines.table import CHECKSUM_MIX, CHECKSUM_STEP
from affinec.formats.base import OutputOptions
from affinec.formats.registry import open_checkpoint
from affinec.ir.dtypes import DType, as_dtype
from affinec.layouts.dsl.reference import Reference
from tests.engines.oracle import decode, encode, unsigned

AFFINEC = [sys.executable, "-m", "affinec"]

HALVES = """\
param N = 6
tensor w : f32[N, 8]
tensor b : bf16[4]
layout rows on mesh(r = 2) {
    w = split(w, 0, r)
    b = b
}
layout columns on mesh(r = 2) {
    w = split(w, 1, r)
    b = split(b, 0, r)
}
reshard rows -> columns
"""


def bits_of(tensor):
    flat = tensor.contiguous().reshape(-1)
    bits = flat.view(torch.uint8).numpy() if flat.numel() else np.zeros(0, np.uint8)
    return bits.view(f"u{tensor.element_size()}").reshape(tensor.shape)


def tensor_of(dtype, bits):
    kind = getattr(torch, dtype.torch_name)
    if not bits.size:
        return torch.empty(bits.shape, dtype=kind)
    return torch.from_numpy(bits.reshape(-1).view(np.uint8).copy()).view(kind).reshape(bits.shape)


def rank_file(folder, rank):
    return Path(folder) / f"rank-{rank:05}.safetensors"


def save_ranks(folder, ranks):
    """`ranks` is a list of {name: (dtype, bits)}."""
    folder.mkdir(exist_ok=True)
    for rank, buffers in enumerate(ranks):
        save_file({name: tensor_of(*buffer) for name, buffer in buffers.items()}, rank_file(folder, rank))


def assert_file(path, expected):
    found = load_file(path)
    assert found.keys() == expected.keys()
    for name, (dtype, bits) in expected.items():
        assert (as_dtype(found[name].dtype), tuple(found[name].shape)) == (dtype, bits.shape), name
        assert np.array_equal(bits_of(found[name]), bits), name


def assert_ranks(folder, ranks):
    assert sorted(folder.glob("*.safetensors")) == [rank_file(folder, rank) for rank in range(len(ranks))]
    for rank, buffers in enumerate(ranks):
        assert_file(rank_file(folder, rank), buffers)


class Oracle:
    """Random bits for the source of a spec that stores each element in one way, and the target that they make."""

    def __init__(self, text, params=None, seed=0):
        self.spec, reference = parse(text, params), Reference(text, params)
        self._mesh = [size for _, size in self.spec.source.mesh]
        count = 1 + sum(tensor.numel for tensor in self.spec.source.tensors.values())
        self._pool = np.random.default_rng(seed).integers(0, 2**64, (self.spec.source.size, count), np.uint64)
        self._ways, self._way = [], np.full(count, -1)
        self.source, self.target = (
            [{n: (h.dtype, make(h, rank)) for n, h in reference.buffers(side, rank).items()} for rank in range(size)]
            for side, make, size in (
                ("source", self._held, self.spec.source.size),
                ("target", self._needed, self.spec.target.size),
            )
        )

    def _bits(self, dtype, addend, ids):
        bits = self._pool[addend, ids].astype(unsigned(dtype))
        return bits & 1 if dtype == DType.bool else bits

    def _held(self, held, rank):
        bits = np.array(self._bits(held.dtype, 0, held.ids))
        coordinates = np.unravel_index(rank, self._mesh)
        for code, (scale, axes) in enumerate(held.storages):
            mine = (held.storage == code) & (held.ids > 0)
            sizes = [self._mesh[axis] for axis in axes]
            addend = np.ravel_multi_index([coordinates[axis] for axis in axes], sizes) if axes else 0
            bits[mine] = self._bits(held.dtype, addend, held.ids[mine])
            way = (held.dtype, scale, int(np.prod(sizes)))
            self._ways += [way] * (way not in self._ways)
            self._way[held.ids[mine]] = self._ways.index(way)
        return bits

    def _needed(self, held, _):
        bits = np.zeros(held.ids.shape, unsigned(held.dtype))
        for code, (wanted, _) in enumerate(held.storages):
            for number, (dtype, scale, addends) in enumerate(self._ways):
                mine = (held.storage == code) & (self._way[held.ids] == number)
                if not mine.any():
                    continue
                terms = [self._bits(dtype, addend, held.ids[mine]) for addend in range(addends)]
                if (dtype, scale, addends) == (held.dtype, wanted, 1):
                    bits[mine] = terms[0]
                    continue
                wide = np.float64 if DType.f64 in (dtype, held.dtype) else np.float32
                with np.errstate(all="ignore"):
                    first, *rest = (decode(term, dtype).astype(wide) for term in terms)
                    value = sum(rest, first) * wide(float(wanted / scale))
                    bits[mine] = encode(value.astype(np.float64), held.dtype)
        return bits

    def whole(self):
        """The bits of each tensor, for a source with no cast, scale or sum."""
        tensors, first = {}, 1
        for name, tensor in self.spec.source.tensors.items():
            ids = np.arange(first, first + tensor.numel)
            tensors[name] = (tensor.dtype, self._bits(tensor.dtype, 0, ids).reshape(tensor.shape))
            first += tensor.numel
        return tensors


def checksum_line(name, dtype, bits):
    """What `checksum` prints for a whole tensor, from the definition."""
    total = 0
    for index, value in enumerate(bits.reshape(-1).tolist()):
        x = (value + (index + 1) * CHECKSUM_STEP) % 2**64
        x = (x ^ x >> 30) * CHECKSUM_MIX[0] % 2**64
        x = (x ^ x >> 27) * CHECKSUM_MIX[1] % 2**64
        total += x ^ x >> 31
    return f"{total % 2**64:016x}  {name}  {dtype}{list(bits.shape)}"


def planned(folder, spec):
    weights = Weights(open_checkpoint(folder), spec.source)
    locate(weights.checkpoint, spec.source)
    return Conversion(weights, spec.target, OutputOptions(), None, Choices())


def convert(folder, out, spec, window=1 << 20, threads=2):
    conversion = planned(folder, spec)
    with connected(ALONE, 60, "conversion") as control:
        conversion.run(Destination(out, force=False), control, threads, window)


def stored_tensors(path):
    return tensors_in(open_checkpoint(path))


def run(*arguments):
    """The command line, in this process. Returns 0, 2 for a wrong call, or else the error message."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code
    raise AssertionError("the command did not exit")


def spawn(*arguments, before=(), **options):
    command = [*before, *AFFINEC, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def snapshot(folder):
    """Every file and link below a folder, with its contents."""
    return {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in Path(folder).rglob("*")
    }
