"""An output folder that appears whole or not at all.

It is built in a hidden folder beside its place, and renamed. The hidden folder has a fixed name and is locked while in
use, so the next run clears what a killed one left.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from affinec.checkpoint import system
from affinec.checkpoint.inputs import some
from affinec.checkpoint.names import CHAT_TEMPLATES
from affinec.checkpoint.writer import writing
from affinec.errors import TransferError

_MAX_LINKS = 40
_LOCK = "lock"


def _add_steps(path: Path, seen: set[Path], links: int = 0) -> None:
    """Adds every real path that opening `path` depends on: the file, each link that leads there, and their folders."""
    for step in (path, *path.parents):
        real = Path(os.path.realpath(step.parent), step.name) if step.name != ".." else Path(os.path.realpath(step))
        if real not in seen:
            seen.update((real, *real.parents))
            if links < _MAX_LINKS and real.is_symlink():
                _add_steps(real.parent / os.readlink(real), seen, links + 1)


def _needs(path: Path, folder: Path) -> bool:
    """Whether removing `folder` would take `path` away."""
    seen: set[Path] = set()
    _add_steps(path.absolute(), seen)
    return any(not step.is_symlink() and step.exists() and step.samefile(folder) for step in seen)


class Destination:
    def __init__(self, path: Path, force: bool) -> None:
        self.path, self._force = path, force
        self._real = Path(os.path.realpath(path))
        self._work = self._real.parent / f".{self._real.name}.affinec-partial"
        self.staging = self._work / "new"
        self._old = self._work / "old"

    def check(self, inputs: Iterable[Path]) -> None:
        """Refuses an output that would cost the user something."""
        doomed = [folder for folder in (self._real, self._work) if folder.exists()]
        for path in inputs if doomed else ():
            if any(_needs(path, folder) for folder in doomed):
                message = f"writing {self.path} would destroy the input {path}"
                raise TransferError(message, help="write the output somewhere else")
        self._check_replaceable()

    def _check_replaceable(self) -> None:
        if not os.path.lexists(self._real):
            return
        elsewhere = "remove it yourself, or write the output somewhere else"
        if not self._real.is_dir():
            raise TransferError(
                f"{self.path} exists and is not a folder; even --force does not replace it", help=elsewhere
            )
        if os.path.ismount(self._real):
            raise TransferError(f"{self.path} is a mount point and cannot be replaced", help="name a folder inside it")
        names = sorted(os.listdir(self._real))
        folders = [name for name in names if name not in (CHAT_TEMPLATES, ".cache") and (self._real / name).is_dir()]
        if folders:
            message = (
                f"{self.path} exists and has folders of its own; even --force does not replace it: {some(folders)}"
            )
            raise TransferError(message, help=elsewhere)
        if names and not self._force:
            raise TransferError(f"{self.path} exists", help="pass --force to replace it")

    @contextmanager
    def building(self, size: int) -> Iterator[None]:
        """Makes `staging`, for about `size` bytes. Whatever is not published when this ends is removed."""
        with writing(self.path):
            self._real.parent.mkdir(parents=True, exist_ok=True)
            lock = self._lock()
        try:
            with writing(self.path):
                self._clear()
                self._check_replaceable()  # clearing may have brought an output back
                self._check_space(size)
                self.staging.mkdir()
            yield
        finally:
            with suppress(OSError):
                self._clear()
                (self._work / _LOCK).unlink()
            os.close(lock)
            with suppress(OSError):
                self._work.rmdir()

    def _lock(self) -> int:
        if self._work.is_symlink():
            raise TransferError(f"{self._work} is a link", help="remove it")
        was_there = self._work.exists()
        self._work.mkdir(exist_ok=True)
        path = self._work / _LOCK
        try:
            lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError:
            with suppress(OSError):
                self._work.rmdir()
            raise
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock), path.stat()):
                return lock
        except OSError as fault:
            if fault.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP) and not was_there:
                return lock
        os.close(lock)
        raise TransferError(f"another conversion is writing {self.path}", help=f"if none is, remove {self._work}")

    def _clear(self) -> None:
        if self._old.exists() and not os.path.lexists(self._real):  # a replacement stopped between its two renames
            self._old.rename(self._real)
        for entry in self._work.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)

    def _check_space(self, size: int) -> None:
        disk = os.statvfs(self._work)
        free = (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize
        if disk.f_blocks and size > free:
            reason = f"{os.strerror(errno.ENOSPC)}: it needs {size:,} bytes, and {free:,} are free"
            raise OSError(errno.ENOSPC, reason)

    def publish(self) -> None:
        with writing(self.path):
            system.flush_folder(self.staging)
            self._check_replaceable()
            if not os.path.lexists(self._real):
                self.staging.rename(self._real)
            elif not system.exchange(self.staging, self._real):
                self._real.rename(self._old)
                self.staging.rename(self._real)
                self._old.rename(self.staging)
        with suppress(OSError):  # the output is in place, so this can no longer fail the conversion
            system.flush_folder(self._real.parent)
