import functools

import pytest
import torch

from tests.layouts.presets import zoo


@pytest.fixture(autouse=True)
def one_thread():
    """torch's threads spin while they wait, which is slow beside other tests."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the small model of a kind and what transformers saved of it."""

    @functools.cache
    def save(kind):
        model, folder = zoo.random_model(kind), tmp_path_factory.mktemp(kind.replace("/", "_"))
        files = zoo.save_as_published(model, folder)
        if kind in zoo.KINDS:
            files = files._replace(weights=zoo.in_parameter_order(model, files.weights))
        return model, files

    return save


@pytest.fixture(scope="session")
def smollm2():
    return zoo.download("HuggingFaceTB/SmolLM2-135M-Instruct")
