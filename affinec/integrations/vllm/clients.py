"""The ways to a vLLM engine. All end in the four calls of its weight-transfer API."""

import asyncio
import re
from typing import Any

from affinec.errors import AffinecError, TransferError
from affinec.integrations.vllm import BACKEND
from affinec.integrations.vllm.scheduler import LACKS_PLUGIN, PLUGIN_HELP
from affinec.sync.clients import Client, HttpError, HttpRoutes, call_method, is_actor, refuse_to_block
from affinec.sync.protocol import Request


class _FourCalls(Client):
    def __init__(self, name: str) -> None:
        self._name = name

    def _call(self, method: str, **arguments: Request) -> None:
        raise NotImplementedError

    def send(self, request: Request) -> None:
        try:
            self._call("init_weight_transfer_engine", init_info=request)
        except Exception as error:
            if re.search("not configured|Invalid init_info", str(error)):
                raise self._lacks_plugin() from None
            raise

    def update(self, request: Request) -> None:
        self._call("start_weight_update")
        self._call("update_weights", update_info=request)
        self._call("finish_weight_update")

    def _lacks_plugin(self) -> TransferError:
        return TransferError(f"{self._name} {LACKS_PLUGIN}", help=PLUGIN_HELP)


class VllmOverHttp(_FourCalls):
    """A `vllm serve`."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        super().__init__(url)
        self._routes = HttpRoutes(url, api_key, timeout)
        self.host = self._routes.host

    def _call(self, method: str, **arguments: Request) -> None:
        self._routes.post(f"/{method}", arguments, next(iter(arguments.values()), {"do": method}))

    def _require(self, route: str, problem: str, help: str) -> None:
        try:
            self._routes.call("GET", route)
        except HttpError as error:
            if error.status not in (200, 404, 405):
                raise
            raise TransferError(f"{self._name} {problem}", help=help) from None

    def check(self) -> None:
        self._require("/version", "is no vLLM server", "give the URL at which /version answers, or use connect_sglang")
        if self._routes.has_key:
            self._routes.call("GET", "/v1/models")  # vLLM checks a key only under /v1
        self._require("/get_world_size", "lacks vLLM's development routes", "start it with VLLM_SERVER_DEV_MODE=1")
        try:
            config = self._routes.call("GET", "/server_info?config_format=json")["vllm_config"]
        except HttpError:
            return  # the route also lists the machine's packages, which may fail. The first request tells as much
        # Asked first, because workers that raise leave vLLM confused: see affinec/sync/worker.py.
        if (config.get("weight_transfer_config") or {}).get("backend") != BACKEND:
            raise self._lacks_plugin()


class VllmObject(_FourCalls):
    """An `LLM`, an `AsyncLLM`, or a Ray actor that has their `collective_rpc`."""

    def __init__(self, engine: Any) -> None:
        if not hasattr(engine, "collective_rpc") or hasattr(engine, "tokenizer_manager"):
            message = f"a server must be a URL, an LLM, an AsyncLLM or an actor, not a {type(engine).__name__}"
            raise AffinecError(message, help="SGLang's engines go to connect_sglang")
        super().__init__("the engine" if is_actor(engine) else f"the {type(engine).__name__}")
        self._engine, self.host = engine, "" if is_actor(engine) else "127.0.0.1"

    @property
    def _loop(self) -> asyncio.AbstractEventLoop | None:
        """That of an `AsyncLLM`."""
        if is_actor(self._engine) or not hasattr(self._engine, "output_handler"):
            return None
        if self._engine.output_handler is None:
            raise AffinecError("the AsyncLLM has no event loop yet", help="make it inside the loop that will use it")
        return self._engine.output_handler.get_loop()

    @property
    def runs_with_its_user(self) -> bool:
        return not is_actor(self._engine) and not (self._loop and self._loop.is_running())

    def check_thread(self) -> None:
        refuse_to_block(self._loop)

    def _call(self, method: str, **arguments: Request) -> None:
        call_method(self._engine.collective_rpc, self._loop, method, kwargs=arguments)


class VllmSyncClient(_FourCalls):
    """Anything with the four methods of vLLM's `VLLMWeightSyncClient`."""

    def __init__(self, client: Any) -> None:
        super().__init__("the server")
        self._client = client

    @property
    def runs_with_its_user(self) -> bool:
        return hasattr(self._client, "llm_engine")

    def _call(self, method: str, **arguments: Request) -> None:
        # An `LLM` has the four methods too, and wants each argument in a dict.
        getattr(self._client, method)(*([arguments] if arguments and self.runs_with_its_user else arguments.values()))
