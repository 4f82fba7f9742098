"""The native loop over a table's records, and the view of a record that every kernel starts from.

A kernel is `kernel(record, write, read, reads, record_bytes, *ahead)`. It is given the addresses of the first element
written and read, and for a sum an array of the first address of each term. The terms' records follow one another.
`ahead` is the `Ahead` that leads to the next block.
"""

from collections.abc import Iterator
from typing import NamedTuple

from affinec.engines.host import rows
from affinec.engines.host.jit import Code, Cpu, Value
from affinec.engines.table import READ, WRITE

WORD = 8

_RECORDS_AHEAD, _LINES_AHEAD = 8, 4
"""The driver prefetches the first lines that a coming record reads, which no hardware could guess."""


class Ahead(NamedTuple):
    """How many bytes further on the memory is that is worth prefetching."""

    write: Value
    read: Value


class Axis(NamedTuple):
    extent: Value
    write: Value
    read: Value


class Record:
    def __init__(self, address: Value) -> None:
        self.address = address

    def __getitem__(self, word: Value | int) -> Value:
        return (self.address + word * WORD).load()

    def axis(self, index: Value | int) -> Axis:
        words = Record(self.address + index * (rows.AXIS_WORDS * WORD))
        return Axis(*(words[rows.AXES + word] for word in (rows.EXTENT, rows.WRITE_STRIDE, rows.READ_STRIDE)))


class KernelCode(Code):
    """A kernel that is being written."""

    def __init__(self, cpu: Cpu) -> None:
        super().__init__(cpu, 7)
        self.record = Record(self.arguments[0])
        self.write, self.read, self.reads, self.record_bytes = self.arguments[1:5]
        self.next_block = Ahead(*self.arguments[5:])
        self.run = self.record[rows.RUN]

    def bands(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over both axes, but for a stretch of axis 0. Yields that stretch's bounds, and the index on axis 1."""
        band, extent, outer = self.record[rows.BAND], self.record.axis(0).extent, self.record.axis(1).extent
        for start in self.range(0, extent, band):
            stop = (start + band).at_most(extent)
            for index in self.range(0, outer):
                yield start, stop, index


def walker(cpu: Cpu) -> Code:
    """`walk(record, write, reads, record_bytes, depth, *ahead)` calls the kernel along the outer axes below `depth`.

    It leaves `reads` as it was.
    """
    code = Code(cpu, 7)
    address, write, reads, record_bytes, depth, *ahead = code.arguments
    record = Record(address)
    with code.when(depth <= 2):
        code.call(record[rows.KERNEL], address, write, reads.load(), reads, record_bytes, *ahead)
        code.leave()
    axis = record.axis(depth - 1)

    def move(steps: Value | int) -> None:
        for term in code.range(0, record[rows.TERMS]):
            slot = reads + term * WORD
            slot.store(slot.load() + Record(address + term * record_bytes).axis(depth - 1).read * steps)

    for index in code.range(0, axis.extent):
        code.call("entry", address, write + index * axis.write, reads, record_bytes, depth - 1, *ahead)
        move(1)
    move(axis.extent * -1)
    return code


def _prefetch_lines(address: Value) -> None:
    for line in range(_LINES_AHEAD):
        (address + line * rows.LINE).prefetch()


def starter(cpu: Cpu, walk: int) -> Code:
    """`start(record, record_bytes)` runs a record that has outer axes, addends or repeats."""
    code = Code(cpu, 2)
    address, record_bytes = code.arguments
    record = Record(address)
    terms, first = record[rows.TERMS], record[rows.BASES]
    reads = code.scratch(terms * WORD)
    for term in code.range(1, terms):
        (reads + term * WORD).store(Record(address + term * record_bytes)[rows.READ_AT])
    read, write = record[rows.READ_AT] - Record(first)[READ], record[rows.WRITE_AT] - Record(first)[WRITE]
    end = first + record[rows.TIMES] * rows.PAIR_BYTES
    for bases in code.range(first, end, rows.PAIR_BYTES):
        coming = bases + _RECORDS_AHEAD * rows.PAIR_BYTES
        with code.when(coming < end):
            _prefetch_lines(read + Record(coming)[READ])
        reads.store(read + Record(bases)[READ])
        now, soon = Record(bases), Record((bases + rows.PAIR_BYTES).at_most(end - rows.PAIR_BYTES))
        ahead = Ahead(soon[WRITE] - now[WRITE], soon[READ] - now[READ])
        code.call(code.i64(walk), address, write + now[WRITE], reads, record_bytes, record[rows.DEPTH], *ahead)
    return code


def driver(cpu: Cpu) -> Code:
    """`run(first, end, record_bytes, start)` runs the records from one address to another."""
    code = Code(cpu, 4)
    first, end, record_bytes, start = code.arguments
    for address in code.range(first, end, record_bytes):
        record = Record(address)
        _prefetch_lines(Record((address + record_bytes * _RECORDS_AHEAD).at_most(end - record_bytes))[rows.READ_AT])
        rest = record[rows.REST]
        with code.when(rest.equals(0)):
            reads = address + rows.READ_AT * WORD
            soon = Record((address + record_bytes).at_most(end - record_bytes))
            ahead = Ahead(soon[rows.WRITE_AT] - record[rows.WRITE_AT], soon[rows.READ_AT] - reads.load())
            code.call(record[rows.KERNEL], address, record[rows.WRITE_AT], reads.load(), reads, record_bytes, *ahead)
        with code.when(rest > 0):
            code.call(start, address, record_bytes)
    code.fence()
    return code
