"""Runs functions in a process whose CUDA driver is the stand-in."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.engines.cuda import stand_in
from tests.engines.cuda.memory import Machine

library = None


def adopt(path):
    """Loads the stand-in, and keeps this process's cubins beside it."""
    global library
    os.environ["XDG_CACHE_HOME"] = str(path.parent)
    library = stand_in.load(path)
    gc.freeze()  # so that a collection after each check does not walk all of torch


def take_fault():
    return library.stand_in_take_fault().decode()


def _call(function, ordinal):
    try:
        with Machine(ordinal) as machine:
            function(machine)
            gc.collect()
    finally:
        if fault := take_fault():
            raise AssertionError(fault)


class Worker:
    def __init__(self, path):
        self._path, self._pool = path, None

    def call(self, function, ordinal=0):
        """Calls `function` with a `Machine`."""
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), adopt, (self._path,))
        try:
            self._pool.submit(_call, function, ordinal).result()
        except BrokenProcessPool:
            self.close()
            raise

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None
