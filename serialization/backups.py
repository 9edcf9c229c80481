"""Removing a model's old sidecars, but none that a copy of its JSON needs.

A sidecar stays for as long as a file nearby names it. If the JSON has gone where later saves cannot
see it, a hidden `.keep` file protects the sidecar for good.
"""

import hashlib
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from mindlayers.serialization.atomic import folder_lock, sweep
from mindlayers.serialization.replacing import SIDECAR_ENDING, Held, held_by, sidecars_named_in


def sidecar_stem(path: str) -> str:
    """JSON must be able to hold the name, which the file system may not have in UTF-8."""
    return os.path.basename(path).encode(errors="ignore").decode()


def protect_sidecars(path: str, held: Held | None) -> None:
    """Before a save to `path`, mark the sidecars that copies out of sight may need."""
    folder = os.path.dirname(path)
    if held is not None and held.is_ours:
        if held.sidecar and re.fullmatch(_pattern(path), held.sidecar):
            with suppress(FileNotFoundError):
                if reason := _unseen_copy(path, held.sidecar):
                    _keep(folder, held.sidecar, reason)
    elif newest := _newest_sidecars(path):  # the JSON that was here named the last one written
        for sidecar in newest - sidecars_named_in(_nearby(path)):
            _keep(folder, sidecar, "had been moved or removed")


def remove_unused_sidecars(path: str, current: str | None) -> None:
    """After a save to `path`, whether or not it succeeded. `current` is the sidecar it left."""
    folder = os.path.dirname(path)
    needed = cache(lambda: sidecars_named_in(_nearby(path)))

    def is_needed(name: str) -> bool:
        return name == current or os.path.exists(_keep_file(folder, name)) or name in needed()

    # A running save shares this lock, as no JSON names its sidecar yet.
    with folder_lock(folder, exclusive=True) as alone:
        if alone:
            sweep(path, _pattern(path), is_needed)


def _pattern(path: str) -> str:
    return re.escape(sidecar_stem(path)) + SIDECAR_ENDING


def _newest_sidecars(path: str) -> set[str]:
    """More than one if the file system's clock cannot tell them apart."""
    folder, times = os.path.dirname(path), {}
    for name in filter(re.compile(_pattern(path)).fullmatch, _names_in(folder)):
        with suppress(OSError):
            times[name] = os.stat(os.path.join(folder, name)).st_mtime_ns
    return {name for name, time in times.items() if time == max(times.values())}


def _keep_file(folder: str, sidecar: str) -> str:
    return os.path.join(folder, f".{sidecar[-60:]}.keep")


def _keep(folder: str, sidecar: str, reason: str) -> None:
    note = f"Saves will not remove {sidecar} while this file exists: its JSON {reason}.\n"
    with (
        suppress(FileExistsError),
        open(_keep_file(folder, sidecar), "x", encoding="utf-8") as file,
    ):
        file.write(note)


def _names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _nearby(path: str) -> list[str]:
    """All that the model's folder holds, and the likely copies in its subfolders.

    Opening every file of a subfolder would be slow where that holds a data set.
    """
    folder, own_name = os.path.split(path)
    stem = own_name.partition(".")[0]
    beside = [os.path.join(folder, name) for name in _names_in(folder)]
    return beside + [
        os.path.join(subfolder, name)
        for subfolder in beside
        for name in _names_in(subfolder)
        if stem in name or ".json" in name.lower()
    ]


def _unseen_copy(path: str, sidecar: str) -> str | None:
    """Why the JSON, as it now is, seems to have a copy that `_nearby` will not find."""
    folder, own_name = os.path.split(path)
    status = os.stat(path)
    beside = [Path(folder, name) for name in _names_in(folder) if name != own_name]
    # A snapshot made of hard links, as by `cp -al`, has its own link to the sidecar.
    if (links := status.st_nlink - os.stat(os.path.join(folder, sidecar)).st_nlink) > 0:
        here = [p for p in beside if p.is_file() and not p.is_symlink() and p.samefile(path)]
        if links > len(here):
            return "has a hard link in another folder"
    for other in beside:
        is_recent = other.name.startswith(own_name) and other.lstat().st_ctime >= status.st_mtime
        if is_recent and _cannot_be_searched(other):
            return f"may have a copy in {sidecar_stem(str(other))}"
    index = _git_index(folder)
    if index and sidecar.encode() not in index:
        text = Path(path).read_bytes()
        blob = b"blob %d\0%b" % (len(text), text)
        if any(hashlib.new(kind, blob).digest() in index for kind in ("sha1", "sha256")):
            return "is in git, and the sidecar is not"
    return None


def _cannot_be_searched(file: Path) -> bool:
    try:
        held = held_by(str(file))
    except PermissionError:
        return True
    return held is not None and re.search("zip|compressed", held.kind) is not None


def _git_index(folder: str) -> bytes | None:
    """The file in which git lists the names and ids of what it tracks.

    It is read here because git itself would run the programs that a repository's settings name.
    """
    for parent in Path(folder), *Path(folder).parents:
        git = parent / ".git"
        with suppress(OSError):
            if git.is_file():  # a work tree or a submodule
                git = parent / os.fsdecode(git.read_bytes().removeprefix(b"gitdir:").strip())
            return (git / "index").read_bytes()
    return None
