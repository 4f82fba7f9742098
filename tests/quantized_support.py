"""The formula of FP8, block by block, and seeded random specs that quantize, dequantize and copy in every scheme."""

import itertools
import random

import numpy as np
import torch

import affinec
from affinec.ir.dtypes import as_dtype
from affinec.ir.quantization import VIEWS, Quantization
from affinec.layouts.dsl.reference import FIRST_DERIVED_ID, Reference
from affinec.quant.scheme import Scheme
from affinec.trial.quantizing import dequantized, quantized

SCHEMES = ["fp8_channel", "mxfp8", "mxfp8:rule=floor", "mxfp8:rule=rceil", "int4:group=32", "int4:group=32,rule=qat"]
SCHEMES += ["mxfp4", "mxfp4:rule=floor", "mxfp4:rule=rceil", "mxfp4:format=gpt_oss", "nvfp4", "nvfp4:format=modelopt"]


def components(x, scheme, fused=()):
    """The slow twin's, in the order of the scheme's."""
    quantization = Quantization(Scheme.parse(scheme), as_dtype(x.dtype))
    return list(quantized(x.float(), quantization, [each.float() for each in fused]).values())


def restored(parts, scheme):
    """As f32."""
    scheme = Scheme.parse(scheme)
    return dequantized(dict(zip(scheme.components, parts, strict=True)), scheme)


def in_files(tensors, scheme, chosen=lambda name: True, oracle=components):
    """A model with its projections as their components."""
    parsed, result = Scheme.parse(scheme), {}
    for name, x in tensors.items():
        if not (name.endswith("_proj" if parsed.transposed else "_proj.weight") and chosen(name)):
            result[name] = x
            continue
        fused = [tensors[other] for other in parsed.fused_with(name) if other in tensors]
        result |= {
            name + end: part for end, part in zip(parsed.components.values(), oracle(x, scheme, fused), strict=True)
        }
    return result


def restored_files(tensors, scheme):
    """The inverse, in bf16."""
    suffixes, result = list(Scheme.parse(scheme).components.values()), dict(tensors)
    for name in (
        name.removesuffix(suffixes[1]) for name in tensors if name.endswith(("weight" + suffixes[1], "_scales"))
    ):
        result[name] = restored([result.pop(name + suffix) for suffix in suffixes], scheme).bfloat16().contiguous()
    return result


def edge_values(dtype, columns=64):
    """Rows of zeros, of ties between codes, and of the least and nearly the largest numbers, at many scales."""
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(1)
    ties = torch.tensor([0.0, -0.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0.5, 1.5, 4.5, 5.5, 0.1, 1.0625, 2**-10])
    ties = (ties * torch.tensor([1, -1])[:, None]).flatten().repeat(columns // 32).double()
    rows = [torch.zeros(columns), -torch.zeros(columns)]
    for top in (6, 7, 7.5, 448, 6.96875, 5.9375, 4):
        row = torch.where(torch.arange(columns) % 16 == 13, top, ties)
        rows += [row * scale for scale in (1, 2**-7, 0.3, info.tiny, info.tiny * info.eps, info.max / 512 / 1.2)]
    rows += [torch.randn(columns, generator=generator).double() * info.tiny * 2.0**power for power in range(-8, 12, 2)]
    return torch.stack([row.double() for row in rows]).to(dtype)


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
    if axes < 2:
        return rng.choice([view, f"chunk(flatten({view}), 0, r)"])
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
        self._add_tensors(rng, lines, bodies)
        for name, body in zip(("source", "target"), bodies, strict=True):
            replicas = rng.choice([1, 1, 2]) if processes > 1 else 1
            ranks = rng.randint(1, processes // replicas)
            at = rng.sample(range(processes), ranks * replicas)
            lines += [f"layout {name} on mesh(replica = {replicas}, r = {ranks}) at {at} {{", *body, "}"]
        self.text = "\n".join([*lines, "reshard source -> target\n"])
        self.spec, self._reference = affinec.parse(self.text), Reference(self.text)

    def _declare(self, lines, name, x):
        lines.append(f'tensor "{name}" : {as_dtype(x.dtype)}{list(x.shape)}')
        self.wholes[name] = x

    def _add_tensors(self, rng, lines, bodies):
        for name in ("a", "b", "c")[: rng.randint(1, 3)]:
            shape = [rng.randint(1, 3) for _ in range(rng.choice([0, 0, 1, 2]))]
            shape += [rng.choice([1, 7, 16, 21]), rng.choice([1, 5, 40, 64, 75])]
            dtype = getattr(torch, rng.choice(["bfloat16", "bfloat16", "float32", "float16", "float64"]))
            self._declare(lines, name, weights(shape, rng.randrange(1 << 30), dtype).float().to(dtype))
            self._add_buffers(rng, name, bodies)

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
        self._hold(rng, name, bodies, source, target)

    def _hold(self, rng, name, bodies, *sides):
        for body, views in zip(bodies, sides, strict=True):
            body += [f'    "{name}.{n}" = {_cut(rng, view, self.wholes[view].ndim)}' for n, view in enumerate(views)]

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


class SchemeCase(Case):
    """One tensor for each of some schemes, or by default for three. `oracle` stands in for `components`."""

    def __init__(self, seed, processes=4, schemes=None, oracle=components, values=None):
        """`values` makes a tensor from a random generator. With it, each is only quantized."""
        self._schemes, self._oracle, self._values = schemes, oracle, values
        super().__init__(seed, processes)

    def _add_tensors(self, rng, lines, bodies):
        for number, scheme in enumerate(self._schemes or rng.sample(SCHEMES, 3)):
            first = self._random(rng, scheme)
            names = [f"m{number}_{role}" for role in ("gate", "up")[: 2 if "nvfp4" in scheme else 1]]
            scheme += ("," if ":" in scheme else ":") + f"fused={'+'.join(names)}" if len(names) > 1 else ""
            for name, x in zip(names, (first, first.roll(1, -1) * 0.37), strict=False):
                self._declare(lines, name, x)
            self._add_group(rng, names, scheme, bodies)

    def _random(self, rng, scheme):
        if self._values:
            return self._values(rng, scheme)
        shape = [*[rng.randint(1, 3)] * (rng.random() < 0.3), rng.choice([1, 7, 32, 32]), rng.choice([32, 64, 96])]
        dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float32, torch.float16])
        x = weights(shape, rng.randrange(1 << 30), dtype)
        return x.mT.contiguous() if "gpt_oss" in scheme else x

    def _quantize(self, tensors, scheme):
        """The views of each tensor's components."""
        views = {}
        for name, x in tensors.items():
            views[name] = [f'{VIEWS[each]}({name}, "{scheme}")' for each in Scheme.parse(scheme).components]
            made = self._oracle(x, scheme, [other for other in tensors.values() if other is not x])
            self.wholes |= dict(zip(views[name], made, strict=True))
        return views

    def _add_group(self, rng, names, scheme, bodies):
        kind = "quantize" if self._values else rng.choice(["quantize"] * 3 + ["dequantize", "requantize", "copy"])
        tensors, plain = {name: self.wholes[name] for name in names}, {name: [name] for name in names}
        others = [each for each in SCHEMES if each != scheme and "nvfp4" not in each]
        others = ["mxfp4:rule=floor,format=gpt_oss"] if "gpt_oss" in scheme else [e for e in others if "gpt" not in e]
        stored = str(Scheme.parse(rng.choice(others) if kind == "requantize" else scheme))
        source = plain if kind == "quantize" else self._quantize(tensors, stored)
        if kind in ("dequantize", "requantize"):
            tensors = {n: restored([self.wholes[v] for v in source[n]], stored).to(x.dtype) for n, x in tensors.items()}
            self.wholes |= tensors
        target = plain if kind == "dequantize" else source if kind == "copy" else self._quantize(tensors, scheme)
        for name in names:
            self._hold(rng, name, bodies, source[name], target[name])
