"""Puts a supervisor into SGLang's tokenizer manager, where requests come in. It runs on threads beside the loop."""

import asyncio
import json
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future, wait
from typing import Any

from affinec.cluster.control import first_line
from affinec.errors import TransferError
from affinec.integrations.sglang import HANDLER
from affinec.sync.protocol import Request, as_refusal
from affinec.sync.supervisor import Supervisor

_LOOK_EVERY = 0.005


async def around_plugin_route(original: Any, manager: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput

    if call.handler != HANDLER:
        return await original(manager, call, *args, **kwargs)
    return PluginWeightUpdateReqOutput(**await _supervise(manager, call.payload))


async def around_collective_rpc(original: Any, manager: Any, call: Any) -> Any:
    """An `Engine` has no method for the route above."""
    from sglang.srt.managers.io_struct import RpcReqOutput

    if call.method != HANDLER:
        return await original(manager, call)
    return RpcReqOutput(**await _supervise(manager, call.parameters["request"]))


async def _supervise(manager: Any, request: Request) -> dict[str, Any]:
    try:
        if "affinec_supervisor" not in vars(manager):
            manager.affinec_supervisor = Supervisor(ManagerScheduler(manager))
        if drained := await asyncio.to_thread(manager.affinec_supervisor.handle, request):
            await asyncio.shield(asyncio.wrap_future(drained))
    except Exception as error:
        return {"success": False, "message": first_line(error)}
    return {"success": True, "message": ""}


class ManagerScheduler:
    """`affinec.sync.supervisor.Scheduler` documents the methods."""

    def __init__(self, manager: Any) -> None:
        for option in ("dp_size", "tokenizer_worker_num"):
            if getattr(manager.server_args, option) > 1:
                flag = "--" + option.replace("_", "-")
                problem = f"has {flag} above 1, where SGLang's hook does not reach all of it"
                raise as_refusal(TransferError(problem, help="start several servers, and give the sync each URL"))
        manager.auto_create_handle_loop()
        self._manager, self._loop = manager, asyncio.get_running_loop()
        self._draining: list[Future[Any]] = []

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _reply_to(self, request: Request) -> dict[str, Any]:
        from sglang.srt.managers.io_struct import PluginWeightUpdateReqInput

        call = PluginWeightUpdateReqInput(handler=HANDLER, payload=request)
        (reply, *_) = self._start(self._manager.plugin_weight_update_communicator(call)).result()
        if not reply.success:
            raise TransferError(f"has workers without affinec's plug-in: {reply.message}", help="see its log")
        return json.loads(reply.message)

    def ask_workers(self, request: Request) -> list[dict[str, Any]]:
        """Under pipeline parallelism only the first stage answers, and the others then get the request in turn."""
        return self._reply_to(request)["answers"]

    def is_paused(self) -> bool:
        return self._manager.is_pause

    def sleeping(self) -> Collection[str]:
        return self._reply_to({"do": "status"})["sleeping"]

    def pause(self, mode: str) -> Future[Any]:
        self._start(self._hold_new_requests()).result()
        self._draining.append(self._start(self._drain(mode)))
        return self._draining[-1]

    async def _hold_new_requests(self) -> None:
        async with self._manager.is_pause_cond:
            self._manager.is_pause = True

    async def _drain(self, mode: str) -> None:
        """SGLang has no mode that waits. Each request that is under way holds the lock."""
        from sglang.srt.managers.io_struct import PauseGenerationReqInput

        while mode != "keep" and await self._manager.model_update_lock.is_locked():
            if mode == "abort":
                self._manager.abort_request(abort_all=True)
            await asyncio.sleep(_LOOK_EVERY)
        await self._manager.pause_generation(PauseGenerationReqInput(mode="retract"))

    def resume(self) -> None:
        from sglang.srt.managers.io_struct import ContinueGenerationReqInput

        wait(self._draining)  # or one could pause it again
        self._draining = []
        self._start(self._manager.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))).result()

    def version(self) -> str:
        return str(self._manager.config_value("weight_version"))

    def publish(self, version: str) -> None:
        """The workers have emptied their caches."""
        self._manager._update_weight_version_if_provided(version)

    def when_drained(self, function: Callable[[], None]) -> None:
        wait(self._draining)
        function()
