import pytest

from affinec.engines.cuda.compile import cached_build, kernel_source, options_for
from tests.engines.cuda import stand_in


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    library = stand_in.build(tmp_path_factory.mktemp("stand_in"))
    for capability in (90, 86):  # of its two devices. Else each process of a transfer would compile the kernels at once
        cached_build(kernel_source(), options_for(capability), library.parent / "affinec")
    return library
