"""The host kernels that move bits."""

from __future__ import annotations

from llvmlite import ir

from affinec.runtime.engines.host_driver import KernelCode
from affinec.runtime.engines.host_jit import I64, Cpu, Value
from affinec.runtime.engines.host_rows import TILE, Kernel, Kind
from affinec.runtime.engines.table import ZERO

_UNROLL = 4


class _Mover:
    """Writes the code that moves one run."""

    def __init__(self, code: KernelCode, kernel: Kernel) -> None:
        self.code, self.kernel = code, kernel

    def fetch(self, read: Value, size: int) -> Value:
        element, lanes = (ir.IntType(8 * size), 1) if size <= 8 else (I64, size // 8)
        return self.code.constant(element, [0] * lanes) if self.kernel.read == ZERO else read.load(element, lanes)

    def any_length(self, write: Value, read: Value, size: Value) -> None:
        if self.kernel.read == ZERO:
            self.code.call("memset", write, self.code.i32(0), size)
        else:
            self.code.call("memmove", write, read, size)

    def run(self, write: Value, read: Value) -> None:
        size, run = 1 << self.kernel.size, self.code.run
        if self.kernel.kind in (Kind.SINGLE, Kind.LONG):
            self.any_length(write, read, run)
            return
        write.store(self.fetch(read, size))
        if self.kernel.kind == Kind.PAIR:
            (write + (run - size)).store(self.fetch(read + (run - size), size))


def _runs(code: KernelCode, mover: _Mover) -> None:
    inner, outer = code.record.axis(0), code.record.axis(1)
    for start, stop, index in code.bands():
        write = code.write + index * outer.write + start * inner.write
        read = code.read + index * outer.read + start * inner.read
        for unroll in (_UNROLL, 1) if mover.kernel.size <= 4 else (1,):
            with code.loop(start, stop - (unroll - 1), write, read) as loop:
                write, read = loop.state
                for _ in range(unroll):
                    mover.run(write, read)
                    write, read = write + inner.write, read + inner.read
                loop.advance(loop.index + unroll, write, read)
            start, (write, read) = loop.index, loop.state


def _transposed(vectors: list[Value]) -> list[Value]:
    """Transposes a square of vectors: interleaving its halves log2(n) times does that."""
    half = len(vectors) // 2
    low = [lane + side for lane in range(half) for side in (0, len(vectors))]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffled(vectors[i + half], picks) for i in range(half) for picks in (low, high)]
    return vectors


def _transpose(code: KernelCode, size: int) -> None:
    inner, outer = code.record.axis(0), code.record.axis(1)
    lanes, element = TILE // size, ir.IntType(8 * size)
    for j in code.range(0, outer.extent, lanes):
        for i in code.range(0, inner.extent, lanes):
            a, b = i.at_most(inner.extent - lanes), j.at_most(outer.extent - lanes)
            read, write = code.read + a * inner.read + b * size, code.write + b * outer.write + a * size
            tile = _transposed([(read + inner.read * k).load(element, lanes) for k in range(lanes)])
            for k, line in enumerate(tile):
                (write + outer.write * k).store(line)


def copy_kernel(cpu: Cpu, kernel: Kernel) -> KernelCode:
    code = KernelCode(cpu)
    mover = _Mover(code, kernel)
    if kernel.kind == Kind.SINGLE:
        mover.run(code.write, code.read)
    elif kernel.kind == Kind.TRANSPOSE:
        _transpose(code, 1 << kernel.size)
    else:
        _runs(code, mover)
    return code
