"""What the patch relies on in TRL, none of which TRL promises to keep."""

import dis
import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from affinec.errors import AffinecError

TESTED = "1.21.0"

_USES = {
    "__init__": (
        *("model", "mode", "server_base_url", "server_host", "server_port", "accelerator"),
        "_init_vllm",
    ),
    "_init_vllm": ("llm", "LLM", "AutoConfig", "select_adapter_sync", "_check_weight_transfer", "init_communicator"),
    "sync_weights": ("wake_up", "empty_cache"),
    "generate": ("_llm_weights_sleeping", "sync_weights"),
}
"""The names that each method of `VLLMGeneration` must still use."""

_REPLACED = ("_init_vllm", "sync_weights")

_SET_BY_A_SYNC = {
    "_llm_weights_sleeping",
    *("_weight_transfer_engine", "_weight_metadata"),  # of TRL's own transfer
    *("_lora_version", "lora_name", "model"),  # of its sync of an adapter alone
}
"""Any other attribute that TRL's `sync_weights` sets is something that ours would leave undone."""


def generation_module() -> Any:
    """`trl.generation.vllm_generation`, if it is as expected."""
    try:
        version = import_module("trl").__version__
    except ImportError as error:
        raise AffinecError(f"TRL cannot be imported: {error}", help=f"pip install trl=={TESTED}") from None
    try:
        module = import_module("trl.generation.vllm_generation")
        change = next(_changes(module.VLLMGeneration), None)
    except (ImportError, AttributeError) as error:
        change = str(error)
    if change:
        raise AffinecError(f"affinec cannot patch TRL {version}: {change}", help=f"pip install trl=={TESTED}")
    return module


def _changes(generation: type) -> Iterator[str]:
    for name, needed in _USES.items():
        if not inspect.isfunction(method := inspect.unwrap(getattr(generation, name, None) or object)):
            yield f"`VLLMGeneration.{name}` is gone"
            return
        if name in _REPLACED and (arguments := list(inspect.signature(method).parameters)[1:]):
            yield f"`VLLMGeneration.{name}` now takes `{arguments[0]}`"
        for unused in (each for each in needed if each not in method.__code__.co_names):
            yield f"`VLLMGeneration.{name}` no longer uses `{unused}`"
        stored = (step.argval for step in dis.get_instructions(method) if step.opname == "STORE_ATTR")
        for unknown in (each for each in stored if name == "sync_weights" and each not in _SET_BY_A_SYNC):
            yield f"`VLLMGeneration.{name}` now sets `{unknown}`"
