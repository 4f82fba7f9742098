"""Puts a supervisor into vLLM's engine core.

Every way to an engine passes its core's `collective_rpc`: the HTTP routes, `LLM`, `AsyncLLM` and Ray's actors. So all
of them pause, forget their caches and take their version in the same way. Every vLLM process imports this module, which
therefore imports no more of affinec until a trainer comes.
"""

import functools
import inspect
import logging
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from affinec.errors import TransferError
from affinec.integrations.vllm import BACKEND

PLUGIN_HELP = (
    "install affinec where vLLM is, and start the server with "
    f"""--weight-transfer-config '{{"backend": "{BACKEND}"}}'"""
)
LACKS_PLUGIN = "does not run affinec's plug-in"

_ROUTES = ("init_weight_transfer_engine", "start_weight_update", "update_weights", "finish_weight_update")
_CORE_METHODS = (
    "pause_scheduler",
    "resume_scheduler",
    "is_scheduler_paused",
    "reset_prefix_cache",
    "reset_encoder_cache",
)
_LOOP_MEMBERS = ("_idle_state_callbacks", "_process_input_queue")


def lacking(what: str) -> TransferError:
    return TransferError(f"runs a vLLM that lacks `{what}`", help="use a release that docs/vllm.md lists")


def hook_engine_core(core_class: Any) -> None:
    if hasattr(core_class, "affinec_scheduler"):
        return
    collective_rpc, preprocess = core_class.collective_rpc, core_class.preprocess_add_request

    @functools.wraps(collective_rpc)
    def supervised_rpc(core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        request = next(iter([*args, *(kwargs or {}).values()]), None) if method in _ROUTES else None
        if core.affinec_scheduler is None and isinstance(request, dict) and "protocols" in request:
            core.affinec_scheduler = CoreScheduler(core)
        if core.affinec_scheduler is None or method not in _ROUTES:
            return collective_rpc(core, method, timeout, args, kwargs)
        return core.affinec_scheduler.route(method, request)

    @functools.wraps(preprocess)
    def guarded_preprocess(core: Any, *args: Any, **kwargs: Any) -> Any:
        """A request would wait for good, or meet no pause at all. A 503 is kinder, where vLLM has one."""
        scheduler = core.affinec_scheduler
        if scheduler and scheduler.supervisor.is_mixed and not getattr(core, "reject_new_requests", False):
            raise RuntimeError("affinec: the weights are mixed, as an update broke off")
        return preprocess(core, *args, **kwargs)

    core_class.affinec_scheduler = None
    core_class.collective_rpc, core_class.preprocess_add_request = supervised_rpc, guarded_preprocess


def log_with_vllm() -> None:
    """So that affinec's lines show in the server's log."""
    logging.getLogger("affinec.server").parent = logging.getLogger("vllm")


def _ask_worker(worker: Any, request: dict[str, Any]) -> dict[str, Any]:
    return worker.weight_transfer_engine.handle(worker, request)


def _preceded(method: Callable[..., Any], first: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        first()
        return method(*args, **kwargs)

    return both


class CoreScheduler:
    """`affinec.sync.supervisor.Scheduler` documents the methods."""

    def __init__(self, core: Any) -> None:
        from affinec.sync.protocol import as_refusal
        from affinec.sync.supervisor import Supervisor

        if getattr(core.vllm_config.weight_transfer_config, "backend", None) != BACKEND:
            raise as_refusal(TransferError(LACKS_PLUGIN, help=PLUGIN_HELP))
        self._core, self._executor = core, core.model_executor
        # Without a loop of its own, a core works only within its user's calls. So there is nothing to pause.
        self._has_loop = hasattr(core, "input_queue")
        needed = [(core, name) for name in _CORE_METHODS] + [(self._executor, "sleeping_tags")]
        for owner, name in needed + [(core, name) for name in _LOOP_MEMBERS if self._has_loop]:
            if not hasattr(owner, name):
                raise as_refusal(lacking(f"{type(owner).__name__}.{name}"))
        self._is_updating = False  # vLLM has had a start and no finish, and would refuse another start
        self.supervisor = Supervisor(self)
        self._is_paused_by_user = False  # during a pause of the trainer's
        self._waiting = deque[Callable[[], None]]()  # for the loop to call
        self._pause, self._resume = core.pause_scheduler, core.resume_scheduler
        core.pause_scheduler = _preceded(self._pause, functools.partial(setattr, self, "_is_paused_by_user", True))
        core.resume_scheduler = _preceded(self._resume, self._before_users_resume)
        if self._has_loop:
            core._process_input_queue = _preceded(core._process_input_queue, self._call_waiting)
        log_with_vllm()

    def _before_users_resume(self) -> None:
        self._is_paused_by_user = False
        self.supervisor.refuse_to_resume_if_mixed()

    def route(self, method: str, request: Any) -> Any:
        if method == "start_weight_update":
            return None  # vLLM's start waits for the request, which the supervisor may refuse
        if method == "finish_weight_update":
            with self.supervisor.lock:
                return self._finish_update()
        return self.supervisor.handle(request if isinstance(request, dict) else {})

    def _start_update(self) -> None:
        if not self._is_updating:
            self._executor.collective_rpc(_start_weight_update)
            self._is_updating = True

    def _finish_update(self) -> None:
        """It refreshes a draft and resets LoRA. While the weights are mixed, vLLM too should know that they are."""
        if self._is_updating and not self.supervisor.is_mixed:
            self._is_updating = False
            self._executor.collective_rpc("finish_weight_update")

    def ask_workers(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        if request["do"] == "update":
            self._start_update()
            self._executor.collective_rpc("update_weights", kwargs={"update_info": request})
            return []
        if request["do"] == "resume":
            self._finish_update()
        return self._executor.collective_rpc(_ask_worker, args=(request,))

    def is_paused(self) -> bool:
        return self._core.is_scheduler_paused()

    def sleeping(self) -> Collection[str]:
        return self._executor.sleeping_tags

    def pause(self, mode: str) -> Future[Any] | None:
        core = self._core
        if not self._has_loop:
            return None
        # An empty KV cache can be lent to the update. But the cache of images has a twin in the front end, and the
        # earlier releases cannot clear one without the other.
        can_clear = "reset_mm_cache" in inspect.signature(self._pause).parameters
        self._is_paused_by_user &= self.is_paused()
        drained = self._pause(mode, **({"reset_mm_cache": False} if can_clear else {"clear_cache": False}))
        if hasattr(core, "reject_new_requests"):
            core.reject_new_requests = mode != "keep"
        return drained

    def resume(self) -> None:
        if self._has_loop and not self._is_paused_by_user and not self.sleeping():
            self._resume()

    def version(self) -> str | None:
        return self._core.get_weight_version() if hasattr(self._core, "get_weight_version") else None

    def publish(self, version: str) -> None:
        if not self._core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise TransferError("could not empty its prefix cache", help="see its log")
        self._core.reset_encoder_cache()
        if hasattr(self._core, "set_weight_version"):
            self._core.set_weight_version(version)

    def soon(self, function: Callable[[], None]) -> None:
        self._waiting.append(function)
        self.when_drained(self._call_waiting)  # an idle loop does not come round

    def _call_waiting(self) -> None:
        """Data-parallel engines cannot resume while they still agree on a pause."""
        while self._waiting and not getattr(self._core, "pending_pause", False):
            self._waiting.popleft()()

    def when_drained(self, function: Callable[[], None]) -> None:
        if not self._has_loop:
            return function()
        # vLLM takes them from the end, and a pause that is waiting there must be completed first.
        self._core._idle_state_callbacks.insert(0, lambda _: function())
        self._wake_loop()

    def _wake_loop(self) -> None:
        from vllm.v1.engine import EngineCoreRequestType

        self._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))


def _start_weight_update(worker: Any) -> None:
    """vLLM 0.24 would begin a reload of its own here."""
    takes_format = "is_checkpoint_format" in inspect.signature(worker.start_weight_update).parameters
    worker.start_weight_update(**({"is_checkpoint_format": False} if takes_format else {}))
