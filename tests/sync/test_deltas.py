"""`connect_vllm(delta=True)` against mock servers."""

import pytest
import torch

import affinec
from affinec.sync import instalments
from tests.sync.mock_model import MockModel

SHAPES = {f"layers.0.{name}": (64, 65) for name in ("kept", "zeroed", "repacked", "moved", "whole")}
EACH = 64 * 65 * 4


class InPlaceModel(MockModel):
    """A reload leaves most parameters alone, as vLLM's direct one does. Torch sees none of its writes."""

    def spoil(self):
        self.parameters["layers.0.zeroed"].data.zero_()

    def repack(self):
        self.parameters["layers.0.repacked"].data.copy_(self.parameters["layers.0.repacked"].flip(0))
        self.parameters["layers.0.moved"].data = self.parameters["layers.0.moved"].clone()


@pytest.fixture
def job(serve):
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) for name, shape in SHAPES.items()}

    def start(workers, **options):
        server = serve(workers, SHAPES, **options)
        for model in server.models:
            model.__class__ = InPlaceModel
        return server

    def step(sync, *servers, **options):
        """Returns how many tensors' worth of bytes were sent."""
        for tensor in weights.values():
            tensor[::16, 3] += 1
        stats = sync.run(**options)
        for server in servers:
            for name, tensor in weights.items():
                shards = (model.parameters[name] for model in server.models)
                held = torch.cat([each.flip(0) if "repacked" in name else each for each in shards])
                assert torch.equal(held, -tensor if name.endswith(server.models[0].module.whole) else tensor), name
        return round(stats.wire_bytes / EACH, 1)

    return weights, start, step


def test_what_a_reload_disturbs_goes_in_full(job):
    weights, start, step = job
    first, second = start(2), start(1, whole="whole")
    with affinec.connect_vllm(weights, first.url, delta=True, timeout=20) as sync:
        assert [step(sync, first) for _ in range(3)] == [5, 2, 2]
        assert step(sync, first, full=True) == 5
        first.models[1].parameters["layers.0.kept"].data.zero_()  # as sleep mode may
        assert [step(sync, first) for _ in range(2)] == [2.5, 2]
        sync.add(second.url)
        assert step(sync, first, second) == 4, "the joiner was filled when it came, and the other keeps its deltas"
        sync.remove(first.url)
        assert step(sync, second) == 2


def test_with_prefetch_no_reload_disturbs_the_deltas(job):
    weights, start, step = job
    servers = start(2), start(1, layerwise=True)
    with affinec.connect_vllm(weights, [each.url for each in servers], delta=True, prefetch=True, timeout=20) as sync:
        assert [step(sync, *servers) < 0.5 for _ in range(3)] == [False, True, True]


def test_the_update_after_a_failed_one_is_whole(job):
    weights, start, step = job
    server = start(1)
    with affinec.connect_vllm(weights, server.url, delta=True, timeout=20) as sync:
        step(sync, server)
        server.models[0].on_reload = lambda: 1 / 0
        with pytest.warns(RuntimeWarning, match="dropped"), pytest.raises(affinec.TransferError):
            step(sync)
        server.models[0].on_reload = lambda: None
        with pytest.warns(RuntimeWarning, match="mixed"):
            sync.add(server.url)
        assert [step(sync, server) for _ in range(2)] == [2, 2]


def test_layers_that_take_turns_in_one_piece_of_memory(serve, weights, monkeypatch):
    monkeypatch.setattr(instalments, "MOST_STAGED_BYTES", 100)
    server = serve(2, layerwise=True)
    with affinec.connect_vllm(weights, server.url, delta=True, timeout=20) as sync:
        for _ in range(2):
            sync.run()
            torch.testing.assert_close(server.weights(), weights, rtol=0, atol=0)
