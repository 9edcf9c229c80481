"""Lets a run replace a file only if the file holds an earlier state of that same run."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from mindlayers._errors import FormatError, printable
from mindlayers.serialization.checksums import header_checksum
from mindlayers.serialization.reader import open_document
from mindlayers.serialization.replacing import held_by, occupied
from mindlayers.serialization.sources import File, path_of
from mindlayers.serialization.values import decode
from mindlayers.training._history import unpacked

_DAMAGE = FormatError, LookupError, TypeError, AttributeError


class Mark(NamedTuple):
    """Which run a state belongs to, and how far that run had come."""

    origin: str | None  # None before the first step, and for a run that version 1 saved
    step: int
    losses: list[Any] | None  # for each epoch of a trainer; None for a loop of the user's own

    def leads_to(self, later: "Mark") -> bool:
        if self.losses is None or later.losses is None:
            same_kind = self.losses is None and later.losses is None
            return same_kind and self._began_like(later)
        same_losses = self.losses == later.losses[: len(self.losses)]
        return same_losses and (bool(self.losses) or self._began_like(later))

    def _began_like(self, other: "Mark") -> bool:
        return self.origin is not None and self.origin == other.origin


@dataclass
class Lineage:
    """Remembers which files hold states of this run. It is not saved, so it never alters a file."""

    headers: set[str] = field(default_factory=set)  # of the files that it has read or written
    loaded: Mark | None = None  # where it stood when it was loaded
    repeated: range = range(0)  # steps that a restarted call may have taken before, and lost

    def note(self, file: File) -> None:
        """Remember that a file holds a state of this run."""
        if (path := regular_file(file)) is not None and (found := _checkpoint_in(path)):
            self.headers.add(found.header)

    def owns(self, file: File) -> bool:
        """Whether the file holds a state that this run has been in."""
        path = regular_file(file)
        if path is None or (found := _checkpoint_in(path)) is None:
            return False
        if found.header in self.headers:
            return True
        # A state after the one that was loaded may be that of another continuation of the run.
        loaded, mark = self.loaded, found.mark()
        return bool(loaded and mark and mark.step <= loaded.step and mark.leads_to(loaded))

    def check(self, file: File, now: Mark, write: Callable[[IO[bytes]], None], hint: str) -> None:
        """Refuse a file whose content would be lost. `write` writes what would replace it."""
        path = regular_file(file)
        if path is None or self.owns(path):
            return
        if (found := _checkpoint_in(path)) is None or (mark := found.mark()) is None:
            held = held_by(path)
            content = "something that is no checkpoint" if held is None else held.kind
            content = "a damaged checkpoint" if held and "training" in held.extras else content
            hint = ""
        else:
            if mark == now and _holds_the_same(path, write):
                return
            if mark.step in self.repeated and (mark.leads_to(now) or now.leads_to(mark)):
                return  # a callback saved it after the last checkpoint
            is_later = mark.step > now.step and now.leads_to(mark)
            content = f"{'a later state of this' if is_later else 'another'} run"
            content += f", at step {mark.step:,}"
        raise occupied(
            f"{printable(path)}: it holds {content}, which would be lost. "
            f"Choose another name, {hint and hint + ', '}or pass overwrite=True to replace it"
        )


def regular_file(file: File) -> str | None:
    """The path of a file that has content, or else None."""
    path = path_of(file)
    return path if path is not None and os.path.isfile(path) and os.path.getsize(path) else None


class _Checkpoint(NamedTuple):
    header: str  # its checksum
    section: Any  # the run, as parsed JSON

    def mark(self) -> Mark | None:
        """None if the run is damaged. This reads the whole history, so it is done only on need."""
        with suppress(*_DAMAGE):
            state = self.section["optimizer"]["state"]
            step, losses = state["steps"], None
            if "trainer" in self.section:
                run = self.section["trainer"]["state"]
                step = run["step"]
                losses = [entry["loss"] for entry in unpacked(decode(run["history"], {}))]
            if type(step) is int:
                return Mark(state.get("origin"), step, losses)
        return None


def _checkpoint_in(path: str) -> _Checkpoint | None:
    """The checkpoint that a file holds, if any. No weights are read."""
    with suppress(*_DAMAGE):
        with open_document(path, verify=False, header_only=True) as document:
            content = document.content
        section = content["extras"]["training"]
        return _Checkpoint(header_checksum(content), section)
    return None


def _holds_the_same(path: str, write: Callable[[IO[bytes]], None]) -> bool:
    def checksums(file: File) -> list[Any]:
        with open_document(file) as document:
            run = document.content["extras"]["training"].get("trainer", {"state": {}})
            run["state"].pop("calls", None)  # a state is the same however many calls led to it
            return [header_checksum(document.content), *map(document.checksum_of, document.tensors)]

    write(replacement := io.BytesIO())
    replacement.seek(0)
    with suppress(FormatError):
        return checksums(path) == checksums(replacement)
    return False
