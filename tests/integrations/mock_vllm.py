"""A server with vLLM's routes and its rules for them. Its workers are threads, and run the plug-in's real receiver."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from affinec.cluster.threads import in_thread
from affinec.integrations.vllm.needs import CopyDestination, ModelFacts, Needs
from affinec.integrations.vllm.receiver import Receiver, WorkerPlace
from affinec.ir.dtypes import as_dtype


class MockModel:
    """Each worker has its share of every tensor's rows, and keeps them upside down except during a reload.

    The loader negates the tensors whose names end in one of `whole`, so those are no plain copies.
    """

    device = torch.device("cpu")

    def __init__(self, shapes, rank, size, whole=(), why_no_plan="", ties_head=False, storage=(), config=()):
        self.storage, self.config = dict(storage), dict(config)
        self.rank, self.size, self.whole, self.why_no_plan, self.ties_head = rank, size, whole, why_no_plan, ties_head
        self.parameters = {name: torch.zeros(shape[0] // size, *shape[1:]) for name, shape in shapes.items()}
        self.reloading, self.reloads, self.surveys = False, 0, 0
        self.on_reload = self.on_load = lambda: None
        self.loads = []

    def facts(self):
        return ModelFacts({}, self.storage, self.config)

    def survey(self, tensors):
        self.surveys += 1
        if missing := self.parameters.keys() - tensors.keys():
            return Needs.refused(f"no tensor of the trainer's fills `{min(missing)}`")
        whole = [name for name in self.parameters if self.why_no_plan or name.endswith(self.whole)]
        destinations = {}
        for name, parameter in self.parameters.items():
            start, shape = (self.rank * len(parameter), *[0] * (parameter.ndim - 1)), tuple(parameter.shape)
            if name not in whole:
                destinations[name] = CopyDestination(name, start, shape, as_dtype(parameter.dtype), shape)
        reads = {name: [(self.rank * each.numel(), each.numel())] for name, each in self.parameters.items()}
        self._direct = list(destinations)
        return Needs(destinations, whole, reads, self.why_no_plan, self.ties_head)

    def destinations(self):
        return {name: self.parameters[name] for name in self._direct}

    def start_reload(self):
        self.reloading = True
        self.reloads += 1
        for parameter in self.parameters.values():
            parameter.fill_(torch.nan)
        self.on_reload()

    def load_whole(self, tensors):
        assert self.reloading
        self.on_load()
        self.loads.append(dict(tensors))  # kept until the end, as a layerwise reload may

    def finish_reload(self):
        for name, tensor in (item for load in self.loads for item in load.items()):
            self.parameters[name].copy_(tensor.chunk(self.size)[self.rank] * (-1 if name.endswith(self.whole) else 1))
        self.last_loads, self.loads, self.reloading = self.loads, [], False
        self.parameters = {name: parameter.flip(0) for name, parameter in self.parameters.items()}  # in new memory


class MockServer:
    def __init__(self, shapes, workers=1, *, release="0.35.0", backend="affinec", key=None, lacks=(), **model):
        self.release, self.backend, self.key, self.lacks = release, backend, key, lacks
        self.models = [MockModel(shapes, rank, workers, **model) for rank in range(workers)]
        self.receivers = [Receiver(each, WorkerPlace(0, each.rank, workers)) for each in self.models]
        self.paused, self.updating, self.version = False, False, "default"
        self.calls, self.hooks = [], {}  # a hook runs first in a call of its route, and may raise
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.mock, self._http.block_on_close = self, False
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def weights(self):
        """What it would answer from, as whole tensors of a checkpoint."""
        assert not any(model.reloading for model in self.models)
        first = self.models[0]
        return {
            name: torch.cat([model.parameters[name].flip(0) for model in self.models])
            * (-1 if name.endswith(first.whole) else 1)
            for name in first.parameters
        }

    def stop(self):
        self._http.shutdown()
        self._http.server_close()
        self.forget_trainer()

    def forget_trainer(self):
        for receiver in self.receivers:
            receiver.leave()

    def _on_workers(self, call):
        for future in [in_thread(lambda each=each: call(each), "worker") for each in self.receivers]:
            future.result()

    def answer(self, route, body):
        self.calls.append((route, body))
        self.hooks.get(route, lambda: None)()
        match route:
            case "/version":
                return {"version": self.release}
            case "/get_world_size":
                return {"world_size": len(self.models)}
            case "/server_info":
                transfer = self.backend and {"backend": self.backend}
                return {"vllm_config": {"weight_transfer_config": transfer, "instance_id": str(id(self))}}
            case "/weight_info":
                return {"weight_version": self.version}
            case "/pause" | "/resume":
                self.paused = route == "/pause"
            case "/init_weight_transfer_engine":
                assert self.backend, "Weight transfer not configured."
                assert self.backend == "affinec", "Invalid init_info for NCCLWeightTransferEngine"
                self._on_workers(lambda worker: worker.init(body["init_info"]))
            case "/start_weight_update":
                assert self.paused and not self.updating
                self.updating = True
                self._on_workers(Receiver.start)
            case "/update_weights":
                assert self.updating
                self._on_workers(lambda worker: worker.update(*body["update_info"].values()))
            case "/finish_weight_update":
                self.updating = False
                self._on_workers(Receiver.finish)
                self.version = body["weight_version"]
        return {}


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
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
