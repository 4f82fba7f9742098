"""Whether a server runs the trainer's model, judged by its config and by what its workers need."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from affinec.errors import InvalidMapError, first_few, some
from affinec.ir.dtypes import FLOAT_BITS
from affinec.ir.layout import Tensor
from affinec.layouts.dsl.config import config_value
from affinec.layouts.presets.specs import Config
from affinec.model.config_differences import differences
from affinec.sync.needs import ModelFacts, Needs, Refusal, names_weight

_SAME_MODEL = "serve the model that is trained, and give the sync all of its weights"

_ONLY_IN_TRAINING = ". If generating does not need them, as with a value head, name them in ignore="

_UNUSED_IN_ITS_FILES = (
    "the engine passes over the same in its own files, so use one that supports this model. "
    "Only if the model computes the same without them, name them in ignore="
)

_BY_TOKEN = re.compile(r"(^|\.)(embed_tokens|embed_in|embed_out|word_embeddings|wte|lm_head)\.weight$")
"""The usual names of the tensors that have a row for each token."""

_LAYER = re.compile(r"((model|language_model|transformer|decoder|gpt_neox)\.)*(layers|h)\.\d+(?=\.)")
"""The usual start of the names in one layer of the language model."""


def check_config(server: str, facts: ModelFacts, trainer: Config) -> None:
    if found := differences(trainer, facts.config, "trainer", "server"):
        raise _another_model(
            server,
            first_few(found, 3),
            "serve the model that is trained. If the difference is meant, pass the server's config as config=",
        )


def check_tensors(server: str, facts: ModelFacts, tensors: Mapping[str, Tensor], workers: Sequence[Needs]) -> list[str]:
    """Raises if an update would leave the server with another model than the trainer's. Returns notes for the user."""
    if refusals := [needs.refusal for needs in workers if needs.refusal]:
        # Tensors are surplus only if no worker has another complaint.
        raise _explained(server, facts, tensors, min(refusals, key=lambda each: bool(each.surplus)))
    if workers[-1].ties_head and (head := _head_of_its_own(tensors)):
        raise InvalidMapError(
            f"{server} ties its output layer to the embedding, but the trainer's `{head}` is a tensor of its own",
            help="tie the trainer's too, or serve the model with tie_word_embeddings set to false",
        )
    skipped, parts = [], _parts_in_use(workers)
    for name, tensor in tensors.items():
        count = sum(count for _, count in parts[name])
        if 0 < count < tensor.numel:  # loaders cut their shard from a tensor that is too large with no error
            room = f"the server has room for only {count} of its {tensor.numel} elements"
            raise _another_model(server, f"`{name}` has the shape {list(tensor.shape)}, and {room}")
        if tensor.numel and not count:
            skipped.append(name)
    if layers := _surplus_layers(skipped, tensors):
        raise _another_model(server, f"it has fewer layers, and no place for {some(layers)}")
    # Those that the server's files have too are of its model, and it computes without them when it loads those.
    foreign = [name for name in skipped if name not in facts.shapes and tensors[name].dtype in FLOAT_BITS]
    if lacking := _in_layers_of(tensors.keys() - set(skipped), foreign):
        raise _another_model(server, f"it has no place for {some(lacking)}")
    if lacking := _lacking_in_served_modules(skipped, tensors):
        help = _UNUSED_IN_ITS_FILES if all(name in facts.shapes for name in lacking) else _SAME_MODEL
        raise _another_model(server, f"it has no place for {some(lacking)}", help)
    if lacking := [name for name in foreign if not _LAYER.match(name)]:
        raise _another_model(server, f"it has no place for {some(lacking)}", _SAME_MODEL + _ONLY_IN_TRAINING)
    notes = [f"the loader of {server} skips {some(skipped)}"] if skipped else []
    return notes + [f"{server} {note}" for note in dict.fromkeys(needs.note for needs in workers) if note]


def check_patterns(server: str, unmatched: Sequence[str], workers: Sequence[Needs]) -> list[str]:
    """Notes on those patterns of `ignore` that match no tensor of the trainers, and freeze none of the server either.

    They may be mistyped. But one list may also serve for several models, so they are no error.
    """
    frozen = {name for needs in workers for name in needs.frozen}
    return [
        f"`{pattern}` of `ignore` matches no tensor of the trainer, and leaves no weight of {server} out; "
        "a pattern matches whole names, and `*` stands for any text"
        for pattern in unmatched
        if not any(names_weight(pattern, name) for name in frozen)
    ]


def _parts_in_use(workers: Sequence[Needs]) -> dict[str, set[tuple[int, ...]]]:
    """By tensor: the offset and the count of each part that some worker uses."""
    parts = defaultdict[str, set[tuple[int, ...]]](set)
    for needs in workers:
        for each in needs.slices.values():
            parts[each.tensor].update(map(tuple, needs.reads.get(each.tensor, [(each.offset, math.prod(each.shape))])))
    return parts


def _another_model(server: str, cause: str, help: str = _SAME_MODEL) -> InvalidMapError:
    return InvalidMapError(f"{server} does not run the trainer's model: {cause}", help=help)


def _explained(server: str, facts: ModelFacts, tensors: Mapping[str, Tensor], refusal: Refusal) -> InvalidMapError:
    """A loader's own error is often a bare assertion, so the sizes are put in its place where they are known."""
    if not refusal.tensor:
        frozen = ". If a weight is frozen, name it and all its tensors in ignore=" if "fills" in refusal.reason else ""
        if re.search(r"fills `[^`]*weight_(packed|\w*scale)", refusal.reason):
            frozen += ". If the engine's loader skips these in its own files too, the server is wrong already"
        tied = ". If the trainer ties its head, the server must too" if "lm_head" in refusal.reason else ""
        return _another_model(server, refusal.reason, _SAME_MODEL + tied + frozen)
    if refusal.surplus:
        return InvalidMapError(
            f"{server} has no place for the trainer's `{refusal.tensor}`, and the other tensors fill its model",
            help=f"if it serves only in training, as a value head does, pass ignore={list(refusal.surplus)}",
        )
    name = refusal.tensor
    shape = list(tensors[name].shape if name in tensors else facts.shapes.get(name, ()))  # or it is a calibrated scale
    tokens = config_value(facts.config, "vocab_size")
    if tokens and _BY_TOKEN.search(name) and len(shape) == 2 and shape[0] != tokens:
        return _another_model(
            server,
            f"`{name}` has {shape[0]} rows, and the server's vocabulary has {tokens} tokens",
            "after adding tokens, save the model and its tokenizer, and start the server from those",
        )
    if (served := list(facts.shapes.get(name, shape))) != shape:
        return _another_model(server, f"`{name}` has the shape {shape}, and {served} in the server's files")
    return _another_model(server, f"its loader refuses `{name}` of the shape {shape}: {refusal.reason}")


def _surplus_layers(skipped: Sequence[str], tensors: Mapping[str, Tensor]) -> list[str]:
    """The layers that a loader skips whole. One that predicts further tokens has an `eh_proj`, and is not needed."""
    layer_of = {name: found[0] for name in tensors if (found := _LAYER.match(name))}
    unused = set(skipped)
    accounted_for = {layer for name, layer in layer_of.items() if name not in unused or ".eh_proj." in name}
    return [layer for layer in dict.fromkeys(layer_of.values()) if layer not in accounted_for]


def _in_layers_of(served: Iterable[str], names: Sequence[str]) -> list[str]:
    """Those of the `names` that share a layer with a served tensor, such as a norm that only the trainer's has."""
    layers = {found[0] for name in served if (found := _LAYER.match(name))}
    return [name for name in names if (found := _LAYER.match(name)) and found[0] in layers]


def _lacking_in_served_modules(skipped: Sequence[str], tensors: Mapping[str, Tensor]) -> list[str]:
    """Those of the `skipped` that a served module would compute without, such as a bias beside a weight that is read.

    Loaders rightly skip whole modules, such as layers that predict further tokens.
    """
    served_modules = {name.rpartition(".")[0] for name in tensors.keys() - set(skipped) if "." in name}
    return [name for name in skipped if name.rpartition(".")[0] in served_modules and tensors[name].dtype in FLOAT_BITS]


def _head_of_its_own(tensors: Mapping[str, Tensor]) -> str | None:
    """The name of the output layer, if there is also a tensor that could be the embedding."""
    head = next((tensor for name, tensor in tensors.items() if name.endswith("lm_head.weight")), None)
    return head.name if head and sum(tensor.shape == head.shape for tensor in tensors.values()) > 1 else None
