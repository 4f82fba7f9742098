"""Tiny models with adapters that have learnt something, and what those models should become."""

import copy
import warnings

import peft
import torch
import transformers

import affinec
from tests.model.tiny_models import tiny

TOKENS = torch.arange(3, 15)[None]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}

CASES = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "rsLoRA with patterns": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"layers.1.mlp.down_proj": 5}, "alpha_pattern": {r".*\.0\..*q_proj": 11}},
    ),
    "embedding and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "trained copies": ("llama", {"modules_to_save": ["lm_head", "post_attention_layernorm"]}),
    "DoRA": ("llama", {"use_dora": True, "target_modules": ["embed_tokens", "q_proj", "down_proj"]}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
    "transposed DoRA": ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "a bias of its own": ("gpt_neox", {"target_modules": ["dense"], "lora_bias": True}),
    "experts": ("qwen3_moe", EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
    "transposed experts": ("gpt_oss", EXPERTS),
}


def base_of(kind, seed=0, **changes):
    if kind != "gpt2":
        return tiny(kind, seed, **{"tie_word_embeddings": False, "experts_implementation": "eager"} | changes).eval()
    torch.manual_seed(seed)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 40, "n_positions": 16, "initializer_range": 0.2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2)).eval()


def lora(**settings):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"]} | settings)


def learn(model, seed=5):
    """Stands in for training: it changes all that is trained."""
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape).to(parameter.dtype)
    return model.eval()


def adapted(base, **settings):
    torch.manual_seed(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return learn(peft.get_peft_model(base, lora(**settings)))


def trained(case, dtype=torch.float32):
    kind, settings = CASES[case]
    return adapted(base_of(kind).to(dtype), **settings)


def blank(case, dtype=torch.float32):
    """A plain model with other weights."""
    return base_of(CASES[case][0], seed=1).to(dtype)


def sent(source, target, **options):
    with affinec.prepare_state_dicts(source, target, **options) as transfer:
        transfer.run(verify=True)
    return target


def merged_in_f64(model):
    return copy.deepcopy(model).double().merge_and_unload().state_dict()


@torch.no_grad()
def assert_same_logits(one, other):
    torch.testing.assert_close(one.eval()(TOKENS).logits, other.eval()(TOKENS).logits, rtol=0, atol=2e-5)


def assert_same_bits(one, other):
    one, other = (each.state_dict() if isinstance(each, torch.nn.Module) else each for each in (one, other))
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


def assert_within_one_place(got, exact):
    for name, values in got.items():
        nearest = exact[name].to(values.dtype)
        below, above = (torch.nextafter(nearest, torch.full_like(nearest, end)) for end in (-torch.inf, torch.inf))
        assert ((below <= values) & (values <= above)).all(), name
