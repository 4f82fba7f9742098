"""`connect_sglang`, and the ways to an SGLang engine."""

import asyncio
import json
from typing import Any

from affinec.errors import AffinecError, TransferError
from affinec.integrations.sglang import HANDLER, SWITCH
from affinec.layouts.dtensor.live_state import Weights
from affinec.sync.clients import Client, HttpError, HttpRoutes, call_method, is_actor, refuse_to_block
from affinec.sync.connect import connect_servers
from affinec.sync.protocol import Request, refusal_in, request
from affinec.sync.sync import Sync

_NO_HANDLER = 400, 404, 500
"""SGLang's answers without the plug-in, without the route, and with data parallelism but no plug-in."""


def _lacks_plugin(server: str) -> TransferError:
    help = f"install affinec where SGLang 1.0 or later is, and set {SWITCH}=1 before it starts. Or see its log"
    return TransferError(f"{server} does not run affinec's plug-in", help=help)


class SglangOverHttp(Client):
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self._routes = HttpRoutes(url, api_key, timeout)
        self.host = self._routes.host

    def check(self) -> None:
        try:
            self.send(request("status", ""))
        except HttpError as error:
            if error.status in _NO_HANDLER:
                raise _lacks_plugin(self._routes.url) from None
            if error.status not in (401, 403):
                raise
            help = "start the server with --admin-api-key, and pass that key as api_key="
            raise TransferError(f"{error.message}, or was started without an admin key", help=help) from None

    def send(self, request: Request) -> None:
        self._routes.post("/plugin_weight_update", {"handler": HANDLER, "payload": request}, request)


class SglangObject(Client):
    """An `sglang.Engine`, or a Ray actor that has its `collective_rpc`."""

    def __init__(self, engine: Any) -> None:
        if not hasattr(engine, "collective_rpc"):
            raise AffinecError(f"a server must be a URL, an Engine or an actor, not a {type(engine).__name__}")
        self._engine, self.host = engine, "" if is_actor(engine) else "127.0.0.1"
        self._loop: asyncio.AbstractEventLoop | None = None if is_actor(engine) else engine.loop

    @property
    def runs_with_its_user(self) -> bool:
        return self._loop is not None and not self._loop.is_running()

    def check_thread(self) -> None:
        refuse_to_block(self._loop)

    def check(self) -> None:
        try:
            self.send(request("status", ""))
        except RuntimeError as error:
            raise refusal_in(str(error), "the engine") or _lacks_plugin("the engine") from None

    def send(self, request: Request) -> None:
        text = json.dumps(request)  # a call's parameters must be scalars
        if self._loop is None:
            call_method(self._engine.collective_rpc, None, HANDLER, request=text)
            return
        from sglang.srt.managers.io_struct import RpcReqInput

        # The engine's own method would run the loop, which its user may be running already.
        call = RpcReqInput(method=HANDLER, parameters={"request": text})
        reply = call_method(self._engine.tokenizer_manager.collective_rpc, self._loop, call)
        if not reply.success:
            raise RuntimeError(reply.message)


def connect_sglang(source: Weights, servers: Any, **keywords: Any) -> Sync:
    """Connects a trainer to SGLang servers. Every process of the group calls it. No weight moves until `run`.

    `source` is any that `prepare_state_dicts` takes. A server is a URL, an `Engine` or a Ray actor of one.
    docs/sync.md has the keywords.
    """
    return connect_servers(SglangOverHttp, SglangObject, source, servers, **keywords)
