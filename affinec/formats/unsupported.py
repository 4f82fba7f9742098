"""Names the formats that affinec recognises and does not read."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from affinec.errors import FormatError

_SAVE_AGAIN = "load it with its own framework, and save it as safetensors"

_FORMATS = (
    (("*.gguf",), "a GGUF model", "convert the model that it was made from"),
    (("*.onnx",), "an ONNX model", "convert the model that it was made from"),
    (("*.h5", "*.keras", "saved_model.pb", "*.ckpt.index"), "a TensorFlow or Keras model", _SAVE_AGAIN),
    (("*.msgpack",), "a Flax model", _SAVE_AGAIN),
    (("_CHECKPOINT_METADATA", "manifest.ocdbt"), "an Orbax checkpoint", _SAVE_AGAIN),
    (("*.nemo",), "a NeMo archive", "unpack it with tar, and give the folder with its weights"),
    (("*.npz", "*.npy"), "a NumPy file", _SAVE_AGAIN),
    (("__[0-9]*.metadata",), "a DCP checkpoint with one metadata file a rank", "save it with use_collectives=True"),
    (("consolidated.[0-9]*.pth",), "a Llama in Meta's own files", "convert its Hugging Face release"),
    (("*/.zarray",), "a zarr checkpoint of Megatron's", "load it in Megatron, and save it as torch_dist"),
)


def refuse_unsupported(path: Path) -> None:
    """Raises if a file or a folder, which no format reads, is of a known kind."""
    for patterns, what, help in _FORMATS:
        if any(_matches(path, pattern) for pattern in patterns):
            raise FormatError(f"{path} is {what}, which affinec does not read", help=help)


def _matches(path: Path, pattern: str) -> bool:
    return any(path.glob(pattern)) if os.path.isdir(path) else fnmatchcase(path.name, pattern)
