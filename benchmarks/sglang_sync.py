"""Times a steady sync of SmolLM2 from FSDP2 into a real SGLang server, beside its `update_weights_from_distributed`.

    make test-sglang        # sets up the environment
    .venv-sglang/bin/python benchmarks/sglang_sync.py

Both sides pause the same server, update it, empty its cache and resume it, all over HTTP. It downloads 270 MB.
"""

import tempfile
from concurrent.futures import Future
from functools import partial

import torch
import torch.distributed as dist
from common import duration, medians, print_table
from vllm_sync import BUCKET_ELEMENTS, buckets, download, filled, gather, scale, sharded_model

import affinec
from affinec.cluster.launch import launch
from affinec.cluster.threads import in_thread
from tests.ports import free_port
from tests.sglang.server import KEY, SglangServer, call


class DistributedSync:
    """SGLang's own way, in its quickest form: flattened buckets, and one flush of the cache."""

    def __init__(self, model: torch.nn.Module, url: str) -> None:
        from sglang.srt.utils import init_custom_process_group

        self.parameters, self.call, self.first = dict(model.named_parameters()), partial(call, url), not dist.get_rank()
        self.shapes = {name: list(parameter.shape) for name, parameter in self.parameters.items()}
        self.buckets = buckets(self.shapes)
        if self.first:
            port = free_port()
            self.name = {"group_name": f"group-{port}"}
            group = {"backend": "gloo", "world_size": 2, **self.name}
            place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
            joined = in_thread(partial(self.call, "/init_weights_update_group", group | place), "http")
            self.group = init_custom_process_group(init_method=f"tcp://127.0.0.1:{port}", rank=0, **group)
            self.bucket = torch.empty(BUCKET_ELEMENTS, dtype=torch.bfloat16)
            joined.result()

    def run(self) -> None:
        if self.first:
            self.call("/pause_generation", {"mode": "retract"})
            self.call("/begin_weight_update", {})
        loaded = None
        for places in self.buckets:
            gather(self.parameters, places, self.bucket if self.first else None)  # while the last bucket is loaded
            if self.first:
                loaded = self._send(places, after=loaded)
        if self.first:
            loaded.result()
            self.call("/end_weight_update", {})
            self.call("/continue_generation", {"torch_empty_cache": False})
        dist.barrier()

    def _send(self, places: dict[str, slice], after: Future | None) -> Future:
        if after:
            after.result()
        body = {"names": list(places), "shapes": [self.shapes[name] for name in places], **self.name}
        body |= {"dtypes": ["bfloat16"] * len(places), "load_format": "flattened_bucket"}
        body |= {"flush_cache": places is self.buckets[-1]}
        loaded = in_thread(partial(self.call, "/update_weights_from_distributed", body), "http")
        dist.broadcast(filled(self.bucket, places).view(torch.uint8), 0, self.group)
        return loaded


def checksum(url: str) -> str:
    found = call(url, "/weights_checker", {"action": "checksum"})["per_engine_checksum"] if not dist.get_rank() else ""
    dist.barrier()
    return found


def train(folder: str, url: str, dtype: torch.dtype) -> dict[str, float]:
    """The median seconds of each side."""
    model = sharded_model(folder, dtype)
    with affinec.connect_sglang(model, url, api_key=KEY) as sync:
        usual, found = DistributedSync(model, url), []
        for side, factor in ((usual, 1), (sync, 2), (sync, 0.5), (usual, 2)):
            scale(model, factor)
            side.run()
            found.append(checksum(url))
        assert dist.get_rank() or found[0] == found[2] != found[1] == found[3]
        return medians({"affinec": sync.run, "usual": usual.run})


def main() -> None:
    folder, rows = download(), []
    with tempfile.NamedTemporaryFile() as log, SglangServer(folder, log.name, dtype="bfloat16") as server:
        server.wait()
        for name in ("bfloat16", "float32"):
            times = launch(train, 2, folder, server.url, getattr(torch, name))[0]
            rows.append([name, *map(duration, times.values()), f"{times['usual'] / times['affinec']:.1f}x"])
    print_table(["trainer's dtype", "affinec", "`update_weights_from_distributed`", "ratio"], rows)


if __name__ == "__main__":
    main()
