"""The kernel that merges low-rank factors into weights. `engines/table.py` has its arithmetic, under `MERGE`."""

from collections.abc import Callable
from functools import cache, partial

from affinec.engines.host.floats import bits_type, rounded, widened
from affinec.engines.host.jit import F32, F64, Code, Cpu, Value
from affinec.engines.table import MERGE
from affinec.ir.dtypes import DType

_ROWS = 4
"""Rows are summed side by side, so that each load of the right factor serves them all."""


@cache
def merge_kernel(read: DType, write: DType) -> Callable[[Cpu], Code]:
    """Writes the function of two addresses, between which it runs those records that have these dtypes."""
    return partial(_kernel, read, write)


def _kernel(read: DType, write: DType, cpu: Cpu) -> Code:
    code = Code(cpu, 2)
    lanes = 32 if "+avx512f" in cpu.features.split(",") else 8  # the sums fill half of the vector registers
    for address in code.range(code.arguments[0], code.arguments[1], MERGE.itemsize):
        box = {name: (address + 8 * number).load() for number, name in enumerate(MERGE.names or ())}
        with code.when(box["read_type"].equals(int(read)) & box["write_type"].equals(int(write))):
            is_dense = box["read_column"].equals(read.size) & box["write_column"].equals(write.size)
            in_vectors = code.i64(0).where(is_dense, box["columns"] & -lanes)
            for first in code.range(0, box["rows"], _ROWS):
                # Past the end the last row is made again. All rows are read before any is written, so that is harmless.
                rows = [(first + number).at_most(box["rows"] - 1) for number in range(_ROWS)]
                for column in code.range(0, in_vectors, lanes):
                    _merge_tile(box, rows, column, lanes, read, write)
                for column in code.range(in_vectors, box["columns"]):
                    _merge_tile(box, rows, column, 1, read, write)
    return code


def _merge_tile(box: dict[str, Value], rows: list[Value], column: Value, lanes: int, read: DType, write: DType) -> None:
    def element(space: str, row: Value) -> Value:
        return box[space] + row * box[f"{space}_row"] + column * box[f"{space}_column"]

    weights = [widened(element("read", row).load(bits_type(read), lanes), read, DType.f64) for row in rows]
    with column.code.loop(0, box["rank"], *weights) as loop:
        scale = (box["scales"] + loop.index * 8).load(F64)
        right = (box["right"] + loop.index * box["right_step"] + column * 4).load(F32, lanes).to("fpext", F64)
        lefts = [(box["left"] + loop.index * box["left_step"] + row * 4).load(F32).to("fpext", F64) for row in rows]
        terms = zip(loop.state, [(scale * left).spread(lanes) for left in lefts], strict=True)
        loop.advance(loop.index + 1, *(total.plus_product(left, right) for total, left in terms))
    column_gains = (box["column_gains"] + column * 8).load(F64, lanes)
    for row, total in zip(rows, loop.state, strict=True):
        gained = total * (box["row_gains"] + row * 8).load(F64).spread(lanes) * column_gains
        element("write", row).store(rounded(gained.to("fptrunc", F32), DType.f32, write))
