"""`connect_vllm`."""

from typing import Any

from affinec.integrations.vllm.clients import VllmObject, VllmOverHttp
from affinec.layouts.dtensor.live_state import Weights
from affinec.sync.connect import connect_servers
from affinec.sync.sync import Sync


def connect_vllm(source: Weights, servers: Any, **keywords: Any) -> Sync:
    """Connects a trainer to vLLM servers. Every process of the group calls it. No weight moves until `run`.

    `source` is any that `prepare_state_dicts` takes. A server is a URL, an `LLM`, an `AsyncLLM` or a Ray actor of one.
    docs/sync.md has the keywords.
    """
    return connect_servers(VllmOverHttp, VllmObject, source, servers, **keywords)
