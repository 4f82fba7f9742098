"""What both of Megatron's checkpoint formats need to know of its names."""

import re
from collections.abc import Iterable

EMBEDDING = "embedding.word_embeddings.weight"

EXTRA_STATE = "_extra_state"
"""Transformer Engine's FP8 history, or nothing. It may be a tensor, but is no weight."""

LAYER = re.compile(r"((?:decoder\.layers\.\d+|mtp\.layers\.\d+\.(?:transformer_layer|mtp_model_layer))\.)(.+)")
"""Splits the name of a layer's buffer into that of the layer and the rest."""


def norm_names(layer: Iterable[str]) -> dict[str, str]:
    """For the names within one layer: how a norm's name may start, and how it starts in Transformer Engine's layers.

    Those make a norm part of the linear layer after it, where there is only one.
    """
    layer = list(layer)
    inside, apart = "mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."
    names = {inside: apart} if any(name.startswith("mlp.router.") for name in layer) else {apart: inside}
    if not any(name.startswith("self_attention.linear_kv_up_proj.") for name in layer):
        return names | {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
    latent = {f"self_attention.{x}_layernorm.": f"self_attention.linear_{x}_up_proj.layer_norm_" for x in ("q", "kv")}
    return names | latent


def by_layer(names: Iterable[str]) -> dict[str, list[str]]:
    """The rests of the names that are in a layer, by the layer."""
    layers: dict[str, list[str]] = {}
    for name in names:
        if match := LAYER.fullmatch(name):
            layers.setdefault(match[1], []).append(match[2])
    return layers


def engine_names(names: Iterable[str]) -> dict[str, str]:
    """For each name, the one that the `megatron` preset has by default: that of Transformer Engine's layers."""
    renamed = {name: name for name in names}
    for layer, rests in by_layer(renamed).items():
        starts = norm_names(rests)
        for rest in rests:
            new = next((starts[old] + rest.removeprefix(old) for old in starts if rest.startswith(old)), rest)
            renamed[layer + rest] = layer + re.sub(r"local_experts\.(\d+)\.(linear_fc\d\.\w+)", r"\2\1", new)
    return renamed
