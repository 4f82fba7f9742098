import pytest

from tests.engines.cuda import stand_in


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("stand_in"))
