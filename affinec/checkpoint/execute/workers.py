"""Threads that run tasks, each within its share of the allowed memory."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from functools import partial

from affinec.checkpoint.execute import system
from affinec.cluster.host import usable_cores
from affinec.cluster.threads import in_thread
from affinec.lower.gather import ComputedSource, Gatherer, LoadCopier
from affinec.lower.spaces import AddressSpace, Bytes

Task = Callable[[Gatherer, Bytes], int]
"""Given a thread's gatherer and window, it does its work and returns the bytes that count as progress."""

DEFAULT_MEMORY = 512 << 20

TASK_BYTES = 64 << 20
"""About how much a task reads that needs no window."""

CACHED_BYTES = 2 << 20
"""So much is still in the caches after it has been copied."""

_RESERVE = 80 << 20
"""For what is still to come when the windows are sized: LLVM, the kernels, and the assignments in hand."""

_TABLES = 4 << 20
_MIN_WINDOW, _MAX_WINDOW = 1 << 20, 16 << 20  # larger ones are no faster
_WINDOWS_A_THREAD = 3  # the window itself, the gatherer's scratch area and the loader's
MAX_THREADS = 8
_TICK_SECONDS = 0.1


def least_memory() -> int:
    """The smallest bound that this process can still keep."""
    return system.resident_bytes() + _RESERVE + _TABLES + _WINDOWS_A_THREAD * _MIN_WINDOW


def memory_beside_caller() -> int:
    """The usual bound, in a program that has memory of its own: that is not counted."""
    return system.resident_bytes() + DEFAULT_MEMORY


def share_memory(memory: int) -> tuple[int, int]:
    """How many threads, with windows of how many bytes, keep the whole process within `memory`."""
    room = memory - system.resident_bytes() - _RESERVE
    threads = max(1, min(2 * usable_cores(), MAX_THREADS, room // (4 * _TABLES)))  # half wait for the disk
    window = (room // threads - _TABLES) // _WINDOWS_A_THREAD
    return threads, min(max(window - window % _MIN_WINDOW, _MIN_WINDOW), _MAX_WINDOW)


class Workers:
    """`tick` is called with the bytes done so far, on the calling thread. It may raise to stop the work."""

    def __init__(
        self,
        source: AddressSpace,
        threads: int,
        window: int,
        tick: Callable[[int], None],
        copier: LoadCopier | None = None,
    ) -> None:
        self.window, self._tick, self._done = window, tick, 0
        self._tools = [
            (Gatherer(source.loader(window // 2), window * 3 // 2, copier), system.page_aligned(window))
            for _ in range(threads)
        ]

    def read_computed(self, computed: ComputedSource) -> None:
        for gatherer, _ in self._tools:
            gatherer.computed = computed

    def run(self, tasks: Iterable[Task]) -> None:
        """Returns or raises only when no task is running."""
        queue, lock, stopped = iter(tasks), threading.Lock(), threading.Event()

        def work(gatherer: Gatherer, memory: Bytes) -> None:
            done = 0
            try:
                while not stopped.is_set():
                    with lock:
                        self._done += done
                        task = next(queue, None)
                    if task is None:
                        return
                    done = task(gatherer, memory)
            except BaseException:
                stopped.set()
                raise

        futures = []
        try:
            for tools in self._tools:
                futures.append(in_thread(partial(work, *tools), "checkpoint"))
            while wait(futures, _TICK_SECONDS).not_done:
                self._tick(self._done)
        finally:
            stopped.set()
            wait(futures)
        for future in futures:
            future.result()
        self._tick(self._done)
