"""The host kernels that move bits."""

from llvmlite import ir

from affinec.engines.host.driver import Ahead, KernelCode
from affinec.engines.host.jit import I64, Cpu, Value
from affinec.engines.host.rows import LINE, TILE, Kernel, Kind
from affinec.engines.table import ZERO

_UNROLL = 4
_LONGEST_INLINE = 4096
"""The C library moves longer runs faster."""
_BLOCK = 256
"""A transpose passes through the stack in square blocks of this many bytes a side."""

_ROWS_AHEAD, _BYTES_AHEAD = 16, 2048
"""How far ahead to prefetch: in a transpose, and in other copies."""
_SMALL_BLOCK = 16 << 10
"""A block of up to this many bytes is over before prefetching within it pays. It prefetches the next block."""


class _CopyKernel:
    def __init__(self, code: KernelCode, kernel: Kernel) -> None:
        self.code, self.kernel, self.size = code, kernel, 1 << kernel.size

    def emit(self) -> None:
        code = self.code
        if self.kernel.kind == Kind.SINGLE:
            self._run(code.write, code.read, self._ahead(Ahead(code.i64(0), code.i64(0)), code.run))
        elif self.kernel.kind == Kind.TRANSPOSE:
            self._transpose()
        else:
            inner, outer = code.record.axis(0), code.record.axis(1)
            runs_ahead = code.i64(_BYTES_AHEAD) // code.run + 1
            within = Ahead(inner.write * runs_ahead, inner.read * runs_ahead)
            ahead = self._ahead(within, code.run * inner.extent * outer.extent)
            for start, stop, index in code.bands():
                write = code.write + index * outer.write + start * inner.write
                self._runs(write, code.read + index * outer.read + start * inner.read, stop - start, ahead)

    def _fetch(self, read: Value, size: int) -> Value:
        element, lanes = (ir.IntType(8 * size), 1) if size <= 8 else (I64, size // 8)
        return self.code.constant(element, [0] * lanes) if self.kernel.read == ZERO else read.load(element, lanes)

    def _library_call(self, write: Value, read: Value, length: Value) -> None:
        if self.kernel.read == ZERO:
            self.code.call("memset", write, self.code.i32(0), length)
        else:
            self.code.call("memmove", write, read, length)

    def _prefetch(self, write: Value, read: Value, ahead: Ahead | None) -> None:
        if ahead and self.kernel.read != ZERO:
            (read + ahead.read).prefetch()
        if ahead and not self.kernel.stream:
            (write + ahead.write).prefetch()

    def _lines(self, write: Value, read: Value, length: Value, ahead: Ahead | None = None) -> None:
        """Moves any length: whole cache lines inline, and streamed if the kernel streams."""
        code = self.code
        head = (write * -1 & LINE - 1).at_most(length)
        with code.when(head > 0):
            self._library_call(write, read, head)
        with code.loop(head, length - (LINE - 1)) as loop:
            line = self._fetch(read + loop.index, LINE)
            self._prefetch(write + loop.index, read + loop.index, ahead)
            if self.kernel.stream:
                (write + loop.index).stream(line, LINE)
            else:
                (write + loop.index).store(line)
            loop.advance(loop.index + LINE)
        with code.when(loop.index < length):
            self._library_call(write + loop.index, read + loop.index, length - loop.index)

    def _move(self, write: Value, read: Value, size: int, ahead: Ahead | None) -> None:
        self._prefetch(write, read, ahead)
        write.store(self._fetch(read, size))

    def _run(self, write: Value, read: Value, ahead: Ahead | None) -> None:
        code, kind, run = self.code, self.kernel.kind, self.code.run
        if kind in (Kind.EXACT, Kind.PAIR):
            self._move(write, read, self.size, ahead)
            if kind == Kind.PAIR:
                self._move(write + (run - self.size), read + (run - self.size), self.size, ahead)
        elif self.kernel.stream:
            self._lines(write, read, run, ahead)
        else:
            inline = (run >= LINE) & (run <= _LONGEST_INLINE)
            with code.when(inline.equals(0)):
                self._library_call(write, read, run)
            with code.when(inline):
                for offset in code.range(0, run - LINE, LINE):
                    self._move(write + offset, read + offset, LINE, ahead)
                self._move(write + (run - LINE), read + (run - LINE), LINE, ahead)

    def _ahead(self, within: Ahead, block_bytes: Value) -> Ahead:
        """A small block prefetches the next block, and a larger one what is further on `within` itself."""
        small, in_next = block_bytes <= _SMALL_BLOCK, self.code.next_block
        return Ahead(within.write.where(small, in_next.write), within.read.where(small, in_next.read))

    def _runs(self, write: Value, read: Value, count: Value, ahead: Ahead) -> None:
        """Moves `count` runs along axis 0."""
        code, inner = self.code, self.code.record.axis(0)
        done = code.i64(0)
        for unroll in (_UNROLL, 1) if self.size <= 16 and self.kernel.kind != Kind.LONG else (1,):
            with code.loop(done, count - (unroll - 1), write, read) as loop:
                write, read = loop.state
                if self.kernel.stream:  # the lines at a run's ends are shared, so they must be read first
                    with code.when((write + ahead.write | code.run) & LINE - 1 > 0):
                        (write + ahead.write).prefetch()
                        (write + ahead.write + code.run).prefetch()
                for number in range(unroll):  # runs this short are close together, so one prefetch serves them all
                    self._run(write, read, None if number else ahead)
                    write, read = write + inner.write, read + inner.read
                loop.advance(loop.index + unroll, write, read)
            done, (write, read) = loop.index, loop.state

    def _flush(self, write: Value, start: Value, stop: Value, length: Value, staged: Value) -> None:
        """Of `length` bytes at `write`, writes those from `start` to `stop`, which are at `staged`.

        Only whole cache lines are written but at the two ends: what is left over waits in the line before `staged`.
        """
        first = ((write + start & -LINE) - write).at_least(0)
        last = ((write + stop & -LINE) - write).at_least(0).where(stop >= length, length)
        self._lines(write + first, staged + (first - start), last - first)
        (staged - LINE).store((staged + (stop - start) - LINE).load(I64, LINE // 8))

    def _transpose(self) -> None:
        """Going through the stack uses up each line at once, which matters where strides map all to one cache set.

        A tile that would stick out is moved back, and so overlaps the one before.
        """
        code, size, inner, outer = self.code, self.size, self.code.record.axis(0), self.code.record.axis(1)
        lanes, pitch = TILE // size, LINE + _BLOCK
        staged = code.scratch(_BLOCK // size * pitch) + LINE
        for column in code.range(0, outer.extent, _BLOCK // size):
            column = column.at_most(outer.extent - lanes)
            columns = (outer.extent - column).at_most(_BLOCK // size)
            for start in code.range(0, inner.extent, _BLOCK // size):
                stop = (start + _BLOCK // size).at_most(inner.extent)
                for row in code.range(start, stop, lanes):
                    row = row.at_most(stop - lanes)
                    read = code.read + row * inner.read + column * size
                    for ahead in code.range(_ROWS_AHEAD, _ROWS_AHEAD + lanes):
                        for offset in code.range(0, columns * size + (read & LINE - 1), LINE):
                            (read + ahead * inner.read + offset).prefetch()
                    for index in code.range(0, columns, lanes):
                        index = index.at_most(columns - lanes)
                        self._tile(
                            staged + index * pitch + (row - start) * size, pitch, read + index * size, inner.read
                        )
                for index in code.range(0, columns):
                    write = code.write + (column + index) * outer.write
                    self._flush(write, start * size, stop * size, inner.extent * size, staged + index * pitch)

    def _tile(self, write: Value, write_stride: int, read: Value, read_stride: Value) -> None:
        """Transposes a square of n vectors in registers, by interleaving its halves log2(n) times."""
        lanes = TILE // self.size
        half = lanes // 2
        low = [lane + side for lane in range(half) for side in (0, lanes)]
        high = [lane + half for lane in low]
        vectors = [(read + read_stride * row).load(ir.IntType(8 * self.size), lanes) for row in range(lanes)]
        for _ in range(half.bit_length()):
            vectors = [vectors[i].shuffled(vectors[i + half], picks) for i in range(half) for picks in (low, high)]
        for row, vector in enumerate(vectors):
            (write + write_stride * row).store(vector)


def copy_kernel(cpu: Cpu, kernel: Kernel) -> KernelCode:
    code = KernelCode(cpu)
    _CopyKernel(code, kernel).emit()
    return code
