"""Has every trainer of TRL that generates through `VLLMGeneration` sync its weights with `connect_vllm`."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

from affinec.errors import AffinecError
from affinec.integrations.trl.private import generation_module
from affinec.integrations.vllm.connect import connect_vllm
from affinec.model.transformers.installed import outside_zero3
from affinec.sync.connect import connect_servers
from affinec.sync.settings import SyncSettings

_holders = weakref.WeakValueDictionary[str, Any]()
"""By URL, the generation whose sync holds that server. A server has one trainer at a time."""


def patch_trl(**keywords: Any) -> None:
    """Call it on every process, before the trainer is made. The keywords are those of `connect_vllm`."""
    named = inspect.signature(connect_servers).parameters
    SyncSettings.of(0, {name: value for name, value in keywords.items() if name not in named}).check()
    module = generation_module()
    generation = module.VLLMGeneration
    trls_init, trls_sync = inspect.unwrap(generation._init_vllm), inspect.unwrap(generation.sync_weights)
    generation._init_vllm = functools.wraps(trls_init)(lambda self: _init_vllm(module, trls_init, self))
    generation.sync_weights = functools.wraps(trls_sync)(lambda self: _sync_weights(module, keywords, self))


def _init_vllm(module: Any, trls_init: Callable[[Any], None], generation: Any) -> None:
    """TRL's own set-up, without the parts that are for its own transfer."""
    fsdp = getattr(generation.accelerator.state, "fsdp_plugin", None)
    if fsdp and fsdp.fsdp_version == 1:
        message = "TRL cannot sync from FSDP1, as it keeps only the model within FSDP1's wrapper"
        raise AffinecError(message, help="set `fsdp_version: 2` in accelerate's config")
    make_engine = getattr(module, "LLM", None)  # with no vLLM there is none, and TRL says so

    def engine(**options: Any) -> Any:
        assert make_engine
        with outside_zero3():  # vLLM builds many of its models with transformers
            return make_engine(**options | {"weight_transfer_config": {"backend": "affinec"}})

    # It reads the model's config only to refuse a quantized engine.
    no_config = SimpleNamespace(from_pretrained=lambda *_, **__: SimpleNamespace(to_dict=dict))
    in_module: dict[str, Any] = {"LLM": engine, "AutoConfig": no_config}
    in_module["select_adapter_sync"] = lambda *_, **__: False  # an adapter is always sent merged
    in_client: dict[str, Any] = dict.fromkeys(("_check_weight_transfer", "init_communicator"), lambda *_, **__: None)
    with mock.patch.multiple(module, create=True, **in_module), mock.patch.multiple(module.VLLMClient, **in_client):
        trls_init(generation)


def _sync_weights(module: Any, keywords: Mapping[str, Any], generation: Any) -> None:
    if generation.mode == "colocate" and generation._llm_weights_sleeping:
        module.empty_cache()
        generation.llm.wake_up(tags=["weights"])
        generation._llm_weights_sleeping = False
    # Only now has accelerate sharded the model.
    if not hasattr(generation, "affinec_sync"):
        generation.affinec_sync = connect_vllm(generation.model, [_claim_server(generation)], **keywords)
    generation.affinec_sync.run()


def _claim_server(generation: Any) -> Any:
    """Its engine, or its server's URL. An earlier trainer of this process gives that server up."""
    if generation.mode == "colocate":
        return generation.llm
    url = generation.server_base_url or f"http://{generation.server_host}:{generation.server_port}"
    if (earlier := _holders.get(url)) and (sync := vars(earlier).pop("affinec_sync", None)):
        sync.close()
    _holders[url] = generation
    return url
