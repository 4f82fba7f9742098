"""A server with vLLM's routes, its engine core and its rules for them. The plug-in in it is the real one."""

import contextlib
import json
import queue
import threading
import time
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import torch

from affinec.cluster.threads import in_thread
from affinec.integrations.vllm.scheduler import CoreScheduler, hook_engine_core
from affinec.sync.worker import Worker
from tests.sync.mock_model import MockEngine

CoreScheduler._wake_loop = lambda self: self._core.input_queue.put(lambda: None)


class MockWorker:
    def __init__(self, engine):
        self.engine, self.worker, self.updating = engine, Worker(engine), False
        self.weight_transfer_engine = self

    def handle(self, _, request):
        return self.worker.handle(request)

    def start_weight_update(self):
        assert not self.updating
        self.updating = True

    def update_weights(self, update_info):
        assert self.updating
        self.worker.handle(update_info)

    def finish_weight_update(self):
        assert self.updating
        self.updating = False

    def weights(self):
        return self.engine.models[0].as_loaded()

    def held(self):
        return [*self.weights().values(), torch.tensor([-1.0, -2.0] * self.engine.models[0].reloading)]

    def run(self, method, args, kwargs):
        return method(self, *args, **kwargs) if callable(method) else getattr(self, method)(*args, **kwargs)


class MockExecutor:
    def __init__(self, workers):
        self.workers, self.sleeping_tags = workers, set()

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        calls = [in_thread(lambda each=each: each.run(method, args, kwargs or {}), "worker") for each in self.workers]
        return [call.result() for call in calls]


class MockCore:
    """All of its methods run on its loop. A request lasts until it is ended or aborted."""

    def __init__(self, workers, backend):
        self.vllm_config = SimpleNamespace(weight_transfer_config=backend and SimpleNamespace(backend=backend))
        self.model_executor, self.input_queue, self._idle_state_callbacks = MockExecutor(workers), queue.Queue(), []
        self.pause_mode, self.pauses, self.version, self.requests, self.aborted = None, [], "default", 0, 0
        self.cache_is_stale = False
        threading.Thread(target=self._loop, daemon=True).start()

    def _loop(self):
        while job := self.input_queue.get():
            self._process_input_queue()
            job()
            while self._idle_state_callbacks and (not self.requests or self.pause_mode == "keep"):
                self._idle_state_callbacks.pop()(self)

    def _process_input_queue(self):
        """vLLM calls it before each step."""

    def call(self, function, *args, **kwargs):
        done = Future()

        def job():
            try:
                done.set_result(function(*args, **kwargs))
            except Exception as error:
                done.set_exception(error)

        self.input_queue.put(job)
        return result.result() if isinstance(result := done.result(), Future) else result

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        return self.model_executor.collective_rpc(method, timeout, args, kwargs)

    def preprocess_add_request(self):
        pass

    def generate(self):
        """The weights that it answers from, and the version that it reports."""
        self.preprocess_add_request()
        assert not self.pause_mode, "it is paused"
        parts = self.collective_rpc("weights")
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}, self.version

    def pause_scheduler(self, mode, clear_cache):
        if not self.pause_mode:
            self.pauses.append([time.monotonic(), None])
        self.pause_mode = mode
        if mode == "abort":
            self.requests, self.aborted = 0, self.aborted + self.requests
        drained = Future()
        self._idle_state_callbacks.append(lambda _: drained.set_result(None))
        return drained

    def resume_scheduler(self):
        self.pause_mode, self.pauses[-1][1] = None, time.monotonic()

    def is_scheduler_paused(self):
        return bool(self.pause_mode)

    def reset_prefix_cache(self, reset_running_requests, reset_connector):
        self.cache_is_stale = False
        return True

    def reset_encoder_cache(self):
        pass

    def get_weight_version(self):
        return self.version

    def set_weight_version(self, version):
        self.version = version


hook_engine_core(MockCore)


class MockServer:
    def __init__(self, shapes, workers=1, *, backend="affinec", key=None, lacks=(), host=MockWorker, **model):
        self.backend, self.key, self.lacks = backend, key, lacks
        self.engines = [MockEngine(shapes, rank, workers, **model) for rank in range(workers)]
        self.models = [engine.models[0] for engine in self.engines]
        self.workers = list(map(host, self.engines))
        self.core = MockCore(self.workers, backend)
        self.calls, self.hooks = [], {}  # a hook runs first in a call of its route or request, and may raise
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.mock, self._http.block_on_close = self, False
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    paused = property(lambda self: self.core.is_scheduler_paused())
    version = property(lambda self: self.core.version)
    sessions = property(lambda self: [each.worker._session for each in self.workers])

    def weights(self):
        return self.core.call(self.core.generate)[0]

    def set_requests(self, count):
        self.core.call(setattr, self.core, "requests", count)

    def collective_rpc(self, method, kwargs):
        """So it is also an engine in this process."""
        return self.core.call(self.core.collective_rpc, method, kwargs=kwargs)

    def stop(self):
        self._http.shutdown()
        self._http.server_close()
        self.forget_trainer()

    def forget_trainer(self):
        for each in self.workers:
            each.worker.shutdown()

    def answer(self, route, body):
        self.calls.append((route, body))
        self.hooks.get((body or {}).get("init_info", {}).get("do", route), lambda: None)()
        if route == "/server_info":
            return {"vllm_config": {"weight_transfer_config": self.backend and {"backend": self.backend}}}
        if route == "/generate":
            weights, version = self.core.call(self.core.generate)
            return {"values": _distinct(weights.values()), "version": version}
        if route == "/values":  # whether it answers or not. Weights that are not yet repacked count as two
            held = self.core.call(self.core.collective_rpc, "held")
            return {"values": _distinct(each for part in held for each in part), "version": self.version}
        if "weight" in route:
            self.collective_rpc(route[1:], body)
        return {}


def _distinct(tensors):
    return torch.cat([each.flatten() for each in tensors]).nan_to_num(-1).unique().tolist()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock, route = self.server.mock, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            if mock.key and self.headers["Authorization"] != f"Bearer {mock.key}":
                status, answer = 401, {"error": "Unauthorized"}
            elif route in mock.lacks:
                status, answer = 404, {"detail": "Not Found"}
            else:
                status, answer = 200, mock.answer(route, body)
        except Exception as error:  # a careless server, which repeats what it was sent
            status, answer = 500, {"error": {"message": f"{error} in {body} with {self.headers['Authorization']}"}}
        with contextlib.suppress(ConnectionError):  # the trainer has gone
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
