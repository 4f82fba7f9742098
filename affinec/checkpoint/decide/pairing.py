"""The layouts of a load: a checkpoint and a live target over the same tensors, or the reason why there are none."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from affinec.checkpoint.decide.advice import adapter_refusal, remedy
from affinec.checkpoint.decide.conversion import identified
from affinec.checkpoint.decide.ties import merged, unequal
from affinec.checkpoint.decide.weights import Weights
from affinec.checkpoint.load import readers_of
from affinec.errors import AffinecError, InvalidMapError, option
from affinec.ir.layout import LayoutIR
from affinec.model.by_names import by_names_alone
from affinec.model.description import Model
from affinec.model.mismatch import Mismatch
from affinec.model.pairing import Pair, identify_like
from affinec.model.peft_files import PeftName
from affinec.model.tensor_map import Shapes
from affinec.model.transformers.child import one_child
from affinec.quant.recognise import find_quantization, is_calibrated, quantized_modules

_ONLY_COPIED = "load it into tensors of the stored dtypes, with all their scales, or use the unquantized model"


class PairedLayouts(NamedTuple):
    """Two layouts of the same tensors."""

    source: LayoutIR
    target: LayoutIR
    unused: list[str]  # what the checkpoint has of the model, and the target does not hold
    contents: dict[str, list[str]]  # the tensors of each of the target's buffers, even of one that is empty here
    tied: dict[str, str]  # pairs of the source's tensors that are one in the target


def pair(weights: Weights, target: LayoutIR, same_memory: Mapping[str, str], thorough: bool) -> PairedLayouts:
    """`same_memory` maps each tensor of the target that is tied to an earlier one to that one.

    The config is consulted only if the names do not fit, or if `thorough` and some are unused: it may take seconds.
    """
    held = {name: tensor.shape for name, tensor in target.tensors.items() if not tensor.derived}
    is_joined = target.is_quantized
    held = {name: shape for name, shape in held.items() if not (is_joined and is_calibrated(name))}
    sides = Pair.as_named(weights.config, weights.shapes, held, same_memory)
    if (sides.mismatch.harmful or (thorough and sides.mismatch.surplus)) and not weights.quantization:
        published = Pair(*_models(weights, held), same_memory)
        if sides.mismatch.harmful or not published.mismatch.harmful:
            sides = published
    if (mismatch := sides.mismatch).harmful:
        _blame_quantization(weights, target, mismatch)
        raise _refusal(weights, held, mismatch)

    source, stand_ins = sides.source.published(weights.layout), sides.stand_ins
    target = merged(sides.target.published(target), stand_ins)
    tied = {stand_ins.get(a, a): stand_ins.get(b, b) for a, b in sides.twins.items()}
    _check_copies(weights, source, target, tied)
    buffers = tuple(buffer for buffer in target.buffers if buffer.name not in same_memory)
    target = replace(target, buffers=buffers, drops=("*",))
    _check_quantized_copy(weights, source, target, mismatch.surplus)
    contents = {b.name: [stand_ins.get(name, name) for name in sides.target.names(b.name)] for b in buffers}
    return PairedLayouts(source, target, mismatch.surplus, contents, tied)


def _blame_quantization(weights: Weights, target: LayoutIR, mismatch: Mismatch) -> None:
    """Raises if the tensors differ because the two sides are not quantized alike."""
    if weights.quantization:
        within = quantized_modules(weights.tensors)
        if plain := [name for name in mismatch.missing if name.endswith(".weight") and within(name)]:
            raise weights.quantization.refusal(f"loaded into `{plain[0]}` as plain weights", _ONLY_COPIED)
    elif mismatch.missing and (found := find_quantization({}, target.forms)):
        raise InvalidMapError(
            f"only the target is quantized ({found.method}, as `{found.witness}` shows)",
            help="that cannot be computed, so the checkpoint must be quantized alike",
        )


def _refusal(weights: Weights, held: Shapes, mismatch: Mismatch) -> AffinecError:
    if not mismatch.missing:
        mismatch = mismatch._replace(surplus=[])
        help = "a plain tensor counts as whole; if it is a shard, name its `preset`"
    elif config := weights.checkpoint.adapter_config:
        if not _has_factors(held):
            return adapter_refusal(weights, "the target")
        help = f"make the model with the stored adapter's config, {config.origin}"
    elif _has_factors(mismatch.missing) and not _has_factors(weights.tensors):
        help = f"only the target has an adapter: {option('base_only', True)} fills its base weights alone"
    else:
        help = remedy(weights, mismatch) or "`ignore=` leaves tensors of the target alone"
    lines = [f"the weights in {weights.checkpoint.path} are not those of the target", *mismatch.lines()]
    return InvalidMapError("\n".join(lines), help=help)


def _has_factors(names: Iterable[str]) -> bool:
    return any(PeftName.of(name).layer for name in names)


@one_child()
def _models(weights: Weights, held: Shapes) -> tuple[Model, Model]:
    """Those of the checkpoint and of the target."""
    if (model := identified(weights).model) is None:
        return by_names_alone(weights.shapes, "no config"), by_names_alone(held, "no config")
    return identify_like(model, held)


def _check_copies(weights: Weights, source: LayoutIR, target: LayoutIR, twins: Mapping[str, str]) -> None:
    """Where the target has one tensor and the checkpoint two, those must be equal in the share that is read."""
    twins = {name: twin for name, twin in twins.items() if name != twin}
    if twins and (apart := unequal(weights.checkpoint, source, twins, readers_of(weights.checkpoint), target)):
        name, help = min(apart), "untie them, as with `tie_word_embeddings=False`"
        if weights.checkpoint.merged_adapter:
            help = f"the adapter has trained them apart: {help}"
        else:
            help += f", or pass ignore=[{name!r}] to load the other"
        raise InvalidMapError(
            f"`{name}` and `{twins[name]}` are the same memory in the target, but differ in {weights.checkpoint.path}",
            help=help,
        )


def _check_quantized_copy(weights: Weights, source: LayoutIR, target: LayoutIR, unused: list[str]) -> None:
    """A quantized module is only copied: in its own dtypes, and with all its tensors, such as its scales."""
    if weights.quantization is None:
        return
    modules = {name.rpartition(".")[0] for name in unused}
    within = quantized_modules(weights.tensors)
    for buffer in target.buffers:
        for name in (part.tensor for part in buffer.parts if within(part.tensor)):
            if buffer.dtype != source.tensors[name].dtype or name.rpartition(".")[0] in modules:
                raise weights.quantization.refusal(f"loaded into `{buffer.name}` as plain weights", _ONLY_COPIED)
