"""Files that appear whole or not at all."""

import errno
import os
import re
import stat
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import BinaryIO

from mindlayers.serialization.access import Access, access_of
from mindlayers.serialization.replacing import check_holds_no_model
from mindlayers.serialization.windows import SECONDS_FOR_READERS, when_free

if sys.platform != "win32":
    import fcntl

_sharers: Counter[str] = Counter()  # of each folder that the system cannot lock
_counting = threading.Lock()


class Draft:
    """A hidden file beside `path`, which `publish` renames and which is otherwise removed.

    It stays locked until the block ends, so that another save can tell it from a leftover. It has
    the permissions `access` before anything is written, or else those of any new file.
    """

    def __init__(self, path: str, durable: bool, access: Access | None) -> None:
        self.path = path
        self._durable = durable
        self._published = False
        while True:
            self._hidden = os.path.join(
                os.path.dirname(path), f"{_draft_prefix(path)}{os.urandom(4).hex()}.tmp"
            )
            opener = partial(os.open, mode=0o600 if access else 0o666)
            self.file = open(self._hidden, "xb", opener=opener)  # noqa: SIM115
            _lock(self.file.fileno(), exclusive=True, wait=True)
            if os.path.exists(self._hidden):  # a sweep may have come just before the lock
                break
            self.file.close()
        try:
            if access is not None:
                access.give_to(self.file)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            self.file.close()
        if not self._published:
            with suppress(OSError):
                os.unlink(self._hidden)

    def publish(self, path: str | None = None) -> None:
        self.file.flush()
        if self._durable:
            _sync(self.file.fileno())
        if sys.platform == "win32":
            self.file.close()
        when_free(lambda: os.replace(self._hidden, path or self.path), SECONDS_FOR_READERS)
        self._published = True
        if self._durable:
            _sync_folder(os.path.dirname(self.path))


@contextmanager
def atomic_write(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """`replacing`, for every format but our own. It refuses to replace a model or its sidecar."""
    check_holds_no_model(os.fspath(path))
    with replacing(path, durable) as file:
        yield file


@contextmanager
def replacing(path: str | os.PathLike[str], durable: bool) -> Iterator[BinaryIO]:
    """Open a file whose content replaces `path` if the block ends without an exception."""
    is_file = os.path.isfile(path)
    if not os.path.basename(path) or (not is_file and os.path.exists(path)):
        with open(path, "wb") as file:  # a folder is refused, and a pipe or a device written to
            yield file
        return
    if is_file and not os.access(path, os.W_OK):  # a rename would get round the protection
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    path = os.path.realpath(path)
    # On Windows a draft is closed before it is renamed, so only its age shows it to be abandoned.
    least_age = 600 if sys.platform == "win32" else None
    sweep(path, re.escape(_draft_prefix(path)) + r"[0-9a-f]{8}\.tmp", least_age)
    with Draft(path, durable, access_of(path)) as draft:
        yield draft.file
        draft.publish()


def try_replacing(path: str) -> None:
    """Raise the `OSError` that `replacing` would meet at this path, and leave nothing behind."""
    if len(os.path.basename(path)) > 255:  # Windows would only say that there is no such file
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), path)
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            return
    path = os.path.realpath(path)
    with Draft(path, durable=False, access=access_of(path)) as draft:
        draft.file.write(b"\n")
        draft.file.flush()


def sweep(path: str, pattern: str, least_age: float | None = None) -> None:
    """Remove files beside `path` whose names match, unless a running save holds them.

    A file that was written less than `least_age` seconds ago stays too.
    """
    folder = os.path.dirname(path)
    with suppress(OSError):
        for name in filter(re.compile(pattern).fullmatch, os.listdir(folder)):
            leftover = os.path.join(folder, name)
            with suppress(OSError):
                if least_age and time.time() - os.path.getmtime(leftover) < least_age:
                    continue
                with open(leftover, "rb") as file:
                    abandoned = _lock(file.fileno(), exclusive=False, wait=False)
                    if abandoned and sys.platform != "win32":
                        os.unlink(leftover)
                if abandoned and sys.platform == "win32":
                    os.unlink(leftover)  # refused while any process has it open


@contextmanager
def folder_lock(folder: str, exclusive: bool) -> Iterator[bool]:
    """A shared lock is waited for. An exclusive one is only tried, and gives whether it was got."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except OSError:  # Windows cannot open a folder
            is_held = stack.enter_context(_lock_among_threads(folder, exclusive))
        else:
            stack.callback(os.close, descriptor)
            is_held = _lock(descriptor, exclusive, wait=not exclusive)
        yield is_held


@contextmanager
def _lock_among_threads(folder: str, exclusive: bool) -> Iterator[bool]:
    with _counting:
        if exclusive:
            yield not _sharers[folder]
            return
        _sharers[folder] += 1
    try:
        yield True
    finally:
        with _counting:
            _sharers[folder] -= 1


def _draft_prefix(path: str) -> str:
    return f".{os.path.basename(path)[:50]}."


def _lock(descriptor: int, exclusive: bool, wait: bool) -> bool:
    """False if another holds the lock. Where there are no locks, nobody does."""
    if sys.platform != "win32":
        try:
            kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
            fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass
    return True


def _sync(descriptor: int) -> None:
    """Wait until the data is on the drive. On macOS, fsync leaves it in the drive's cache."""
    if sys.platform == "darwin":
        with suppress(OSError):  # some file systems have only fsync
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
