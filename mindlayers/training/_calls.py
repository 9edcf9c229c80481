"""The log of a run's calls of `fit`, against which a restarted script is matched.

Each entry holds only the settings that changed, so the settings at any point are the sum of the
entries before it. Old entries are merged, which keeps the log short however many calls there are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mindlayers.serialization.checksums import Hasher
from mindlayers.serialization.fields import Count
from mindlayers.training._settings import (
    WEIGHTS,
    Settings,
    changes,
)

PATIENCE = "patience"
NEW_EPOCH = "new_epoch"
_KEPT_APART = 32  # the latest calls, which are never merged


class Position(NamedTuple):
    step: int
    epoch: int
    batch: int


class Call(NamedTuple):
    end: Position
    before: Settings  # what the script changed before the call, its data included
    during: Settings  # what training and callbacks changed
    first_weights: str | None = None  # a digest of those that a restart would have too
    stopped_by: str | None = None  # PATIENCE, or what `stop_mark` says of a callback
    merged: int | None = None  # in an entry that stands for many calls, their `checksum`


SAVED_CALL = tuple[
    tuple[Count, Count, Count], Settings, Settings, str | None, str | None, Count | None
]


class Asked(NamedTuple):
    """What a new call of `fit` starts with."""

    position: Position
    settings: Settings  # of the trainer and its parts
    data: Settings  # of the rows and the batches
    new_epoch: bool


def summed(calls: Sequence[Call]) -> Settings:
    """The settings as they stood after these calls."""
    settings: Settings = {}
    for call in calls:
        settings |= call.before | call.during
    return settings


def checksum(calls: Sequence[Call]) -> int:
    """A number for all the script's changes and their steps, which merging leaves as it is."""
    total, start = 0, 0
    for call in calls:
        changed = sorted(item for item in call.before.items() if item[0] != WEIGHTS)
        own = Hasher(repr((start, changed)).encode()).intdigest() >> 12 if changed else 0
        total, start = total ^ (own if call.merged is None else call.merged), call.end.step
    return total


class CallLog:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.is_loaded = False  # from a file, and no call has been made since
        self.has_failed = False  # the last call ended in an error or a Ctrl-C
        self._has_checkpoint = False  # some call had one, so a restart may have to replay calls

    @classmethod
    def loaded(cls, calls: Sequence[Sequence[object]]) -> CallLog:
        """The log from a file."""
        log = cls()
        log.is_loaded = log._has_checkpoint = True
        log.calls = [Call(Position(*end), *rest) for end, *rest in calls]  # type: ignore[misc, arg-type]
        return log

    def changes_for(self, asked: Asked) -> Settings:
        """How a call's settings and data differ from those that the last one ended with."""
        known = summed(self.calls)
        now = {NEW_EPOCH: known.get(NEW_EPOCH, "False"), **asked.settings, **asked.data}
        if asked.new_epoch and asked.position.batch:
            now[NEW_EPOCH] = f"True at step {asked.position.step}"
        return changes(known, now)

    def begin(
        self, asked: Asked, has_checkpoint: bool, may_mend: bool, first_weights: Callable[[], str]
    ) -> None:
        """Add a call, unless it changes nothing and only completes the one before it.

        So a run that was broken off and continued has the same file as the unbroken run. With
        `may_mend`, other data counts as a correction of the last call's data.
        """
        calls = self.calls
        self._has_checkpoint |= has_checkpoint
        goes_on = bool(calls) and (self.is_loaded or self.has_failed or not self._has_checkpoint)
        self.is_loaded = self.has_failed = False
        if calls and calls[-1].end.step == (calls[-2].end.step if calls[1:] else 0):
            del calls[-1]  # it took no step, so its changes count as this call's
            goes_on = False
        changed = self.changes_for(asked)
        if goes_on and may_mend and changed.keys() <= {*asked.data, NEW_EPOCH}:
            before = changes(summed(calls[:-1]), calls[-1].before | asked.data)
            calls[-1] = calls[-1]._replace(before=before)
        elif changed or not goes_on:
            calls.append(Call(asked.position, changed, {}, first_weights()))
            self._merge_one()

    def update(self, end: Position, settings: Settings, stopped_by: str | None) -> None:
        """Record where the last call stands."""
        call = self.calls[-1]
        during = changes(summed(self.calls[:-1]) | call.before, settings)
        self.calls[-1] = call._replace(end=end, during=during, stopped_by=stopped_by)

    def _merge_one(self) -> None:
        """Join the call that has just grown old to the entry before it, unless that is the first.

        Merged calls are replayed from what they ask for, so each must have done just that.
        """
        calls, place = self.calls, len(self.calls) - _KEPT_APART - 2
        pair = calls[place : place + 2]
        if place > 0 and all(not c.stopped_by and c.during.keys() <= {WEIGHTS} for c in pair):
            merged = checksum(calls[: place + 2]) ^ checksum(calls[:place])
            before = pair[0].before | pair[1].before
            during = changes(before, summed(pair))
            calls[place : place + 2] = [Call(pair[1].end, before, during, merged=merged)]
