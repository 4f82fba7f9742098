"""What makes the whole suite quick."""

import contextlib
import multiprocessing.forkserver
import os

import pytest

from tests.heap import set_imports_aside

# torch's threads spin while they wait, which is slow beside other tests. It reads this when it is imported.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def imports_paid_once(request):
    """Not for the tests with real frameworks, which import things in an order of their own."""
    items = request.session.items
    if any(item.nodeid.startswith(("tests/frameworks", "tests/sglang")) for item in items):
        return
    set_imports_aside()
    if any(hasattr(item.module, "launch") for item in items):
        multiprocessing.set_forkserver_preload(["tests.preloaded"])
        with contextlib.chdir(request.config.rootpath):  # where the server finds `tests`
            multiprocessing.forkserver.ensure_running()
