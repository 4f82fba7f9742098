import time

import pytest
import torch

from tests.sync.mock_vllm import MockServer

SHAPES = {
    "embed.weight": (12, 4),
    **{f"layers.{n}.{name}": shape for n in range(3) for name, shape in (("up.weight", (6, 4)), ("conv.bias", (6,)))},
    "lm_head.weight": (12, 4),
}


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


@pytest.fixture
def serve():
    """Starts mock servers of the model that `weights` has."""
    servers = []

    def start(workers=1, shapes=SHAPES, **options):
        servers.append(MockServer(shapes, workers, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


def step(weights):
    for tensor in weights.values():
        tensor.add_(1)


def copy_of(weights):
    return {name: tensor.clone() for name, tensor in weights.items()}


def assert_serving(server, weights):
    torch.testing.assert_close(server.weights(), weights, rtol=0, atol=0)


def fail():
    raise RuntimeError("out of memory")


def soon(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)
