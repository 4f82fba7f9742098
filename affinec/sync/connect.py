"""The arguments that `connect_vllm` and `connect_sglang` have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from affinec.cluster.control import checked_timeout
from affinec.layouts.dtensor.live_state import Weights
from affinec.sync.clients import Client
from affinec.sync.settings import SyncSettings
from affinec.sync.source import describe_weights
from affinec.sync.sync import Sync


def connect_servers(
    over_http: Callable[[str, str | None, float], Client],
    of_engine: Callable[[Any], Client],
    source: Weights,
    servers: Any,
    /,
    *,
    source_preset: str | None = None,
    config: object = None,
    ignore: Sequence[str] = (),
    api_key: str | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: float = 300,
    tag: str = "",
    **keywords: Any,
) -> Sync:
    """The other keywords are the fields of `SyncSettings`, and those of `prepare`."""
    settings = SyncSettings.of(checked_timeout(timeout), keywords)
    return Sync(
        lambda control: describe_weights(control, source, source_preset, config, ignore),
        servers,
        lambda server: over_http(server, api_key, settings.timeout) if isinstance(server, str) else of_engine(server),
        settings,
        group,
        tag,
    )
