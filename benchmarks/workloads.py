"""The inputs of the compile benchmarks: spec texts, and maps in DeepSpeed's stored form."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

Map = dict[str, Any]


class Llama(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    key_values: int  # the rows of k_proj and of v_proj
    vocabulary: int
    trainers: int  # FSDP over this many processes...
    replicas: int  # ...to this many replicas on the processes after them...
    tp: int = 8  # ...each of this many


LLAMA_70B = Llama(80, 8192, 28672, 1024, 128256, trainers=64, replicas=2)
LLAMA_405B = Llama(126, 16384, 53248, 1024, 128256, trainers=1024, replicas=64)

DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
DEEPSEEK_V3 |= {"vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128}
DEEPSEEK_V3 |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
DEEPSEEK_V3 |= {"v_head_dim": 128, "first_k_dense_replace": 3, "intermediate_size": 18432}
DEEPSEEK_V3 |= {"n_routed_experts": 256, "moe_intermediate_size": 2048}

SMALL_SPEC = """
tensor gate : bf16[4096, 1024]
tensor up : bf16[4096, 1024]
tensor down : bf16[1024, 4096]

layout train on mesh(dp = 4) {
    for t in tensors("*") { "{t}" = chunk(t, 0, dp) }
}

layout serve on mesh(replica = 2, tp = 2) at 4 {
    gate_up = concat([split(gate, 0, tp), split(up, 0, tp)], 0)
    down = split(down, 1, tp)
}

reshard train -> serve
"""


def strided_spec(rows: int) -> str:
    """Every 7th row to every 5th."""
    return f"""
tensor w : bf16[{rows}, 64]
layout sevens on mesh(r = 7) {{ w = w[r::7] }}
layout fives on mesh(r = 5) {{ w = w[r::5] }}
reshard sevens -> fives
"""


def llama_spec(model: Llama) -> str:
    """TP splits `o_proj` and `down_proj` by columns and the other matrices by rows, and replicates the norms."""
    return f"""
param H = {model.hidden}
param I = {model.intermediate}
param KV = {model.key_values}
param V = {model.vocabulary}

tensor "model.embed_tokens.weight" : bf16[V, H]
for i in range({model.layers}) {{
    tensor "model.layers.{{i}}.self_attn.q_proj.weight" : bf16[H, H]
    tensor "model.layers.{{i}}.self_attn.k_proj.weight" : bf16[KV, H]
    tensor "model.layers.{{i}}.self_attn.v_proj.weight" : bf16[KV, H]
    tensor "model.layers.{{i}}.self_attn.o_proj.weight" : bf16[H, H]
    tensor "model.layers.{{i}}.mlp.gate_proj.weight" : bf16[I, H]
    tensor "model.layers.{{i}}.mlp.up_proj.weight" : bf16[I, H]
    tensor "model.layers.{{i}}.mlp.down_proj.weight" : bf16[H, I]
    tensor "model.layers.{{i}}.input_layernorm.weight" : bf16[H]
    tensor "model.layers.{{i}}.post_attention_layernorm.weight" : bf16[H]
}}
tensor "model.norm.weight" : bf16[H]
tensor "lm_head.weight" : bf16[V, H]

layout train on mesh(dp = {model.trainers}) {{
    for t in tensors("*") {{ "{{t}}" = chunk(t, 0, dp) }}
}}

layout serve on mesh(replica = {model.replicas}, tp = {model.tp}) at {model.trainers} {{
    for t in tensors("*.[qkv]_proj.*") + tensors("*.gate_proj.*") + tensors("*.up_proj.*") {{
        "{{t}}" = split(t, 0, tp)
    }}
    for t in tensors("*embed_tokens*") + tensors("lm_head*") {{ "{{t}}" = split(t, 0, tp) }}
    for t in tensors("*.o_proj.*") + tensors("*.down_proj.*") {{ "{{t}}" = split(t, 1, tp) }}
    for t in tensors("*norm.weight") {{ "{{t}}" = t }}
}}

reshard train -> serve
"""


def llama_tensors(model: Llama) -> dict[str, tuple[list[int], int | None]]:
    """The shape of each tensor of `llama_spec`, and the axis that TP splits."""
    h, i, kv = model.hidden, model.intermediate, model.key_values
    layer = {
        "self_attn.q_proj": ([h, h], 0),
        "self_attn.k_proj": ([kv, h], 0),
        "self_attn.v_proj": ([kv, h], 0),
        "self_attn.o_proj": ([h, h], 1),
        "mlp.gate_proj": ([i, h], 0),
        "mlp.up_proj": ([i, h], 0),
        "mlp.down_proj": ([h, i], 1),
        "input_layernorm": ([h], None),
        "post_attention_layernorm": ([h], None),
    }
    return {
        "model.embed_tokens.weight": ([model.vocabulary, h], 0),
        **{f"model.layers.{n}.{name}.weight": each for n in range(model.layers) for name, each in layer.items()},
        "model.norm.weight": ([h], None),
        "lm_head.weight": ([model.vocabulary, h], 0),
    }


def llama_maps(model: Llama) -> tuple[dict[str, Map], dict[str, Map]]:
    """The source and target of `llama_spec`, by tensor name. Target rank r is on process `model.trainers` + r."""
    source, target = {}, {}
    for name, (shape, axis) in llama_tensors(model).items():
        source[name] = chunked_map(shape, 0, model.trainers)
        parts = 1 if axis is None else model.tp
        target[name] = chunked_map(shape, axis or 0, parts, model.replicas * model.tp // parts)
    return source, target


def _strides(shape: list[int]) -> list[int]:
    return [1] if len(shape) == 1 else [shape[1], 1]


def _piece(shape: list[int], source: list[Any], dest: list[Any], locations: list[int]) -> dict[str, Any]:
    return {"shape": shape, "source": source, "dest": dest, "locations": locations}


def chunked_map(shape: list[int], axis: int, parts: int, replicas: int = 1) -> Map:
    """A vector or a matrix in chunks along an axis. Rank r has chunk r % parts."""
    size, ranks = -(-shape[axis] // parts), {}
    for rank in range(parts * replicas):
        start = min(rank % parts * size, shape[axis])
        shard = [*shape[:axis], min(size, shape[axis] - start), *shape[axis + 1 :]]
        source, holders = [start * _strides(shape)[axis], _strides(shape)], range(rank % parts, parts * replicas, parts)
        pieces = [_piece([*shard], source, [0, _strides(shard)], list(holders))] if shard[axis] else []
        ranks[rank] = {"shard_shape": shard, "pieces": pieces}
    return {"logical_shape": [*shape], "ranks": ranks}


def _dealt_maps(order: Sequence[int]) -> tuple[Map, Map]:
    ranks = {}
    for rank in range(8):
        mine = enumerate(order[rank::8])
        pieces = [_piece([1, 64], [row * 64, [64, 1]], [place * 64, [64, 1]], [rank]) for place, row in mine]
        ranks[rank] = {"shard_shape": [len(pieces), 64], "pieces": pieces}
    return {"logical_shape": [len(order), 64], "ranks": ranks}, chunked_map([len(order), 64], 0, 8)


def interleaved_maps(rows: int) -> tuple[Map, Map]:
    """Rows of 64 columns, each a piece, with row i on rank i % 8; to 8 blocks of rows."""
    return _dealt_maps(range(rows))


def shuffled_maps(rows: int) -> tuple[Map, Map]:
    """The same with the rows dealt at random, so that no pieces fold."""
    return _dealt_maps(random.Random(0).sample(range(rows), rows))


def comb_maps(pieces: int) -> tuple[Map, Map]:
    """A (2h, h + 1) tensor on one rank as h whole columns and 2h single elements; to 2 blocks of rows."""
    h = pieces // 3
    height, width = shape = [2 * h, h + 1]
    blocks = chain((([height, 1], column) for column in range(h)), (([1, 1], row * width + h) for row in range(height)))
    listed = [_piece(extents, [at, [width, 1]], [at, [width, 1]], [0]) for extents, at in blocks]
    source = {"logical_shape": shape, "ranks": {0: {"shard_shape": [*shape], "pieces": listed}}}
    return source, chunked_map(shape, 0, 2)
