"""What the checkpoint commands show on standard error while they work."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from affinec.checkpoint.execute.workers import least_memory
from affinec.errors import printable, some
from affinec.formats.base import Checkpoint


def note(text: str) -> None:
    print(printable(f"note: {text}"), file=sys.stderr)


def warn(text: str) -> None:
    """For what may make the result another model than the user means."""
    print("\n".join(map(printable, f"warning: {text}".split("\n"))), file=sys.stderr)


def note_limits(checkpoint: Checkpoint, memory: int) -> None:
    """Says what is not read, and when the bound on memory cannot be kept."""
    if reasons := [f"because they {reason}: {some(list(names))}" for reason, names in checkpoint.left_out.items()]:
        note(f"left out, {'; '.join(reasons)}")
    if memory < least_memory():
        note(f"using the smallest windows; Python and its libraries may still take up to {least_memory() >> 20} MiB")


@contextmanager
def progress_bar(label: str, total: int, wanted: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to tell the bytes done. Only a terminal shows the bar."""
    if not wanted or not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    console = Console(stderr=True)
    with progress.Progress(label, *columns, progress.TimeRemainingColumn(), console=console, transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
