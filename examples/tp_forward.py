"""A plain tensor-parallel forward pass over shards in vLLM's layout. It stands in for an inference engine."""

import torch
import torch.nn.functional as F


def logits(config, shards, tp, tokens, all_reduce=lambda x: x):
    """The logits of one sequence, in f32.

    `shards` maps the TP ranks that this process plays to their buffers, and `all_reduce` sums over the processes.
    """
    d = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    theta = config.get("rope_theta") or config["rope_parameters"]["rope_theta"]
    angles = torch.arange(len(tokens))[:, None] * theta ** (-torch.arange(0, d, 2) / d)
    cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)

    def over_ranks(part, *arguments):
        return all_reduce(sum(part(rank, weights, *arguments) for rank, weights in shards.items()))

    def norm(x, name, w):
        return F.rms_norm(x, x.shape[-1:], w[name + ".weight"].float(), config["rms_norm_eps"])

    def linear(x, w, name, add_bias=True):
        bias = w.get(name + ".bias") if add_bias else None
        return F.linear(x, w[name + ".weight"].float(), None if bias is None else bias.float())

    def gated(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def embed(rank, w):
        table = w["model.embed_tokens.weight"]
        rows = tokens - rank * len(table)
        return table[rows.clamp(0, len(table) - 1)].float() * ((rows >= 0) & (rows < len(table)))[:, None]

    def attention(rank, w, x, layer):
        heads, kv_heads = config["num_attention_heads"] // tp, max(1, config["num_key_value_heads"] // tp)
        x = linear(norm(x, layer + "input_layernorm", w), w, layer + "self_attn.qkv_proj")
        q, k, v = x.unflatten(1, (-1, d)).transpose(0, 1).split([heads, kv_heads, kv_heads])
        if layer + "self_attn.q_norm.weight" in w:
            q, k = norm(q, layer + "self_attn.q_norm", w), norm(k, layer + "self_attn.k_norm", w)
        q, k = (h * cos + torch.cat([-h[..., d // 2 :], h[..., : d // 2]], -1) * sin for h in (q, k))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return linear(out.transpose(0, 1).flatten(1), w, layer + "self_attn.o_proj", add_bias=rank == 0)

    def mlp(rank, w, x, layer):
        x = norm(x, layer + "post_attention_layernorm", w)
        if layer + "mlp.gate.weight" not in w:
            return linear(gated(linear(x, w, layer + "mlp.gate_up_proj")), w, layer + "mlp.down_proj", rank == 0)
        scores = linear(x, w, layer + "mlp.gate").softmax(-1)
        top, chosen = scores.topk(config["num_experts_per_tok"])
        shares = torch.zeros_like(scores).scatter(
            1, chosen, top / top.sum(1, True) if config["norm_topk_prob"] else top
        )
        w13, w2 = w[layer + "mlp.experts.w13_weight"].float(), w[layer + "mlp.experts.w2_weight"].float()
        each, left = divmod(scores.shape[1], tp)
        first = 0 if len(w13) == scores.shape[1] else rank * each + min(rank, left)
        return sum(shares[:, first + i, None] * (gated(x @ w13[i].T) @ w2[i].T) for i in range(len(w13)))

    def head(rank, w, x):
        part = linear(norm(x, "model.norm", w), w, "lm_head" if "lm_head.weight" in w else "model.embed_tokens")
        return F.pad(part, (rank * part.shape[1], (tp - 1 - rank) * part.shape[1]))

    x = over_ranks(embed)
    for number in range(config["num_hidden_layers"]):
        x = x + over_ranks(attention, x, f"model.layers.{number}.")
        x = x + over_ranks(mlp, x, f"model.layers.{number}.")
    return over_ranks(head, x)[:, : config["vocab_size"]]
