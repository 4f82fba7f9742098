"""What `Transfer.start` returns."""

import itertools
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from affinec.errors import TransferError
from affinec.runtime.stats import TransferStats

_handle_ids = itertools.count(1)


class Handle:
    """A run that was started."""

    def __init__(self, future: Future[TransferStats], interrupt: Callable[[], None]) -> None:
        self.id = next(_handle_ids)
        self._future, self._interrupt = future, interrupt

    def done(self) -> bool:
        return self._future.done()

    def wait(self, timeout: float | None = None) -> TransferStats:
        """The run's statistics, or its error. If `timeout` passes first, it raises and the run goes on."""
        if not self._ends_within(timeout):
            raise TransferError(f"the run is still under way after {timeout:g} s", targets_touched=True)
        return self._future.result()

    def _ends_within(self, timeout: float | None, *or_else: Future[Any]) -> bool:
        """Ctrl-C gives the run up, as it does in `run`. Otherwise a late peer would keep the process from exiting."""
        try:
            return bool(wait([self._future, *or_else], timeout, FIRST_COMPLETED).done)
        except (KeyboardInterrupt, SystemExit):
            self._interrupt()
            wait([self._future])
            raise
