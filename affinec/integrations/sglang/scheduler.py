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

_POLL_SECONDS = 0.005
_LOOK_FOR_SHUTDOWN_EVERY = 0.1

_SEVERAL_FRONTS = "where SGLang's hook does not reach all of it", "start several servers, and give the sync each URL"
_MOVING_EXPERTS = "which moves experts away from where a sync has found them", "start it without that"
_OUTSIDE_CACHE = "whose KV cache outside the server would be stale after an update", "start it without that"
_REFUSED_OPTIONS = {
    **dict.fromkeys(("dp_size", "tokenizer_worker_num"), _SEVERAL_FRONTS),
    **dict.fromkeys(("enable_eplb", "elastic_ep_backend", "enable_paged_experts"), _MOVING_EXPERTS),
    **dict.fromkeys(
        ("hicache_storage_backend", "enable_lmcache", "enable_unified_cache_external_linker"), _OUTSIDE_CACHE
    ),
}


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
    return RpcReqOutput(**await _supervise(manager, json.loads(call.parameters["request"])))


async def around_pause(original: Any, manager: Any, call: Any) -> None:
    if (scheduler := _scheduler_of(manager)) and call is not scheduler.own_pause:
        scheduler.is_paused_by_user = True
    await original(manager, call)


async def around_continue(original: Any, manager: Any, call: Any) -> None:
    """Its user cannot open the server in mid-update, nor with mixed weights, on which a request would end it."""
    if (scheduler := _scheduler_of(manager)) and call is not scheduler.own_continue:
        while scheduler.supervisor.is_held and not scheduler.supervisor.is_mixed:
            await asyncio.sleep(_POLL_SECONDS)
        scheduler.is_paused_by_user = False
        scheduler.supervisor.refuse_to_resume_if_mixed()
    await original(manager, call)


def _scheduler_of(manager: Any) -> "ManagerScheduler | None":
    return vars(manager).get("affinec_scheduler")


async def _supervise(manager: Any, request: Request) -> dict[str, Any]:
    try:
        scheduler = manager.affinec_scheduler = _scheduler_of(manager) or ManagerScheduler(manager)
        if drained := await asyncio.to_thread(scheduler.supervisor.handle, request):
            await asyncio.shield(asyncio.wrap_future(drained))
    except Exception as error:
        return {"success": False, "message": first_line(error)}
    return {"success": True, "message": ""}


def _refuse_options(manager: Any) -> None:
    for option, (reason, help) in _REFUSED_OPTIONS.items():
        value = manager.config_value(option)
        is_count = type(value) is int
        if value > 1 if is_count else value:
            raise as_refusal(TransferError(f"has --{option.replace('_', '-')}, {reason}", help=help))


class ManagerScheduler:
    """`affinec.sync.supervisor.Scheduler` documents the methods."""

    def __init__(self, manager: Any) -> None:
        from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput

        _refuse_options(manager)
        manager.auto_create_handle_loop()
        self._manager, self._loop = manager, asyncio.get_running_loop()
        self._draining: list[Future[Any]] = []
        self._stages_differ = False  # on the last update. The weights are then mixed, whatever the first stage says
        # The hooks know these two by their identity, and take any other for the user's.
        self.own_pause = PauseGenerationReqInput(mode="retract")
        self.own_continue = ContinueGenerationReqInput(torch_empty_cache=False)
        self.is_paused_by_user = False
        self.supervisor = Supervisor(self)

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._unless_shut_down(coroutine), self._loop)

    async def _unless_shut_down(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Workers that were ended never answer, and a thread that waited on would keep this process from exiting."""
        task = asyncio.ensure_future(coroutine)
        while not self._is_shut_down():
            await asyncio.wait([task], timeout=_LOOK_FOR_SHUTDOWN_EVERY)
            if task.done():
                return task.result()
        task.cancel()
        raise TransferError("has been shut down", help="start another")

    def _is_shut_down(self) -> bool:
        """SGLang stops its watchdog before it ends the workers, which may still look alive when `shutdown` returns."""
        watchdog = self._manager._subprocess_watchdog
        return watchdog is not None and watchdog._stop_event.is_set()

    def ask_workers(self, request: Request) -> list[dict[str, Any]]:
        """Under pipeline parallelism only the first stage answers, and the others then get the request in turn."""
        from sglang.srt.managers.io_struct import PluginWeightUpdateReqInput

        call, answers = PluginWeightUpdateReqInput(handler=HANDLER, payload=request), []
        updates_stages = request["do"] == "update" and self._manager.config_value("pp_size") > 1
        self._stages_differ |= updates_stages  # until all are known to agree, since the calls below may raise
        for reply in self._start(self._manager.plugin_weight_update_communicator(call)).result():
            if not reply.success:
                raise TransferError(f"has workers without affinec's plug-in: {reply.message}", help="see its log")
            answers += json.loads(reply.message)
        if updates_stages:
            self._stages_differ = not self._all_stages_hold(answers[0]["last_update"])
        return [answer | {"last_update": None} for answer in answers] if self._stages_differ else answers

    def _all_stages_hold(self, update: list[str] | None) -> bool:
        """SGLang collects this verdict from all stages, but can do so only while no request runs."""
        from sglang.srt.managers.io_struct import RpcReqInput

        call = RpcReqInput(method=HANDLER, parameters={"update": json.dumps(update)})
        return all(reply.success for reply in self._start(self._manager.rpc_communicator(call)).result())

    def is_paused(self) -> bool:
        return self._manager.is_pause

    def sleeping(self) -> Collection[str]:
        return self.ask_workers({"do": "status"})[0]["sleeping"]

    def pause(self, mode: str) -> Future[Any]:
        self._start(self._hold_new_requests()).result()
        # While its KV cache sleeps it may hold requests, and none of them would end.
        holds_requests = self.ask_workers({"do": "status"})[0]["holds_requests"]
        self._draining.append(self._start(self._drain("keep" if holds_requests else mode)))
        return self._draining[-1]

    async def _hold_new_requests(self) -> None:
        async with self._manager.is_pause_cond:
            self._manager.is_pause = True

    async def _drain(self, mode: str) -> None:
        """SGLang has no mode that waits. Each request that is under way holds the lock."""
        while mode != "keep" and await self._must_wait():
            if mode == "abort":
                self._manager.abort_request(abort_all=True)
            await asyncio.sleep(_POLL_SECONDS)
        await self._manager.pause_generation(self.own_pause)

    async def _must_wait(self) -> bool:
        is_wanted = self.supervisor.is_held and not self.is_paused_by_user
        return is_wanted and await self._manager.model_update_lock.is_locked()

    def resume(self) -> None:
        wait(self._draining)  # or one could pause it again
        self._draining = []
        if not self.is_paused_by_user:
            self._start(self._manager.continue_generation(self.own_continue)).result()

    def version(self) -> str:
        return str(self._manager.config_value("weight_version"))

    def publish(self, version: str) -> None:
        """The workers have emptied their caches."""
        if self._manager.mm_processor:
            self._manager.mm_processor.clear_preprocess_cache()
        self._manager._update_weight_version_if_provided(version)

    def soon(self, function: Callable[[], None]) -> None:
        if not self._is_shut_down():
            function()

    def when_drained(self, function: Callable[[], None]) -> None:
        wait(self._draining)
        function()
