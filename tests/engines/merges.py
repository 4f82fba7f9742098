"""Random merges of low-rank factors, and their results in exact arithmetic."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch

from affinec.geometry.blocks import Blocks, cut
from affinec.geometry.columns import ints
from affinec.ir.dtypes import as_dtype
from affinec.lower.merges import Factors, merge_records

DTYPES = [(torch.bfloat16, torch.float32), (torch.float32, torch.float32), (torch.float16, torch.float16)]


class MergeCase(NamedTuple):
    arrays: dict  # by name. The merge reads `weight`, and writes `out`
    cuts: list  # of the weight's elements, into ranges that are merged one by one
    transposes: bool  # whether `out` has the last two axes swapped

    @property
    def offsets(self):
        sizes = [-(-array.nbytes // 8) * 8 for array in self.arrays.values()]
        return dict(zip(self.arrays, np.cumsum([0, *sizes]).tolist(), strict=False))

    @property
    def arena(self):
        parts = (array.flatten().view(torch.uint8).numpy() for array in self.arrays.values())
        return np.concatenate([np.pad(part, (0, -len(part) % 8)) for part in parts])

    def records(self, address):
        at = {name: address + offset for name, offset in self.offsets.items()}
        weight, out = self.arrays["weight"], self.arrays["out"]
        written = out.mT if self.transposes else out
        strides = [ints(weight.stride()) * weight.itemsize, ints(written.stride()) * out.itemsize, weight.stride()]
        whole = Blocks(ints([weight.shape]), ints([[at["weight"], at["out"], 0]]), ints([strides]))
        step, _, blocks = cut(whole[ints([0] * (len(self.cuts) - 1))], ints(self.cuts[:-1]), ints(self.cuts[1:]))
        addresses = (at[name] for name in ("left", "right", "scales", "row_gains", "column_gains"))
        factors = Factors(*weight.shape[1:], len(self.arrays["scales"]), *addresses)
        dtypes = ints([[as_dtype(weight.dtype), as_dtype(out.dtype)]] * len(blocks))
        block, records = merge_records(blocks, dtypes, 0 * step, [factors])
        return records, step[block].searchsorted(np.arange(len(self.cuts)))

    def expected(self):
        a = {name: array.tolist() for name, array in self.arrays.items()}
        result = torch.empty(self.arrays["weight"].shape, dtype=torch.float64)
        for m, i, j in np.ndindex(*result.shape):
            x = a["weight"][m][i][j]
            for k, scale in enumerate(a["scales"]):
                x = float(Fraction(scale * a["left"][m][k][i]) * Fraction(a["right"][m][k][j]) + Fraction(x))
            result[m, i, j] = x * a["row_gains"][i] * a["column_gains"][j]
        result = result.float().to(self.arrays["out"].dtype)
        return self._replace(arrays=self.arrays | {"out": result.mT.contiguous() if self.transposes else result}).arena


def random_case(seed):
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    matrices, rows, columns, rank = (int(rng.choice(n)) for n in ([1, 2], [1, 3, 6], [1, 33, 70], [0, 1, 3, 3]))
    (read, write), transposes = DTYPES[seed % len(DTYPES)], seed % 4 == 3

    def noise(dtype, *shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64).to(dtype)

    arrays = {
        "weight": noise(read, matrices, rows, columns),
        "out": noise(write, matrices, *((columns, rows) if transposes else (rows, columns))),
        "left": noise(torch.float32, matrices, rank, rows),
        "right": noise(torch.float32, matrices, rank, columns),
    }
    arrays |= {name: noise(torch.float64, n) for name, n in (("scales", rank), ("row_gains", rows))}
    size = matrices * rows * columns
    cuts = sorted({0, size, *rng.integers(0, size, seed % 3).tolist()})
    return MergeCase(arrays | {"column_gains": noise(torch.float64, columns)}, cuts, transposes)
