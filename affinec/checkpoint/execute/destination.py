"""An output folder that appears whole or not at all.

It is built in a hidden folder beside its place, and renamed. The hidden folder has a fixed name and is locked while in
use, so the next run clears what a killed one left.

Replacing a folder deletes only the files of the checkpoint in it. All others are linked into the new folder before the
two are swapped, so they are in the output at every moment.
"""

import errno
import fcntl
import filecmp
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from affinec.checkpoint.execute import system
from affinec.checkpoint.execute.replacing import Fate, fates_in, refuse_leftovers
from affinec.checkpoint.execute.writer import FileWriter, writing
from affinec.errors import TransferError, option
from affinec.files.paths import local_path
from affinec.formats.inputs import inside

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


def _keep(entry: Path, copy: Path, fates: Mapping[Path, Fate]) -> None:
    """Puts a file, a link or a folder at `copy` too, unless its fate is another. Doing it again changes nothing."""
    if (fate := fates.get(entry)) == Fate.DELETED:
        return
    if entry.is_dir() and not entry.is_symlink():
        copy.mkdir(exist_ok=True)
        for child in entry.iterdir():
            _keep(child, copy / child.name, fates)
        system.flush(copy)
    elif fate == Fate.SET_ASIDE or (os.path.lexists(copy) and not _same(entry, copy)):
        _keep(entry, copy.with_name(f"{copy.name}.old"), {})
    elif not os.path.lexists(copy):
        try:
            os.link(entry, copy, follow_symlinks=False)
        except OSError:  # the file system has no hard links, or allows none to another user's file
            shutil.copy2(entry, copy, follow_symlinks=False)
            if not copy.is_symlink():
                system.flush(copy)


def _same(one: Path, other: Path) -> bool:
    if os.path.samestat(one.lstat(), other.lstat()):
        return True
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


class Destination:
    def __init__(self, path: str | os.PathLike[str], force: bool) -> None:
        self.path, self._force = local_path(path, TransferError), force
        self._real = Path(os.path.realpath(path))
        self._work = self._real.parent / f".{self._real.name}.affinec-partial"
        self.draft = self._work / "new"
        self._old = self._work / "old"
        self._names: set[str] = set()  # of the new files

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
        elsewhere, force = "remove it yourself, or write the output somewhere else", option("force", True)
        if not self._real.is_dir():
            raise TransferError(
                f"{self.path} exists and is not a folder; even {force} does not replace it",
                help=elsewhere,
            )
        if os.path.ismount(self._real):
            raise TransferError(f"{self.path} is a mount point and cannot be replaced", help="name a folder inside it")
        if os.listdir(self._real) and not self._force:
            raise TransferError(
                f"{self.path} exists",
                help=f"pass {force} to replace any checkpoint in it; other files stay",
            )
        if self._names:
            refuse_leftovers(self._real, self._names, self.path)

    @contextmanager
    def building(self, size: int, names: Iterable[str] = ()) -> Iterator[None]:
        """Makes the folder `draft`, for files of about `size` bytes. Unless it is published, it is removed."""
        self._names = set(names)
        with writing(self.path):
            self._real.parent.mkdir(parents=True, exist_ok=True)
            lock = self._lock()
        try:
            with writing(self.path):
                self._clear()
                self._check_replaceable()  # clearing may have brought an output back
                self._check_space(size)
                self.draft.mkdir()
            yield
        finally:
            try:
                self._remove()
            finally:
                # Again, because a signal may have cut it short: torchrun sends one as soon as another process has
                # failed. That process may also have created a file meanwhile.
                self._remove()
                with suppress(OSError):
                    (self._work / _LOCK).unlink()
                os.close(lock)
                with suppress(OSError):
                    self._work.rmdir()

    def _remove(self) -> None:
        with suppress(OSError):
            self._clear()

    def create(self, name: str, size: int, shared: bool = False) -> FileWriter:
        path = inside(self.draft, name, self.path)
        with writing(self.path / name):
            for folder in reversed(Path(name).parents[:-1]):  # never the draft, which a failure may have removed
                (self.draft / folder).mkdir(exist_ok=True)
        return FileWriter(path, size, self.path / name, shared)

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
        # A replacement that stopped between its two renames left the only copy of the earlier output here.
        if self._old.exists() and (self.draft.exists() or not os.path.lexists(self._real)):
            if self._real.is_dir() and os.listdir(self._real):
                raise OSError(errno.EEXIST, f"an earlier output is in {self._old}: move or remove it")
            self._old.rename(self._real)
        with suppress(FileNotFoundError):  # under another name, no other process can create a file in it
            self.draft.rename(self._work / f"removed-{secrets.token_hex(4)}")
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
            for folder in {Path(), *(folder for name in self._names for folder in Path(name).parents)}:
                system.flush(self.draft / folder)
            self._check_replaceable()
            if os.path.lexists(self._real):
                self._replace()
            else:
                self.draft.rename(self._real)
        with suppress(OSError):  # the output is in place, so this can no longer fail the conversion
            system.flush(self._real.parent)

    def _replace(self) -> None:
        fates = fates_in(self._real, self._names)
        _keep(self._real, self.draft, {self._real / name: fate for name, fate in fates.items()})
        if not system.exchange(self.draft, self._real):
            self._real.rename(self._old)
            self.draft.rename(self._real)
            self._old.rename(self.draft)
        with suppress(OSError):  # for a file that another program wrote since the first pass
            _keep(self.draft, self._real, {self.draft / name: fate for name, fate in fates.items()})
