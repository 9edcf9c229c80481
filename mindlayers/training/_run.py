"""A training run: its settings, where it stands, and how both are written to a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mindlayers._compile.step_cache import StepCache
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError, printable
from mindlayers._layer.layer import Layer
from mindlayers.serialization.fields import Count, Size
from mindlayers.training._calls import PATIENCE, SAVED_CALL, Call, CallLog, Position
from mindlayers.training._checkpoints import File, write_run
from mindlayers.training._configured import Record
from mindlayers.training._given_scores import saved_scores
from mindlayers.training._history import SAVED_HISTORY, HistoryPacker, unpacked
from mindlayers.training._lineage import Lineage, Mark
from mindlayers.training._order import Layout
from mindlayers.training._rows import Piece, merge
from mindlayers.training._schedules import PlateauSchedule
from mindlayers.training._settings import settings_of, settings_of_layout
from mindlayers.training._setup import Setup

# The fields of `RunState` that a checkpoint holds, with their types. "calls" stands for the log.
SAVED_STATE = {
    "step": Count,
    "epoch": Count,
    "batch": Count,
    "layout": tuple[Size, Size, bool, bool] | None,
    "data": str | None,
    "calls": list[SAVED_CALL],
    "totals": list[float],
    "kept": list[list[Tensor]],
    "history": SAVED_HISTORY,
    "best": tuple[str, float, Size] | None,
    "basis": str | None,
    "to_beat": float | None,
    "waited": Count,
    "best_model": Layer | None,
}


@dataclass(eq=False)
class RunState:
    """Everything about a run that training changes, apart from the weights and the optimiser."""

    totals: list[float]  # for each score, this epoch's total and weight so far
    step: int = 0
    epoch: int = 0
    batch: int = 0  # within the epoch
    layout: tuple[int, int, bool, bool] | None = None  # the latest `Layout`
    data: str | None = None  # a digest of the latest rows
    kept: list[Piece] = field(default_factory=list)  # this epoch's rows, if a metric needs them all
    history: list[dict[str, float]] = field(default_factory=list)
    best: tuple[str, float, int] | None = None  # the best score's name, value and epoch
    basis: str | None = None  # which score that is, and of which data
    to_beat: float | None = None  # the score from which patience counts
    waited: int = 0  # epochs since that score
    best_model: Layer | None = None
    log: CallLog = field(default_factory=CallLog)

    # The rest is never saved.
    lineage: Lineage = field(default_factory=Lineage)
    packer: HistoryPacker = field(default_factory=HistoryPacker)
    programs: StepCache = field(default_factory=StepCache)
    ahead: Saved | None = None  # the file whose calls the script is repeating
    is_fitting: bool = False
    stop_wanted: bool = False
    stopped_by: str | None = None  # the mark of the callback that asked to stop

    @property
    def position(self) -> Position:
        return Position(self.step, self.epoch, self.batch)

    def start_epoch(self) -> None:
        self.batch, self.totals, self.kept = 0, [0.0] * len(self.totals), []


class Run(NamedTuple):
    """A run's settings together with its state."""

    setup: Setup
    state: RunState

    @property
    def stopped_early(self) -> bool:
        return self.setup.patience is not None and self.state.waited >= self.setup.patience

    @property
    def plateau(self) -> PlateauSchedule | None:
        """The part of the optimiser's schedule that follows a score."""
        schedule = self.setup.optimizer.schedule
        return None if schedule is None else schedule._plateau()

    def mark(self) -> Mark:
        losses = [entry.get("loss") for entry in self.state.history]
        return Mark(self.setup.optimizer._origin, self.state.step, losses)

    def update_log(self, stopped_by: str | None) -> None:
        """Record in the log where the last call of `fit` stands."""
        cause = PATIENCE if self.stopped_early else stopped_by
        self.state.log.update(self.state.position, settings_of(self.setup), cause)

    def load_log(self, calls: list[Any]) -> None:
        """Take the log from a file. A run that has none counts as one call, on unknown data."""
        state = self.state
        state.log = CallLog.loaded(calls)
        if not calls:
            layout = settings_of_layout(Layout(*state.layout)) if state.layout else {}
            state.log.calls.append(Call(state.position, settings_of(self.setup) | layout, {}))

    def saved_state(self) -> Record:
        """The state as a checkpoint holds it."""
        state = self.state
        if state.is_fitting:
            self.update_log(state.stopped_by)
        calls = [(tuple(end), *rest) for end, *rest in state.log.calls]
        values = {**vars(state), "calls": calls, "kept": merge(state.kept)}
        values["history"] = state.packer.packed(state.history)
        return {name: values[name] for name in SAVED_STATE}

    def restore_state(self, saved: Record) -> None:
        """Take over what `saved_state` gave, which may come from any file."""
        batches = 0 if saved["layout"] is None else Layout(*saved["layout"]).batch_count
        if len(saved["totals"]) != len(self.state.totals):
            raise SettingError("totals: expected two numbers for the loss and for each metric")
        if saved["batch"] > batches:
            raise SettingError(f"batch: expected at most {batches}, found {saved['batch']}")
        vars(self.state).update({name: value for name, value in saved.items() if name != "calls"})
        self.state.history, self.state.packer = unpacked(saved["history"]), HistoryPacker()
        self.load_log(saved["calls"])
        self.state.lineage.loaded = self.mark()

    def write(self, path: File, *, durable: bool = False) -> None:
        """Write a checkpoint, whatever the file holds now."""
        setup, apart = self.setup, ("model", "optimizer", "average")
        settings = {name: getattr(setup, name) for name in setup._fields if name not in apart}
        settings |= saved_scores(setup.loss, setup.metrics)
        parts = {} if setup.average is None else {"average": setup.average._record()}
        state = self.saved_state()
        record = {"type": "Trainer", "settings": settings, "parts": parts, "state": state}
        write_run(path, setup.model, setup.optimizer, {"trainer": record}, durable=durable)

    def check_may_replace(self, path: File, hint: str) -> None:
        """Refuse a file that holds anything but an earlier state of this run."""
        self.state.lineage.check(path, self.mark(), self.write, hint)

    def replace_file(self, path: File, *, durable: bool, overwrite: bool) -> None:
        if not overwrite:
            self.check_may_replace(path, "continue it with Trainer.load")
        self.write(path, durable=durable)
        self.state.lineage.note(path)


class Saved(NamedTuple):
    """A checkpoint that is further on than the run of the script."""

    path: str
    run: Run

    def mismatch(self, difference: str) -> SettingError:
        return SettingError(
            f"cannot resume from {self.path!r}, which differs from this script. "
            f"{printable(difference)}. To change a run, open it with Trainer.load; to start anew, "
            "choose another checkpoint"
        )
