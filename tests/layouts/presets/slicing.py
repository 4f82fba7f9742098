"""Each preset again, in plain torch and one rank at a time: the slow, obvious twin of the .shard files.

Every function takes a config, the weights of a Hugging Face file and the preset's options, and returns each rank's
buffers.
"""

import itertools
import re

import numpy as np
import torch
import torch.nn.functional as F

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def chunk(x, parts, index, axis=0):
    chunks = x.chunk(parts, axis)
    return chunks[index] if index < len(chunks) else x.narrow(axis, 0, 0)


def padded(x, multiple):
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, -len(x) % multiple))


def layer_of(weights, number):
    prefix = f"model.layers.{number}."
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def expert(layer, number, parts, index):
    gate, up, down = (layer[f"mlp.experts.{number}.{role}_proj.weight"] for role in ("gate", "up", "down"))
    return torch.cat([chunk(gate, parts, index), chunk(up, parts, index)]), chunk(down, parts, index, 1)


def hf(config, weights):
    return [dict(weights)]


def fsdp(config, weights, dp=1, replicas=1, tp=1, stacked=0):
    ranks = []
    for _, d, t in itertools.product(range(replicas), range(dp), range(tp)):
        held = {}
        for name, x in weights.items():
            if re.search(r"(q|k|v|gate|up)_proj|embed_tokens|lm_head", name):
                x = chunk(x, tp, t)
            elif re.search(r"(o|down)_proj.weight", name):
                x = chunk(x, tp, t, 1)
            if not (stacked and ".experts." in name):
                held[name] = x
        for number in range(config["num_hidden_layers"]):
            layer = layer_of(weights, number)
            if stacked and "mlp.gate.weight" in layer:
                pairs = [expert(layer, x, tp, t) for x in range(len(layer["mlp.gate.weight"]))]
                for kind, parts in zip(("gate_up_proj", "down_proj"), zip(*pairs, strict=True), strict=True):
                    held[f"model.layers.{number}.mlp.experts.{kind}"] = torch.stack(parts)
        ranks.append({name: chunk(x, dp, d) for name, x in held.items()})
    return ranks


def zero(config, weights, stage=3, dp=1, saved=0):
    """`weights` must be in the order of the model's parameters."""
    if stage == 3:
        return [{name: padded(x.flatten(), dp).chunk(dp)[d] for name, x in weights.items()} for d in range(dp)]
    flat = torch.cat([x.flatten() for x in weights.values()])
    parts = padded(flat, 2 * dp).chunk(dp)
    return [{"flat": part[: max(0, len(flat) - d * len(part))] if saved else part} for d, part in enumerate(parts)]


def vllm(config, weights, tp=1, pp=1, ep=1, replicas=None, routed=0, tied_head=0):
    counts = [config["num_hidden_layers"] // pp] * pp
    for leftover in range(config["num_hidden_layers"] % pp):
        counts[-2 - leftover] += 1
    groups = config["num_key_value_heads"]
    ranks = []
    for replica, p, t in itertools.product(range(replicas or max(1, ep // tp)), range(pp), range(tp)):
        held = {}
        vocabulary = {name: padded(weights[name], 64).chunk(tp)[t] for name in (EMBEDDING, HEAD) if name in weights}
        if p == 0:
            held[EMBEDDING] = vocabulary[EMBEDDING]
        if p == pp - 1:
            held["model.norm.weight"] = weights["model.norm.weight"]
            if HEAD in weights:
                held[HEAD] = vocabulary[HEAD]
            else:
                held.pop(EMBEDDING, None)
                held[HEAD if tied_head else EMBEDDING] = vocabulary[EMBEDDING]
        for number in range(sum(counts[:p]), sum(counts[: p + 1])):
            layer, mine = layer_of(weights, number), {}
            for name, x in layer.items():
                if "q_proj" in name:
                    kv = [layer[name.replace("q_proj", role)] for role in ("k_proj", "v_proj")]
                    kv = [y.chunk(tp)[t] if tp <= groups else y.chunk(groups)[t * groups // tp] for y in kv]
                    mine[name.replace("q_proj", "qkv_proj")] = torch.cat([x.chunk(tp)[t], *kv])
                elif name.startswith("mlp.gate_proj"):
                    up = layer[name.replace("gate", "up")]
                    mine[name.replace("gate", "gate_up")] = torch.cat([x.chunk(tp)[t], up.chunk(tp)[t]])
                elif name in ("self_attn.o_proj.weight", "mlp.down_proj.weight"):
                    mine[name] = x.chunk(tp, 1)[t]
                elif re.search(r"norm|(o|down)_proj.bias|mlp.gate.weight", name):
                    mine[name] = x
            if "mlp.gate.weight" in layer:
                numbers = torch.arange(len(layer["mlp.gate.weight"])).tensor_split(ep)[(replica * tp + t) % ep]
                pairs = [expert(layer, x, *((tp, t) if ep == 1 else (1, 0))) for x in numbers.tolist()]
                for kind, parts in zip(("w13_weight", "w2_weight"), zip(*pairs, strict=True), strict=True):
                    mine[f"mlp.experts.{'routed_experts.' * routed}{kind}"] = torch.stack(parts)
            held |= {f"model.layers.{number}.{name}": x for name, x in mine.items()}
        ranks.append(held)
    return ranks


def _megatron_layer(layer, groups, t, tp, te):
    dense = "mlp.gate.weight" not in layer
    renamed = {
        "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight" if te else "input_layernorm.weight",
        "post_attention_layernorm.weight": (
            "mlp.linear_fc1.layer_norm_weight" if te and dense else "pre_mlp_layernorm.weight"
        ),
        "self_attn.q_norm.weight": "self_attention.q_layernorm.weight",
        "self_attn.k_norm.weight": "self_attention.k_layernorm.weight",
        "self_attn.o_proj.bias": "self_attention.linear_proj.bias",
        "mlp.down_proj.bias": "mlp.linear_fc2.bias",
        "mlp.gate.weight": "mlp.router.weight",
    }
    mine = {new: layer[old] for old, new in renamed.items() if old in layer}
    mine["self_attention.linear_proj.weight"] = layer["self_attn.o_proj.weight"].chunk(tp, 1)[t]
    if dense:
        mine["mlp.linear_fc2.weight"] = layer["mlp.down_proj.weight"].chunk(tp, 1)[t]
    for kind in ("weight", "bias"):
        if f"self_attn.q_proj.{kind}" in layer:
            rows = [layer[f"self_attn.{role}_proj.{kind}"].chunk(groups)[g] for g in range(groups) for role in "qkv"]
            mine[f"self_attention.linear_qkv.{kind}"] = torch.cat(rows).chunk(tp)[t]
        if f"mlp.gate_proj.{kind}" in layer:
            halves = [layer[f"mlp.{role}_proj.{kind}"].chunk(tp)[t] for role in ("gate", "up")]
            mine[f"mlp.linear_fc1.{kind}"] = torch.cat(halves)
    return mine


def megatron(config, weights, tp=1, pp=1, vpp=1, ep=1, etp=None, dp=None, first=0, last=0, te=1, vocab=128):
    etp = etp or tp
    dp = dp or next(n for n in itertools.count(1) if tp * n % (etp * ep) == 0)
    middle = (config["num_hidden_layers"] - first - last) // max(1, pp - bool(first) - bool(last))
    counts = [middle] * pp
    counts[0] = first or counts[0]
    counts[-1] = last or counts[-1]
    numbers = iter(range(config["num_hidden_layers"]))
    dealt = {(v, p): list(itertools.islice(numbers, counts[p] // vpp)) for v in range(vpp) for p in range(pp)}
    expert_grid = itertools.product(range(pp), range(tp * dp // (etp * ep)), range(ep), range(etp))
    ranks = []
    for (p, _, t), (_, _, e, et) in zip(itertools.product(range(pp), range(dp), range(tp)), expert_grid, strict=True):
        held = {}
        for v in range(vpp):
            model = {}
            if (v, p) == (0, 0):
                model["embedding.word_embeddings.weight"] = padded(weights[EMBEDDING], vocab * tp).chunk(tp)[t]
            if (v, p) == (vpp - 1, pp - 1):
                model["decoder.final_layernorm.weight"] = weights["model.norm.weight"]
                if HEAD in weights or pp > 1:
                    model["output_layer.weight"] = padded(weights.get(HEAD, weights[EMBEDDING]), vocab * tp).chunk(tp)[
                        t
                    ]
            for i, number in enumerate(dealt[v, p]):
                layer = layer_of(weights, number)
                mine = _megatron_layer(layer, config["num_key_value_heads"], t, tp, te)
                each = len(layer.get("mlp.gate.weight", ())) // ep
                for x in range(each):
                    for fc, value in zip(("fc1", "fc2"), expert(layer, e * each + x, etp, et), strict=True):
                        name = f"linear_{fc}.weight{x}" if te else f"local_experts.{x}.linear_{fc}.weight"
                        mine["mlp.experts." + name] = value
                model |= {f"decoder.layers.{i}.{name}": x for name, x in mine.items()}
            held |= {(f"model{v}." if vpp > 1 else "") + name: x for name, x in model.items()}
        ranks.append(held)
    return ranks


def sliced(config, weights, preset):
    """The buffers of a preset such as "vllm:tp=2", by rank."""
    name, _, options = preset.partition(":")
    values = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", options)}
    presets = {"hf": hf, "fsdp": fsdp, "zero": zero, "vllm": vllm, "megatron": megatron}
    return dict(enumerate(presets[name](config, weights, **values)))


def assert_same(actual, expected):
    """The same ranks, names, dtypes, shapes and bits."""
    assert {rank: sorted(held) for rank, held in actual.items()} == {r: sorted(held) for r, held in expected.items()}
    for rank, held in expected.items():
        for name, x in held.items():
            y = actual[rank][name]
            assert (y.dtype, y.shape) == (x.dtype, x.shape), (rank, name)
            assert np.array_equal(*(z.flatten().contiguous().view(torch.uint8).numpy() for z in (x, y))), (rank, name)
