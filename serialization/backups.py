"""Removes a model's old sidecars.

No search can find every backup of a JSON file. So a save removes only sidecars that this process
wrote, which keeps a training loop from filling the disk, and only if it sees no sign of a backup.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from mindlayers.serialization.atomic import folder_lock, sweep
from mindlayers.serialization.replacing import SIDECAR_ENDING, sidecars_named_in

# These keep a search quick where the model's folder holds a data set.
_FILES_IN_SUBFOLDER, _FILES_IN_ALL = 1000, 20_000
_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|t[gx]z|zip|7z|json\.(xz|bz2|zst))$|\.git.index$")

_written: dict[str, dict[str, int]] = {}  # for a model's path: its sidecars, and when each was made
_left: dict[str, tuple[object, set[str]]] = {}  # the JSON as the last save left it, and its sidecar


def sidecar_stem(path: str) -> str:
    """The start of a sidecar's name. It is made valid UTF-8, which a file's name need not be."""
    return os.path.basename(path).encode(errors="ignore").decode()


def note_sidecar(path: str, name: str, time: int) -> None:
    """Claim a sidecar that is about to appear, unless the same weights are there already."""
    if not os.path.exists(os.path.join(os.path.dirname(path), name)):
        _written.setdefault(path, {})[name] = time


@contextmanager
def tidying_sidecars(path: str) -> Iterator[None]:
    """A block around a save to `path`, which removes old sidecars even if the save fails."""
    identity, named = _left.pop(path, (None, set()))
    own = _written.get(path, {})
    if named & own.keys() and _identity(path) != identity:
        # The JSON was linked, changed or moved, so it may live on where no search finds it.
        nearby = _files_near(path, min(own.values(), default=0))
        if os.path.exists(path) or not named <= sidecars_named_in(nearby):
            own.pop(named.pop(), None)
    try:
        yield
    finally:
        if own := _written.get(path, {}):
            with suppress(OSError):
                _remove_own(path, own)


def _remove_own(path: str, own: dict[str, int]) -> None:
    named = sidecars_named_in([path])
    _left[path] = _identity(path), named
    if old := {name: time for name, time in list(own.items()) if name not in named}:
        changed = _files_near(path, min(old.values()))
        # An archive cannot be searched, so the sidecars that it may need stay for good.
        for name in old if any(map(_ARCHIVE.search, changed)) else _remove(path, {*old}, changed):
            own.pop(name, None)


def remove_old_sidecars(path: str) -> list[str]:
    """Remove all sidecars of this model that no file nearby names, and give their names."""
    pattern = re.compile(re.escape(sidecar_stem(path)) + SIDECAR_ENDING)
    names = set(filter(pattern.fullmatch, os.listdir(os.path.dirname(path))))
    return _remove(path, names, _files_near(path, 0))


def _remove(path: str, names: set[str], nearby: list[str]) -> list[str]:
    folder = os.path.dirname(path)
    # A running save shares this lock, as no JSON names its sidecar yet.
    with folder_lock(folder, exclusive=True) as alone:
        if alone and (unused := names - sidecars_named_in([path, *nearby])):
            sweep(path, "|".join(map(re.escape, unused)))
    return sorted(name for name in names if not os.path.exists(os.path.join(folder, name)))


def _identity(path: str) -> object:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_nlink, status.st_size, status.st_mtime_ns
    return None


def _files_near(path: str, since: int) -> list[str]:
    """The files that have changed since then in the model's folder, just above it and below it.

    Git's index counts as one, since it changes when a version is added.
    """
    own = Path(path).parent
    folders, changed = [own, own.parent], []
    files = [str(parent / ".git" / "index") for parent in Path(path).parents]
    for place, folder in enumerate(folders):  # the list grows, so the nearest come first
        if place > 1 and len(files) + place > _FILES_IN_ALL:
            break
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, _FILES_IN_SUBFOLDER if place else None):
                if not entry.is_dir(follow_symlinks=place == 0):
                    files.append(entry.path)
                elif place != 1 and not os.path.ismount(entry.path):
                    folders.append(Path(entry.path))
    for file in files:
        with suppress(OSError):
            status = os.stat(file)
            if max(status.st_ctime_ns, status.st_mtime_ns) >= since:
                changed.append(file)
    return changed
