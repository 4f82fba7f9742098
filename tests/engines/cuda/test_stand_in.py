"""The real host code and the kernel source, on the stand-in driver."""

import numpy as np
import pytest

from affinec import errors
from affinec.engines.cuda.engine import CudaEngine
from affinec.engines.table import ZERO
from affinec.ir.dtypes import DType
from tests.engines.cuda import engine_checks
from tests.engines.cuda.stand_in import worker
from tests.engines.oracle import random_case, table


@pytest.fixture(scope="module")
def stand_in(stand_in_library):
    process = worker.Worker(stand_in_library)
    yield process
    process.close()


@pytest.mark.parametrize("check", engine_checks.ALL)
def test_engine(stand_in, check):
    stand_in.call(check)


def test_a_second_device_of_another_kind_with_no_pools(stand_in):
    stand_in.call(engine_checks.each_run_takes_the_stream_of_the_moment_and_outlives_its_tables, 1)
    stand_in.call(engine_checks.threads_need_no_context_and_are_left_with_none, 1)


def _fill(address, nbytes):
    return table([([nbytes], (0, [0]), (address, [1]), ZERO, DType.u8)])


def a_run_is_one_launch_and_no_wait(machine):
    names = [b"cuLaunchKernel", b"cuMemAllocAsync", b"cuMemcpyHtoDAsync", b"cuEventCreate", b"cuStreamSynchronize"]
    case = random_case(0, rows=50)
    bound = machine.engine.bind(case.at(machine.upload(case.arena)), np.array([0, len(case.copies)]))
    bound.run(0)
    before = [worker.library.stand_in_calls(name) for name in names]
    bound.run(0)
    assert np.subtract([worker.library.stand_in_calls(name) for name in names], before).tolist() == [1, 0, 0, 0, 0]


def tables_are_freed_after_their_use_on_every_stream(machine):
    memory = machine.upload(np.zeros(1, np.uint8))
    machine.call("cuCtxSynchronize")
    before = worker.library.stand_in_allocations()
    bound = machine.engine.bind(table([([1], (memory, [1]), (memory, [1]), DType.u8, DType.u8)]), np.array([0, 1]))
    assert worker.library.stand_in_allocations() == before + 1
    bound.run(0)
    machine.call("cuStreamSynchronize", machine.stream)
    machine.stream = machine.new_stream()
    bound.run(0)
    machine.engine.checksums(_fill(0, 1))
    del bound
    machine.call("cuCtxSynchronize")
    assert worker.library.stand_in_allocations() == before


def a_missing_device_is_a_clear_error(machine):
    with pytest.raises(errors.TransferError, match="cuda:5 with CUDA_ERROR_INVALID_DEVICE"):
        CudaEngine(5, lambda: 0)


@pytest.mark.parametrize("ordinal", [0, 1])
def test_tables_are_freed(stand_in, ordinal):
    stand_in.call(tables_are_freed_after_their_use_on_every_stream, ordinal)


@pytest.mark.parametrize("check", [a_run_is_one_launch_and_no_wait, a_missing_device_is_a_clear_error])
def test_driver_calls(stand_in, check):
    stand_in.call(check)


def out_of_bounds(machine):
    machine.run(_fill(machine.allocate(100), 101))


def race(machine):
    memory = machine.allocate(100)
    machine.run(_fill(memory, 100))
    machine.stream = machine.new_stream()
    machine.read(memory, 100)


def misaligned(machine):
    memory = machine.allocate(100)
    bound = machine.engine.bind(_fill(memory, 64), np.array([0, 1]))
    machine.write(bound._image.address + 8, np.array([memory + 4]))
    bound.run(0)


@pytest.mark.parametrize("mistake", [out_of_bounds, race, misaligned])
def test_the_stand_in_reports_mistakes(stand_in, mistake):
    with pytest.raises(AssertionError, match=mistake.__name__.replace("_", " ")):
        stand_in.call(mistake)
