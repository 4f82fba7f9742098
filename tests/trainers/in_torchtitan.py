"""torchtitan's own models and `CheckpointManager` save a run, and load what affinec writes. For 0.3 and 0.4."""

import sys
import tempfile
from importlib.metadata import version
from unittest.mock import MagicMock

import torch
import torch.distributed.checkpoint as dcp

import affinec
from tests.trainers import CONFIGS, EXPERTS, SIZES, TOKENS, fresh_folder, randomized, save_logits

# It needs a newer torch, and only runs experts on many GPUs.
sys.modules["torchtitan.models.common.dist_moe.runtime"] = MagicMock()

RELEASE = int(version("torchtitan").split(".")[1])


class CausalAttention(torch.nn.Module):
    """In place of torchtitan's kernels for GPUs. Heads are the last axis but one."""

    def forward(self, q, k, v, *, scale, **_):
        q, k, v = (each.transpose(-3, -2) for each in (q, k, v))
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=True
        )
        return attended.transpose(-3, -2)


def grouped_mm(rows, weights, offs, **_):
    """torch's own needs sizes that are multiples of 16 bytes."""
    bounds = [0, *offs.tolist()]
    products = [rows[start:stop] @ weight for start, stop, weight in zip(bounds, bounds[1:], weights, strict=False)]
    return torch.cat([*products, rows.new_zeros(len(rows) - bounds[-1], weights.shape[-1])])


def build(kind):
    from torchtitan.models import common

    if RELEASE == 3:
        from torchtitan.models import llama3, qwen3

        options, length = {"attn_backend": "flex", "fuse_qkv": True}, {"max_seq_len": 32}
    else:
        from torchtitan.models.llama3 import flavors as llama3
        from torchtitan.models.qwen3 import flavors as qwen3

        options, length = {"attn_backend": "flex", "enable_sp": False}, {"max_context_length": 32}
    dim, vocabulary, head_dim = SIZES["hidden_size"], SIZES["vocab_size"], SIZES["head_dim"]
    options |= {"n_layers": 2, "dim": dim, "n_heads": 4, "n_kv_heads": 2}
    if kind == "llama":
        rope, model = common.ComplexRoPE.Config(dim=head_dim, theta=10000, **length), llama3.Llama3Model
        layers = llama3._build_llama3_layers(**options, hidden_dim=SIZES["intermediate_size"], rope=rope)
        norm = llama3.RMSNorm.Config(normalized_shape=dim)
    else:
        rope, model = common.CosSinRoPE.Config(dim=head_dim, theta=10000, **length), qwen3.Qwen3Model
        options |= {
            "moe_hidden_dim": EXPERTS["moe_intermediate_size"],
            "num_experts": EXPERTS["num_experts"],
            "top_k": 2,
        }
        options |= {"moe_comm_backend": "standard"} if RELEASE == 3 else {"enable_ep": False}
        layers, norm = qwen3._build_qwen3_moe_layers(**options, head_dim=head_dim, rope=rope), qwen3._qwen3_norm(dim)
        for layer in layers:
            (layer.moe if RELEASE == 3 else layer.feed_forward).load_balance_coeff = 1e-3
    built = model.Config(
        **(length if RELEASE == 4 else {}),
        vocab_size=vocabulary,
        dim=dim,
        layers=layers,
        norm=norm,
        tok_embeddings=common.Embedding.Config(num_embeddings=vocabulary, embedding_dim=dim),
        lm_head=common.Linear.Config(in_features=dim, out_features=vocabulary),
    ).build()
    for layer in built.layers.values():
        layer.attention.inner_attention = CausalAttention()
    return built.eval()


def checkpoint_manager(model, folder):
    from torchtitan.components.checkpointer import CheckpointManager

    config = CheckpointManager.Config(keep_latest_k=0, interval=5, **({"enable": True} if RELEASE == 3 else {}))
    state = {"train_state": {"step": torch.tensor(5)}}
    others = {"dataloader": {}, "states": state} if RELEASE == 3 else {"ema": None, "extra_states": state}
    optimizers = {"state": {"norm.weight": {"exp_avg": torch.ones(SIZES["hidden_size"])}}}
    return CheckpointManager(
        config,
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers={},
        sd_adapter=None,
        base_folder=str(folder),
        **others,
    )


@torch.no_grad()
def logits(model):
    return model(TOKENS[None] if RELEASE == 3 else TOKENS)


def main():
    torch._grouped_mm = grouped_mm
    torch.Tensor.bfloat16 = lambda tensor: tensor  # the experts would round to it, whatever the model's dtype
    for kind in ("llama", "qwen3_moe"):
        model, folder = randomized(build(kind)), fresh_folder(f"torchtitan-0.{RELEASE}-{kind}")
        checkpoint_manager(model, folder).save(5)
        save_logits(folder, logits(model))

        for name, bias in model.named_buffers():
            if "expert_bias" in name:
                bias.normal_()
        config = CONFIGS[folder.name]
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint_manager(model, f"{scratch}/run").save(5)
            affinec.convert(f"{scratch}/run", f"{scratch}/ours", to=f"torchtitan:release={RELEASE}", config=config)
            dcp.load(state := (again := build(kind)).state_dict(), checkpoint_id=f"{scratch}/ours")
            again.load_state_dict(state)
        assert torch.equal(logits(again), logits(model)), "torchtitan computes something else from what affinec wrote"


if __name__ == "__main__":
    main()
