"""Gives each process the factors that its own shard of an adapted weight needs. A run merges them as it reads."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from affinec.errors import InvalidMapError
from affinec.ir.dtypes import as_dtype
from affinec.layouts.dtensor.local_factors import LocalFactors
from affinec.layouts.dtensor.shares import Share, summed
from affinec.lower.merges import dora_gains
from affinec.model.lora import MERGEABLE, LoraTerm

_EXCHANGED_AT_ONCE = 16 << 20  # elements of whole factors


class MergedShard(NamedTuple):
    """Stands for a shard with its adapters merged. It is no tensor, so that nothing takes the base weight for it."""

    base: Any  # in the trainer's memory
    factors: LocalFactors
    identity: Hashable  # equal for two names of one weight that have the same terms, and empty with none

    @property
    def device(self) -> torch.device:
        return self.base.device

    def numel(self) -> int:
        return self.base.numel()

    def on_host(self, base: torch.Tensor) -> "MergedShard":
        """The same for a copy of its base weight in host memory. It holds until the model is read again."""
        return self._replace(base=base, factors=self.factors.on_host())


def without_adapters(state: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, MergedShard]]:
    """The state with base weights in place of merged shards, and those."""
    if MergedShard not in map(type, state.values()):
        return state, {}
    shards = {key: value for key, value in state.items() if type(value) is MergedShard}
    return {**state, **{key: shard.base for key, shard in shards.items()}}, shards


class AdaptedWeights:
    """Those of one module. Their factors stay where they are while their ranks do, so that nothing is bound anew."""

    def __init__(self) -> None:
        self._factors: dict[str, LocalFactors] = {}

    def read(
        self, weights: Mapping[str, Any], terms: Mapping[str, list[LoraTerm]], state: Mapping[str, Any], fills: bool
    ) -> dict[str, MergedShard]:
        """For each of the `weights` that has `terms`, which name keys of `state`.

        If it `fills` the factors, all the processes that share the module must call it together.
        """
        adapted, names_of = {}, Counter(map(id, weights.values()))
        for key, found in terms.items():
            weight = Share.of(key, weights[key])
            is_mergeable = as_dtype(weight.local.dtype) in MERGEABLE
            if found and not is_mergeable:
                message = f"`{key}` has an adapter, which cannot be merged into its {weight.local.dtype}"
                raise InvalidMapError(message, help="the base weights must be f32, bf16 or f16")
            # With no terms now it may get some later. But a tie holds until it does.
            if found or key in self._factors or (is_mergeable and names_of[id(weights[key])] == 1):
                tensors = {name: Share.of(name, state[name]) for term in found for name in term.tensors}
                adapted[key] = _AdaptedWeight(weight, found, tensors, self._factors_for(key, weight, found, tensors))
        for batch in _batches(list(adapted.values())) if fills else ():
            _fill(batch)
        identities = {key: tuple(_identity(term, state) for term in terms[key]) for key in adapted}
        return {key: MergedShard(weights[key], each.factors, identities[key]) for key, each in adapted.items()}

    def _factors_for(self, key: str, weight: Share, terms: list[LoraTerm], tensors: dict[str, Share]) -> LocalFactors:
        rank = sum(term.rank(key, weight.shape, lambda name: tensors[name].shape) for term in terms)
        experts = terms[0].experts if terms else 1
        if key not in self._factors or self._factors[key].form != LocalFactors.form_of(weight, experts, rank):
            with torch.inference_mode(False):  # later reads write to them, in whatever mode
                self._factors[key] = LocalFactors(weight, experts, rank)
        return self._factors[key]


def _identity(term: LoraTerm, state: Mapping[str, Any]) -> Hashable:
    """peft ties the adapter of a head to that of an embedding by making parameters of the same memory."""
    names = [term.a, term.b] if term.transposed else [term.b, term.a]
    values = [state[name] for name in (*names, term.magnitude) if name]
    return term.scale, *(value.data_ptr() if type(value) is torch.nn.Parameter else id(value) for value in values)


class _AdaptedWeight(NamedTuple):
    share: Share
    terms: list[LoraTerm]
    tensors: dict[str, Share]  # that the terms name
    factors: LocalFactors


def _fill(batch: Sequence[_AdaptedWeight]) -> None:
    shares = {name: share for weight in batch for name, share in weight.tensors.items()}
    whole = dict(zip(shares, summed([(each.padded(), each.groups) for each in shares.values()]), strict=True))
    for weight in batch:
        weight.factors.fill(weight.terms, whole)
    dora = [(each, int(term.transposed), term.magnitude) for each in batch for term in each.terms if term.magnitude]
    all_sums = summed([(w.factors.square_sums(side, w.share.local), w.share.groups) for w, side, _ in dora])
    for (weight, side, magnitude), sums in zip(dora, all_sums, strict=True):
        gains = torch.from_numpy(dora_gains(whole[magnitude].cpu().numpy(), sums.cpu().numpy()))
        weight.factors.set_gains(side, gains)


def _batches(weights: Sequence[_AdaptedWeight]) -> Iterator[list[_AdaptedWeight]]:
    batch, size = [], 0
    for number, weight in enumerate(weights, 1):
        batch.append(weight)
        size += sum(math.prod(share.shape) for share in weight.tensors.values())
        if size >= _EXCHANGED_AT_ONCE or number == len(weights):
            yield batch
            batch, size = [], 0
