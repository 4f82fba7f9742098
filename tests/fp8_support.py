"""The formula, block by block, and seeded random specs that quantize, dequantize and copy FP8."""

import itertools
import random

import numpy as np
import torch

import affinec
from affinec.layouts.dsl.reference import FIRST_DERIVED_ID, Reference


def formula(x, block=(128, 128), power_of_two=False):
    """The values and the scales."""
    x, counts = x.float(), [-(-size // step) for size, step in zip(x.shape[-2:], block, strict=True)]
    values, scales = torch.empty(x.shape, dtype=torch.float8_e4m3fn), torch.empty([*x.shape[:-2], *counts])
    for row, column in itertools.product(*map(range, counts)):
        part = (..., slice(row * block[0], (row + 1) * block[0]), slice(column * block[1], (column + 1) * block[1]))
        scale = x[part].abs().amax((-2, -1), keepdim=True).clamp(min=1e-4) / 448
        scale = 2 ** torch.ceil(torch.log2(scale)) if power_of_two else scale
        values[part], scales[..., row, column] = (x[part] * (1 / scale)).to(values.dtype), scale[..., 0, 0]
    return values, scales


def decoded(values, scales, block=(128, 128)):
    each = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return values.float() * each[..., : values.shape[-2], : values.shape[-1]]


def same_bits(got, wanted):
    """Any NaN equals any other."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return False
    got, wanted = got.double(), wanted.double()
    return bool((((got == wanted) & (got.signbit() == wanted.signbit())) | (got.isnan() & wanted.isnan())).all())


def weights(shape, seed, dtype=torch.bfloat16):
    """Rows and columns of very different sizes, with patches of zeros and of tiny values."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator)
    x *= torch.rand([*shape[:-1], 1], generator=generator) ** 3 * torch.rand(shape[-1], generator=generator) * 9
    if seed % 3 == 0:
        x[..., : shape[-2] // 2, : shape[-1] // 2] = 0
    if seed % 3 == 1:
        x[..., shape[-2] // 2 :, :] *= 1e-6
    return x.to(dtype)


def _cut(rng, view, axes):
    """A view for each rank of the mesh axis `r`. Together they hold all of it."""
    return rng.choice(
        [
            view,
            f"chunk({view}, {rng.randrange(axes)}, r)",
            f"chunk({view}, -2, r)",
            f"chunk({view}, -1, r).T",
            f"split(pad(flatten({view}), 0, r.size), 0, r)",
            f"chunk(flatten({view}.T), 0, r)",
            f"{view}[..., r :: r.size, :]",
            f"{view}[..., r :: r.size]",
            f"concat([chunk(chunk({view}, -2, 2, half), -2, r) for half in [1, 0]], -2)",
        ]
    )


class Case:
    """A spec, and the whole of every form of its tensors."""

    def __init__(self, seed, processes=4):
        rng = random.Random(seed)
        self.wholes, lines, bodies = {}, [], ([], [])
        for name in ("a", "b", "c")[: rng.randint(1, 3)]:
            shape = [rng.randint(1, 3) for _ in range(rng.choice([0, 0, 1, 2]))]
            shape += [rng.choice([1, 7, 16, 21]), rng.choice([1, 5, 40, 64, 75])]
            dtype = rng.choice(["bfloat16", "bfloat16", "float32", "float16", "float64"])
            lines.append(f"tensor {name} : {dtype}{shape}")
            self.wholes[name] = (
                weights(shape, rng.randrange(1 << 30), getattr(torch, dtype)).float().to(getattr(torch, dtype))
            )
            self._add_buffers(rng, name, bodies)
        for name, body in zip(("source", "target"), bodies, strict=True):
            replicas = rng.choice([1, 1, 2]) if processes > 1 else 1
            ranks = rng.randint(1, processes // replicas)
            at = rng.sample(range(processes), ranks * replicas)
            lines += [f"layout {name} on mesh(replica = {replicas}, r = {ranks}) at {at} {{", *body, "}"]
        self.text = "\n".join([*lines, "reshard source -> target\n"])
        self.spec, self._reference = affinec.parse(self.text), Reference(self.text)

    def _forms(self, rng, name, x):
        """The views of the values and the scales in a random quantization of `x`, and what they decode to."""
        block = rng.choice([[4, 4], [8, 32], [1, 1000], [3, 5], [128, 128], [5, 1], [16, 64], [1, 1]])
        power_of_two, rounded = rng.random() < 0.25, name
        if (dtype := self.wholes[name].dtype) == torch.float32 and rng.random() < 0.5:
            rounded, dtype = f"cast({name}, bf16)", torch.bfloat16
        arguments = f"{rounded}, {block}" + (', "power_of_two"' if power_of_two else "")
        views = f"quantize({arguments})", f"scales({arguments})"
        for view, form in zip(views, formula(x.to(dtype), block, power_of_two), strict=True):
            self.wholes.setdefault(view, form)
        return views, decoded(*(self.wholes[view] for view in views), block)

    def _add_buffers(self, rng, name, bodies):
        kind = rng.choice(["quantize"] * 4 + ["dequantize", "dequantize", "copy", "requantize"])
        x, source, target = self.wholes[name], [name], [name]
        if kind != "quantize":
            source, x = self._forms(rng, name, x)
        if kind == "dequantize":
            self.wholes[name] = x.to(self.wholes[name].dtype)
        else:
            target = source if kind == "copy" else self._forms(rng, name, x)[0]
        if kind == "quantize" and rng.random() < 0.2:
            target = [*target, name]
        for body, views in zip(bodies, (source, target), strict=True):
            body += [f'    "{name}.{number}" = {_cut(rng, view, x.ndim)}' for number, view in enumerate(views)]

    def buffers(self, side, rank):
        """What a rank must hold, from NumPy's views."""
        found = {}
        for name, held in self._reference.buffers(side, rank).items():
            plain = [tensor.name for tensor in self.spec.source.tensors.values() if not tensor.derived]
            tables = [
                [torch.zeros(1), *(self.wholes[n] for n in plain)],
                [self.wholes[n] for n in self._reference.derived_ids],
            ]
            first, second = (torch.cat([torch.zeros(0), *(t.double().reshape(-1) for t in table)]) for table in tables)
            ids = np.where(held.ids < FIRST_DERIVED_ID, held.ids, held.ids - FIRST_DERIVED_ID + len(first))
            flat = torch.cat([first, second])[torch.from_numpy(ids.reshape(-1))]
            found[name] = flat.to(getattr(torch, held.dtype.torch_name)).view(held.ids.shape)
        return found

    def faults(self, rank, got):
        wanted = self.buffers("target", rank)
        return [f"`{name}` on rank {rank} of\n{self.text}" for name in wanted if not same_bits(got[name], wanted[name])]
