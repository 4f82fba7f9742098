import functools

import pytest

from tests.layouts.presets import zoo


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
