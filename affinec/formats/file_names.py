"""What a file's name says of it: that it has weights, that they are a loader's model, or a trainer's state."""

import re

_WEIGHTS = re.compile(r"(?!\.).+\.(safetensors|bin|pt|pth|ckpt)(\.index(\.\w+)?\.json)?")
_OTHER_WEIGHTS = re.compile(r".*\.(distcp|h5|ot|msgpack|onnx([_.]data)?|gguf|tflite|nemo|mlmodel|tar|gz|zip)")
_INDEX = re.compile(r".*\.index(\..+)?\.json")

LOADERS_STEMS = {
    **dict.fromkeys(("model", "pytorch_model", "pytorch_model_fsdp"), "model"),
    **{stem: stem for stem in ("adapter_model", "diffusion_pytorch_model", "pytorch_lora_weights", "learned_embeds")},
    **dict.fromkeys(("open_clip_model", "open_clip_pytorch_model"), "open_clip_model"),
    "consolidated": "consolidated",
    "openvino_model": "model",
}
"""How the names start that loaders such as transformers, PEFT and diffusers read, and how their safetensors' do."""

_SHARDS = re.compile(r"(model-)?rank-\d+.*|shard-\d+-model|model_world_size_.*|pytorch_model_fsdp_rank\d+|.*_states")
_TRAINING_STATE = re.compile(
    r"(optim(izer)?|(lr_)?scheduler|scaler|sampler|rng(_state)?|extra(_state)?|dl_state_dict|data(_?loader)?)s?"
    r"(_world_size_\d+)?([-_](rank_?)?\d+)*|(latest_)?train_state"
    r"|training_args|common|meta|model_optim_rng|distrib_optim|rank\d+-of-\d+-optimizer"
)


def stem_of(name: str) -> str:
    """`model` for `model.safetensors`, for its index and its parts, and for a variant such as `model.fp16.bin`."""
    return re.sub(r"-\d+-of-\d+$", "", name.partition(".")[0])


def is_weights(name: str) -> bool:
    """Whether it is safetensors, an archive of torch's, or the index of either."""
    return _WEIGHTS.fullmatch(name) is not None


def is_any_weights(name: str) -> bool:
    """Whether it has weights in any program's format, is an archive that may have some, or is an index of them."""
    return any(pattern.fullmatch(name) for pattern in (_WEIGHTS, _OTHER_WEIGHTS, _INDEX))


def is_loaders_file(name: str) -> bool:
    return is_weights(name) and stem_of(name) in LOADERS_STEMS


def is_training_state(name: str) -> bool:
    """Of a file or a folder."""
    return _TRAINING_STATE.fullmatch(stem_of(name)) is not None


def has_own_name(name: str) -> bool:
    """Whether it has weights that no format takes for a folder's model, as `value_head.safetensors` has."""
    stem = stem_of(name)
    if re.fullmatch(r"model\.[a-z_]+\.safetensors", name):  # `model.mtp`, and no precision such as `model.fp16`
        return True
    return is_weights(name) and not (stem in LOADERS_STEMS or _SHARDS.fullmatch(stem) or is_training_state(name))
