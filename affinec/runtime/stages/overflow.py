"""The stage that refuses a finite value which the target's dtype cannot hold. It is for casts that affinec chose."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from affinec.cluster.control import Control
from affinec.engines.table import READ, BlockCopies, BlockWork, Copies
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import expand, ints
from affinec.ir.dtypes import FLOAT_BITS, LARGEST, OVERFLOWS_FROM, SIZES, DType
from affinec.ir.layout import LOCAL, LayoutIR
from affinec.runtime.bind.binding import Holdings
from affinec.runtime.bind.tables import slices, with_staging
from affinec.runtime.devices import Device, wait_for_gpus
from affinec.schedule.program import ProgramIR

_DECODED_AT_ONCE = 8 << 20  # bytes of f64


def narrowest_dtypes(target: LayoutIR) -> dict[str, DType]:
    """By tensor, the floating dtype with the least range that its values pass through."""
    found: dict[str, DType] = {}
    for buffer in target.buffers:
        for part in buffer.parts:
            tensor = target.tensors[part.tensor]
            dtype = tensor.derived.quantization.dtype if tensor.derived else buffer.dtype
            if dtype in FLOAT_BITS and LARGEST[dtype] <= LARGEST[found.get(tensor.base, dtype)]:
                found[tensor.base] = dtype
    return found


def too_large(name: str, has: str, value: float, narrowest: Mapping[str, DType]) -> str | None:
    """The fault, if the value is finite and the tensor's target cannot hold it. f8e4m3 has no infinity either."""
    written = narrowest.get(name, DType.f64)
    if not (abs(value) >= OVERFLOWS_FROM[written] and (math.isfinite(value) or written == DType.f8e4m3)):
        return None
    ends = f"the target's {written} ends at {LARGEST[written]:g}"
    return f"`{name}` {has} the value {value:g}, and {ends}: give the target a wider dtype"


class OverflowCheck:
    """One pass finds the largest magnitude of each tensor that is narrowed. Only where that is too large, or is not
    finite, are the values decoded. Quantized tensors are left to the stage that has their scales."""

    sent_bytes = 0

    def __init__(self, program: ProgramIR, control: Control, device: Device) -> None:
        """`device` is the source's."""
        self._source, self._narrowest = program.source, narrowest_dtypes(program.target)
        self._control, self._device = control, device

    def _narrowed(self, holdings: Holdings) -> Iterator[tuple[str, int, float, Blocks]]:
        """Each part that may overflow: its tensor, its buffer, the most that it is multiplied by, and its blocks."""
        for number, buffer, variant in holdings.memory.source.held:
            for part in buffer.parts if buffer.dtype in FLOAT_BITS else ():
                tensor = self._source.tensors[part.tensor]
                written = self._narrowest.get(tensor.base, buffer.dtype)
                if written == buffer.dtype or tensor.derived:
                    continue
                if written == DType.bf16 and number in holdings.memory.merged:
                    continue  # it has nearly the range of f32, and a look would merge everything a second time
                # An addend stands for a sum of its like.
                factor = math.prod(self._source.mesh[axis][1] for axis in part.partial) / abs(float(part.scale))
                if LARGEST[buffer.dtype] * factor > LARGEST[written]:
                    blocks = part.pieces.of(variant).only(LOCAL)
                    yield tensor.base, number, factor, Blocks(blocks.shape, blocks.offset + part.base, blocks.strides)

    def bind(self, holdings: Holdings) -> None:
        parts = list(self._narrowed(holdings))
        self._names = [name for name, *_ in parts]
        self.reads_source = bool(parts)
        if not parts:
            return
        _, numbers, factors, blocks = zip(*parts, strict=True)
        part, memory = expand(ints(list(map(len, blocks))))[0], holdings.memory
        buffer = ints(numbers)[part]
        rows, reads = memory.resolve(Blocks.concatenate(blocks), 0, buffer, SIZES[memory.dtypes[buffer]])
        self._part, dtypes = part[rows], memory.dtypes[buffer[rows]]
        self._reads = Copies.of(reads.only(0, 0), dtypes, DType.f64, np.array(factors, np.float64)[self._part])
        self._limits = np.array([OVERFLOWS_FROM[self._narrowest[name]] for name in self._names])

        self._peaks = self._device.allocate(len(parts) * DType.f32.size, on_host=False)
        peak = self._peaks.data_ptr() + self._part * DType.f32.size
        maxima = BlockCopies.for_maxima(reads.with_space(peak, 0 * reads.shape), dtypes, self._reads.factor)
        self._maxima = self._device.engine.bind_blocks(maxima, ints([0, len(rows)]), BlockWork.MAXIMA)

    def run(self, ready: bool) -> str | None:
        if not ready or not self.reads_source:
            return None
        device, peaks = self._device, np.zeros(len(self._names), np.float32)
        wait_for_gpus(self._control, [device])
        with self._control.busy():
            device.copy_bytes(self._peaks.data_ptr(), peaks.ctypes.data, peaks.nbytes)
            self._maxima.run(0)
            device.copy_bytes(peaks.ctypes.data, self._peaks.data_ptr(), peaks.nbytes)
            return next(filter(None, map(self._fault, np.flatnonzero(~(peaks < self._limits)).tolist())), None)

    def _fault(self, part: int) -> str | None:
        name, reads = self._names[part], self._reads[self._part == part]
        written, room = self._narrowest[name], self._device.allocate(_DECODED_AT_ONCE, on_host=True)
        width = np.full(len(reads), DType.f64.size)
        rows, step, position, blocks = slices(reads.blocks.only(READ), width, _DECODED_AT_ONCE)
        blocks = with_staging(blocks, room.data_ptr() + position, width[rows])
        copies = Copies.of(blocks, reads.dtypes[rows, READ], DType.f64, reads.factor[rows])
        for number in np.unique(step):
            chosen = copies[step == number]
            self._device.engine.bind(chosen, ints([0, len(chosen)])).run(0)
            self._device.synchronize()
            values = room.numpy().view(np.float64)[: chosen.blocks.sizes.sum()]
            lost = values[(abs(values) >= self._limits[part]) & (np.isfinite(values) | (written == DType.f8e4m3))]
            if len(lost):
                return too_large(name, "has" if reads.factor[0] == 1 else "may reach", lost[0], self._narrowest)
        return None
