"""Records ops, so that their gradients can be taken. Tapes nest, for gradients of gradients."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._context import scope
from mindlayers._context.blocks import Block
from mindlayers._core.backward import Record, filled, run_backward, slot_of
from mindlayers._core.differentiating import differentiate
from mindlayers._core.facts import Pullback
from mindlayers._core.lineage import Lineage, descent_from, sources_in
from mindlayers._core.op import Op
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.refcount import Counted
from mindlayers._core.tensor import Constant, Tensor, next_key
from mindlayers._dtypes import FLOATS, INEXACT
from mindlayers._errors import InputError, SettingError, TraceError

T = TypeVar("T", bound=Tensor)


class NoGradient(Tensor):
    """The zeros for a source that the value does not depend on. Optimisers leave it as it is."""

    __slots__ = ()


class HasParameters(Protocol):
    """A layer, as far as a tape knows it."""

    def parameters(self) -> list[Parameter]: ...


Source: TypeAlias = HasParameters | Tensor


class Tape(Block):
    """Records ops, so that `gradients` can run them backwards.

    `training=True` switches on dropout and batch statistics. By default a tape keeps the mode of
    the code around it. Running statistics change only when the block ends without an error.

    A tape also records the gradients of the tapes inside it, which gives derivatives of any order.

    >>> x = Tensor(3.0)
    >>> with Tape() as outer:
    ...     with Tape() as inner:
    ...         y = inner.watch(outer.watch(x)) ** 3
    ...     slope = inner.gradients(y, x)[x]
    >>> slope.item(), outer.gradients(slope, x)[x].item()
    (27.0, 18.0)
    """

    def __init__(self, training: bool | None = None) -> None:
        if not isinstance(training, bool | np.bool_ | None):
            raise SettingError(f"Tape: expected True or False as training, found {training!r:.60}")
        self.training, self._inherits_mode = bool(training), training is None
        self._outer: tuple[Tape, ...] = ()  # the tapes around its block, outermost first
        self._witnesses: tuple[Tape, ...] | None = None  # those that were around all its blocks
        self._records: list[Record] = []
        self._followed: set[int] = set()
        self._watched: set[int] = set()
        self._memory_kept: set[int] = set()  # the keys of the tensors that own that memory
        self._overwritten: str | None = None  # describes one of those that has since changed
        self._predicted: dict[int, Any] = {}  # the layers whose `predict` ran in the block
        # Tensor keys, which tell whether a value was computed before, in or after the block.
        self._started_at: int | None = None
        self._ended_at: int | None = None
        self._updates: list[Callable[[], None]] = []
        # By key, the values that running graphs and ended graphs have given to buffers.
        self._staged: dict[int, Tensor] = {}
        self._new_values: dict[int, Tensor] = {}
        self._noise: NoiseStream | None = None  # only the outermost tape's is used
        self._used = False

    def __enter__(self) -> Self:
        around = scope.tape.get()
        outer = () if around is None else around._chain()
        if self in outer:
            raise SettingError("this tape is already recording; open a new one inside it")
        scope.run_deferred_ops()
        if self._inherits_mode:
            self.training = scope.is_training()
        if around is not None:
            self._staged, self._new_values = around._staged, around._new_values
        self._outer, earlier = outer, self._witnesses
        self._witnesses = tuple(tape for tape in outer if earlier is None or tape in earlier)
        key = id(self)
        scope.open_tapes[key] = weakref.ref(self, partial(scope.open_tapes.pop, key))
        self._started_at = next_key() if self._started_at is None else self._started_at
        self._ended_at = None
        scope.tape.set(self)
        return self

    def _undo(self) -> None:
        if scope.tape.get() is self:
            scope.tape.set(self._outer[-1] if self._outer else None)
            self._ended_at = next_key()

    def _leave(self, *failure: Any) -> None:
        super()._leave()
        updates, self._updates, self._staged, self._new_values = self._updates, [], {}, {}
        outer, self._outer = self._outer, ()
        if failure[0] is None and outer:
            outer[-1]._updates += updates
        elif failure[0] is None:
            for update in updates:
                update()
        elif issubclass(failure[0], MemoryError):  # so that a smaller batch has room at once
            self._records, self._used = [], True

    def _chain(self) -> tuple[Tape, ...]:
        """This tape and those around it, outermost first."""
        return (*self._outer, self)

    def watch(self, tensor: T) -> T:
        """Start recording the ops on a tensor, so that it can get a gradient, and return it.

        Trainable parameters are always watched.
        """
        if not isinstance(tensor, Tensor):
            raise InputError(f"expected a Tensor to watch, found {type(tensor).__name__}")
        if tensor.dtype not in FLOATS:
            raise InputError(f"expected a tensor of floats to watch, found {tensor.dtype}")
        if not self._has(tensor):
            self._followed.add(tensor._key)
            self._watched.add(tensor._key)
        return tensor

    def _has(self, value: object) -> bool:
        """Whether this tape itself follows the value."""
        if isinstance(value, Parameter):
            return value.trainable
        return isinstance(value, Tensor) and value._key in self._followed

    def _follows(self, value: object) -> bool:
        """Whether this tape, or one around it, follows the value."""
        return self._has(value) or any(tape._has(value) for tape in self._outer)

    def _apply(
        self, op: Op, operands: list[Any], settings: dict[str, Any], dtype: str, free: bool
    ) -> Any:
        """Make a call of an op, and record it on each open tape that follows an operand."""
        if self._new_values and op.role != "update":
            operands = list(map(self._latest, operands))
        sources = op.gradient_sources(operands) if op.gradient_rule is not None else ()
        tapes = [t for t in self._chain() if not t._used and any(map(t._has, sources))]
        if not tapes:
            return op.evaluate(operands, settings, dtype, free)
        return differentiate(op, operands, settings, dtype, free, tapes)

    def _unseen_in(self, operands: Iterable[Tensor]) -> list[Lineage]:
        """What went into these operands outside this tape, including those it does not follow."""
        return [
            t._lineage if t._key in self._watched else descent_from([t])
            for t in operands
            if t._key in self._watched or not self._has(t)
        ]

    def _record(
        self,
        operands: Sequence[Any],
        result: Tensor | tuple[Tensor, ...],
        pullback: Pullback,
        dtype: str | None,
        sources: Sequence[Tensor],
        reads_them: bool = True,
    ) -> None:
        """Add a call to the tape. `sources` are the operands to which a gradient would pass."""
        slots = [slot_of(v) if self._has(v) else None for v in operands]
        results = result if isinstance(result, tuple) else (result,)
        outputs = list(map(slot_of, results))
        sees_all = not self._watched and None not in slots
        unseen = () if sees_all else self._unseen_in(sources)
        several = outputs if isinstance(result, tuple) else outputs[0]
        self._records.append(Record(slots, several, pullback, dtype, current_backend(), unseen))
        for tensor in (*operands, *results) if reads_them else ():
            if isinstance(tensor, Tensor):
                self._memory_kept.add((tensor if tensor._owner is None else tensor._owner)._key)
        # A weight is listed too, for the sake of the snapshots that share its key.
        self._followed.update([slot.key for slot in slots if slot is not None])
        self._followed.update([slot.key for slot in outputs if slot.dtype in INEXACT])

    def _note_copy(self, source: Tensor, copy: Tensor) -> None:
        """Let the gradient pass through `Tensor(source)`."""
        for tape in self._chain():
            if tape._has(source):
                tape._record([source], copy, lambda g, _: [g], None, [source], reads_them=False)

    def _postpone(self, op: Op, operands: list[Any], settings: dict[str, Any], dtype: str) -> None:
        """Keep an op whose role is "update" until the outermost block has ended well."""
        self._updates.append(partial(op.update, operands, settings, dtype))
        if settings.get("momentum") == 1 and not settings["unbias"]:
            self._stage(*operands[:2])

    def _stage(self, buffer: Parameter, value: Tensor) -> None:
        """Note the value that a buffer will take when the block ends."""
        if not buffer._frozen:
            self._staged[buffer._key] = Constant._wrap(value._data, value._dtype)

    def _publish_staged(self) -> None:
        """Let the rest of the block read the new values, as a second call of the graph must."""
        self._new_values.update(self._staged)

    def _latest(self, operand: Any) -> Any:
        """The operand, or the new value of a buffer that an earlier call has updated."""
        if not isinstance(operand, Parameter) or operand._key not in self._new_values:
            return operand
        if operand.trainable:
            raise InputError(
                f"the model changes {_describe(operand)} as it runs, so it can be called only "
                "once under a tape: join the inputs into one batch"
            )
        return self._new_values[operand._key]

    def _note_overwrite(self, owner: Tensor) -> None:
        if owner._key in self._memory_kept:
            kind = "parameter" if isinstance(owner, Parameter) else "tensor"
            self._overwritten = f"a {kind} of shape {owner._shape}"

    def gradients(
        self,
        scalar: Tensor,
        sources: Source | Iterable[Source] | Mapping[Any, Tensor],
        *,
        keep: bool = False,
    ) -> dict[Tensor, Tensor]:
        """The gradient of `scalar` with respect to each source, in the source's own type.

        A layer stands for its parameters, apart from the frozen ones. A source that `scalar` does
        not depend on gets zeros, and the built-in optimisers then leave it unchanged. The tape
        frees its activations as it goes, so pass `keep=True` if you will call this again.
        """
        if self._used:
            raise SettingError(
                "gradients() has already used up this tape, or it ran out of memory: record a new "
                "one, or pass keep=True to all but the last call"
            )
        if not isinstance(scalar, Tensor) or scalar.size != 1 or scalar.dtype not in FLOATS:
            found = type(scalar).__name__
            if isinstance(scalar, Tensor):
                found = f"{scalar.dtype} of shape {scalar.shape}"
            raise InputError(f"expected a tensor of one float to differentiate, found {found}")
        wanted = self._wanted(sources)
        if wanted:
            self._check_recording(scalar)
            self._check_paths(scalar, wanted)
        self._used = not keep
        try:
            with np.errstate(all="ignore"):
                return copy_context().run(self._run_backward, scalar, wanted)
        except Exception as error:
            current_backend().raise_if_out_of_memory(error)
            raise
        finally:
            if not keep:
                self._records.clear()
                self._predicted.clear()
                self._witnesses = ()
                scope.open_tapes.pop(id(self), None)

    def _run_backward(self, scalar: Tensor, wanted: list[Tensor]) -> dict[Tensor, Tensor]:
        # Only a tape that saw the forward pass can record this one. Any other finds the value's
        # sources in the gradients' lineage, and refuses to differentiate them.
        now = scope.tape.get()
        recorders = [t for t in (now._chain() if now else ()) if t in (self._witnesses or ())]
        scope.tape.set(recorders[-1] if recorders else None)
        records = self._records if self._used else list(self._records)
        found = run_backward(records, slot_of(scalar), list(map(slot_of, wanted)))
        self._check_predictions([source for source, g in zip(wanted, found) if g is None])
        gradients = {}
        lineage = descent_from([scalar])
        for source, gradient in zip(wanted, found):
            if gradient is None:
                gradient = filled(slot_of(source), 0.0)
                gradient.__class__ = NoGradient
            if not recorders:
                gradient._lineage = lineage
            gradients[source] = gradient
        return gradients

    def _check_recording(self, scalar: Tensor) -> None:
        """Refuse a value that this tape did not record, or whose inputs have since changed."""
        tracer = scope.tracer.get()
        if scalar._data is None and not (tracer and tracer.inline):
            raise TraceError("a tape needs values, so its gradients cannot be saved in a graph")
        if not self._has(scalar):
            remedy = "compute the value inside its with block"
            if not self._records and (self._started_at is None or scalar._key < self._started_at):
                raise InputError(f"this tape recorded nothing: {remedy}")
            if self._ended_at is not None and scalar._key > self._ended_at:
                raise InputError(f"this tape had ended when the value was computed: {remedy}")
        if self._overwritten is not None:
            raise InputError(
                f"{self._overwritten} was updated after this tape used it: "
                "take the gradients before the optimiser's step or any other change in place"
            )

    def _check_paths(self, scalar: Tensor, wanted: list[Tensor]) -> None:
        """Refuse a source from which a path to `scalar` runs outside this tape."""
        reaching, unseen = {scalar._key}, self._unseen_in([scalar])
        anywhere = sources_in(unseen + [part for record in self._records for part in record.unseen])
        keys = [key for source in wanted for key in (source._key, ~source._key)]  # see ReadByNumpy
        if {source._key for source in anywhere}.isdisjoint(keys):
            return
        for record in reversed(self._records):
            if any(slot.key in reaching for slot in record.output_slots()):
                reaching.update(slot.key for slot in record.inputs if slot is not None)
                unseen += record.unseen
        cut = {source._key for source in sources_in(unseen)}
        for source in wanted:
            if source._key in cut:
                raise InputError(
                    f"the value depends on {_describe(source)} through a tensor that this tape did "
                    "not record, such as an earlier result or another tape's gradient. Compute "
                    "that tensor inside the with block, after any tape.watch, or pass it through "
                    "ops.stop_gradient to treat it as a constant. For a gradient of a gradient, "
                    "open the inner tape inside this one"
                )
            if ~source._key in cut and source._key not in reaching:
                raise InputError(
                    f"the value depends on {_describe(source)} only through a NumPy function, "
                    "which passes no gradient. Use mindlayers.ops inside the with block, or call "
                    ".numpy() on the weight to treat it as a constant"
                )

    def _check_predictions(self, unreached: list[Tensor]) -> None:
        """Refuse to give zeros for a weight that the block only used through `predict`."""
        for layer in self._predicted.values() if unreached else ():
            own = {parameter._key for parameter in layer.parameters()}
            if any(source._key in own for source in unreached):
                raise InputError(
                    f"{layer._describe()} ran through predict(), which gives no gradients: "
                    "call the layer itself, or leave its weights out of the sources"
                )

    def _wanted(self, sources: Any) -> list[Tensor]:
        wanted = {}
        for source in _with_layers_opened(sources):
            if isinstance(source, Parameter):
                source._check_alive()
                if source.trainable:
                    source._refuse_int8("trained")
            elif not self._has(source):
                raise InputError(
                    "expected each source to be a parameter or a tensor given to tape.watch, "
                    f"found another {type(source).__name__}"
                )
            if self._has(source):
                wanted[source._key] = source
        return list(wanted.values())


def _with_layers_opened(sources: Any) -> Iterator[Any]:
    if isinstance(sources, Tensor | Counted) or not isinstance(sources, Iterable):
        sources = [sources]
    for source in sources.values() if isinstance(sources, Mapping) else sources:
        yield from source.parameters() if hasattr(source, "_members") else [source]


def _describe(source: Tensor) -> str:
    kind = "weight" if isinstance(source, Parameter) else "watched tensor"
    return f"a {kind} of shape {source._shape}"
