"""Where each buffer goes in a worker's models, and the reload that puts it there."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from affinec.errors import TransferError
from affinec.ir.dtypes import DType, as_dtype
from affinec.ir.layout import Shape, Tensor
from affinec.layouts.builder import row_major
from affinec.sync.buffers import Buffers, Forms
from affinec.sync.engine import Reloadable
from affinec.sync.instalments import group_by_layer
from affinec.sync.needs import Needs, TensorSlice
from affinec.sync.skeleton import loadable_tensors
from affinec.sync.strided import MOST_CACHED, Strided
from affinec.sync.survey import Survey

_MOST_SAMPLED_BYTES = 256 << 20

FrozenWeights = dict[tuple[Reloadable, str], torch.Tensor]
"""By model and name."""


class _BufferUse(NamedTuple):
    survey: Survey
    weight: str = ""  # empty for a tensor that goes whole through the loader
    view: Strided | None = None  # of the weight, in the shape of the buffer


def _module_of(weight: str) -> str:
    return weight.rpartition(".")[0]


@functools.lru_cache(MOST_CACHED)
def _in_tensor_order(source: Strided, target: Strided) -> tuple[tuple[int, Shape, Shape, DType], Strided]:
    """What a copy reads, as the fields of a slice, and where it writes. Any transposing is left to the latter."""
    axes = zip(source.strides, source.shape, target.strides, strict=True)
    falling = sorted((axis for axis in axes if axis[1] > 1), reverse=True)
    strides, shape, target_strides = (tuple(axis[column] for axis in falling) for column in range(3))
    view = Strided(target.offset, shape, target_strides, target.dtype)
    return (source.offset, shape, strides, as_dtype(target.dtype)), view


def _view_of(weight: torch.Tensor, view: Strided) -> torch.Tensor:
    if view.dtype == weight.dtype:  # as nearly all are, and this is much quicker
        return weight.as_strided(view.shape, view.strides, weight.storage_offset() + view.offset)
    offset = int(weight.storage_offset()) * weight.itemsize // view.dtype.itemsize + view.offset
    empty = torch.empty(0, dtype=view.dtype, device=weight.device)
    return empty.set_(weight.untyped_storage(), offset, view.shape, view.strides)


def sample_of(survey: Survey, tensors: Mapping[str, Tensor]) -> set[str]:
    """Tensors of the first and the last layers, as far as they are small enough to go whole."""
    layers = [names for layer, names in group_by_layer(survey.trace.copies).items() if layer[-1:].isdecimal()]
    sample, seen = set[str](), set[str]()
    for name in (name for names in layers[:1] + layers[-1:] for name in names if name not in seen):
        seen |= (partners := survey.with_partners({name}))
        if sum(tensors[each].numel for each in partners) * 2 <= _MOST_SAMPLED_BYTES:
            sample |= partners
    return sample


class ServedModel:
    """One way to fill a worker's models. The tensors of `sample` go whole, although they need not.

    `own` has the tensors that no trainer sends, which the worker gives to its loader itself in each reload.
    """

    def __init__(
        self,
        surveys: Sequence[Survey],
        tensors: Mapping[str, Tensor],
        own: Mapping[str, torch.Tensor],
        device: torch.device,
        sample: Iterable[str] = (),
    ) -> None:
        self.device, self._surveys, self._own, self._sample = device, surveys, own, set(sample)
        self._uses: dict[str, _BufferUse] = {}
        self._last_numbers: dict[str, int] = {}  # by tensor, of its buffers
        frozen = [name for survey in surveys for name in survey.frozen]
        self.needs = Needs({}, [], {}, surveys[0].ties_head, surveys[0].note, frozen)
        for survey in surveys:
            self._add_buffers(survey, tensors)
        self._addresses: list[int] | None = None  # of the weights, when the views were made
        self._views: dict[str, torch.Tensor] = {}
        # For a reload that goes module by module. A module is known by its model and its name.
        self._modules_of: dict[str, list[tuple[Reloadable, str]]] = {}  # by staged buffer: those that it writes
        self._awaited = defaultdict[tuple[Reloadable, str], set[str]](set)  # the staged buffers that each still lacks
        self._opened = set[tuple[Reloadable, str]]()  # those that have got slices. The loader opens the others

    def _add_buffers(self, survey: Survey, tensors: Mapping[str, Tensor]) -> None:
        whole = survey.whole(self._sample if survey is self._surveys[0] else ())
        for name, tensor in tensors.items():
            if name in whole:
                assert tensor.dtype is not None
                self._add(TensorSlice(name, 0, tensor.shape, row_major(tensor.shape), tensor.dtype), _BufferUse(survey))
                self.needs.reads[name] = [*sorted(survey.trace.reads(name) or [(0, tensor.numel)])]
                continue
            for source, weight, target in survey.trace.copies.get(name, ()):
                fields, view = _in_tensor_order(source, target)
                self._add(TensorSlice(name, *fields), _BufferUse(survey, weight, view))

    def _add(self, part: TensorSlice, use: _BufferUse) -> None:
        number = self._last_numbers[part.tensor] = self._last_numbers.get(part.tensor, -1) + 1
        buffer = f"{part.tensor}#{number}" if number else part.tensor
        self.needs.slices[buffer], self._uses[buffer] = part, use
        if not use.weight or not use.survey.model.writes_in_place:
            self.needs.staged.append(buffer)

    def forms(self, buffers: Iterable[str]) -> Forms:
        slices = self.needs.slices
        return {name: (slices[name].shape, getattr(torch, slices[name].dtype.torch_name)) for name in buffers}

    def views(self) -> Buffers:
        """The buffers that are not staged, where they are now. Write them only during a reload."""
        weights = {id(each): each.model.weights() for each in self._surveys if each.model.writes_in_place}
        addresses = [weight.data_ptr() for by_name in weights.values() for weight in by_name.values()]
        if addresses != self._addresses:  # repacking may move a weight
            self._addresses, self._views = None, {}
            checked: dict[tuple[int, str], torch.Tensor] = {}  # a stack of experts is one weight with many buffers
            for buffer, (survey, name, view) in self._uses.items():
                if view and id(survey) in weights:
                    if (key := (id(survey), name)) not in checked:
                        checked[key] = _as_surveyed(survey, name, weights[id(survey)].get(name))
                    self._views[buffer] = _view_of(checked[key], view)
            self._addresses = addresses
        return self._views

    @torch.no_grad()
    def start_reload(self) -> None:
        self._awaited.clear()
        self._opened.clear()
        self._modules_of = {buffer: self._modules_written_by(buffer) for buffer in self.needs.staged}
        for buffer, modules in self._modules_of.items():
            for module in modules:
                self._awaited[module].add(buffer)
        for survey in self._surveys:
            survey.model.start_reload(survey.coverage)
            if survey.model.writes_in_place and survey.trace.constants:
                self._write_constants(survey, survey.model.weights())
            if own := sorted(self._own.keys() & (survey.trace.tensors_read | survey.trace.irregular_tensors)):
                survey.model.load((name, self._own[name].to(self.device, copy=True)) for name in own)

    def _modules_written_by(self, buffer: str) -> list[tuple[Reloadable, str]]:
        survey, weight, _ = self._uses[buffer]
        if survey.model.writes_in_place:
            return []
        tensor = self.needs.slices[buffer].tensor
        weights = [weight] if weight else [name for name, writers in survey.trace.writers.items() if tensor in writers]
        return list({(survey.model, _module_of(name)) for name in weights})

    @staticmethod
    def _write_constants(survey: Survey, weights: Mapping[str, torch.Tensor]) -> None:
        """Loaders fill padding with them."""
        for name in survey.trace.constants.keys() & weights.keys():
            for view, value in survey.trace.constants[name].items() if survey.trace.copied[name] else ():
                _view_of(_as_surveyed(survey, name, weights[name]), view).fill_(value)

    @torch.no_grad()
    def write(self, buffers: Buffers) -> None:
        """Takes buffers that have arrived in memory of their own, which is then free again."""
        whole = defaultdict[Reloadable, list[str]](list)
        for buffer, values in buffers.items():
            survey, weight, view = self._uses[buffer]
            if view is None:
                whole[survey.model].append(buffer)
            elif survey.model.writes_in_place:
                self._views[buffer].copy_(values, non_blocking=True)
            else:
                _view_of(self._opened_weight(survey, weight), view).copy_(values, non_blocking=True)
        for model, names in whole.items():
            # Copies, because a loader may keep a tensor until later ones have come.
            model.load((self.needs.slices[name].tensor, buffers[name].to(self.device, copy=True)) for name in names)
        for buffer in buffers:
            for model, module in self._modules_of.get(buffer, ()):
                self._awaited[model, module].remove(buffer)
                if not self._awaited[model, module] and (model, module) in self._opened:
                    model.close_module(model.module.get_submodule(module))

    def _opened_weight(self, survey: Survey, name: str) -> torch.Tensor:
        model, prefix = survey.model, _module_of(name)
        module = model.module.get_submodule(prefix)
        if (model, prefix) not in self._opened:
            self._opened.add((model, prefix))
            model.open_module(module)
            self._write_constants(survey, dict(module.named_parameters(prefix, recurse=False)))
        return _as_surveyed(survey, name, getattr(module, name.rpartition(".")[2], None))

    def finish_reload(self) -> None:
        for survey in self._surveys:
            survey.model.finish_reload({*survey.trace.reported, *survey.trace.copied, *survey.frozen})

    def abort_reload(self) -> None:
        for survey in self._surveys:
            survey.model.abort_reload()

    def frozen_weights(self) -> FrozenWeights:
        """What a reload must leave as it is: the frozen weights, and what repacking has made of them."""
        found: FrozenWeights = {}
        for survey in self._surveys:
            if frozen := set(survey.frozen):
                modules = set(map(_module_of, frozen)) - set(map(_module_of, survey.trace.writes))
                for name, weight in loadable_tensors(survey.model.module):
                    if name in frozen or _module_of(name) in modules:
                        found[survey.model, name] = weight.data
        return found

    def digests(self) -> dict[str, bytes]:
        """Of the weights of the modules that the sample goes to, as they are now."""
        survey = self._surveys[0]
        modules = {_module_of(weight) for weight, writers in survey.trace.writers.items() if writers & self._sample}
        return {
            name: hashlib.sha256(weight.detach().flatten().view(torch.uint8).cpu().numpy().data).digest()
            for name, weight in loadable_tensors(survey.model.module)
            if _module_of(name) in modules
        }


def _as_surveyed(survey: Survey, name: str, weight: torch.Tensor | None) -> torch.Tensor:
    if weight is None or (weight.shape, weight.stride(), weight.dtype) != survey.forms[name][1:]:
        raise TransferError(f"the engine's reload does not give `{name}` the layout that it was built with")
    return weight.data
