"""Reverse-mode gradients."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from mindlayers._backends import Backend, current_backend
from mindlayers._core import scope
from mindlayers._core.lineage import Lineage, descent_from, sources_in
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.refcount import Counted
from mindlayers._core.tensor import Constant, Tensor, next_key
from mindlayers._dtypes import FLOATS, IN_MEMORY, INEXACT, Array
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Shape
from mindlayers._module.walk import parameters_in
from mindlayers.compat.blocks import Block
from mindlayers.compat.kernel import widen
from mindlayers.compat.linear import sum_over
from mindlayers.compat.rounding import convert

if TYPE_CHECKING:
    from mindlayers._layer.layer import Layer

T = TypeVar("T", bound=Tensor)


class NoGradient(Tensor):
    """The zeros for a source that the value does not depend on. Optimisers leave it as it is."""

    __slots__ = ()


class Slot(NamedTuple):
    """All that a tape keeps of a tensor."""

    key: int
    shape: Shape
    dtype: str


@dataclass(slots=True)
class Backward:
    """Either form of an op's backward pass, in the one form that a tape runs."""

    given: Any
    several: bool
    widens: bool

    def __call__(self, arrived: list[Array], needs: list[bool]) -> Sequence[Array]:
        if self.widens:
            arrived = [widen(g) for g in arrived]
        g = tuple(arrived) if self.several else arrived[0]
        if callable(self.given):
            gradients: Sequence[Array] = self.given(g, needs)
            return gradients
        return [f(g) if need and f is not None else None for f, need in zip(self.given, needs)]


class Record(NamedTuple):
    inputs: list[Slot | None]  # None where no gradient can be wanted
    outputs: list[Slot]
    # From the outputs' gradients, and which inputs need one, to the inputs' gradients.
    backward: Callable[[list[Array], list[bool]], Sequence[Array]]
    backend: Backend
    unseen: Sequence[Lineage] = ()  # what went into its inputs where this tape could not see it


class Tape(Block):
    """Records ops, so that `gradients` can run them backwards, once.

    `training=True` switches on dropout and batch statistics. Running statistics change only when
    the block ends without an error.

    >>> with Tape() as tape:
    ...     x = tape.watch(Tensor(3.0))
    ...     y = x * x
    >>> tape.gradients(y, [x])[x].item()
    6.0
    """

    def __init__(self, training: bool = False) -> None:
        if not isinstance(training, bool | np.bool_):
            raise SettingError(f"Tape: expected True or False as training, found {training!r:.60}")
        self.training = bool(training)
        self._records: list[Record] = []
        self._followed: set[int] = set()
        self._watched: set[int] = set()
        self._memory_kept: set[int] = set()  # the keys of the tensors that own that memory
        self._overwritten: str | None = None  # describes one of those that has since changed
        self._predicted: dict[int, Layer] = {}  # the layers whose `predict` ran in the block
        self._ended_at: int | None = None  # a tensor key
        self._updates: list[Callable[[], None]] = []
        # By key, the values that running graphs and ended graphs have given to buffers.
        self._staged: dict[int, Tensor] = {}
        self._new_values: dict[int, Tensor] = {}
        self._noise: NoiseStream | None = None
        self._used = False

    def __enter__(self) -> Self:
        if scope.tape.get() is not None:
            raise SettingError("a tape is already recording; tapes do not nest")
        scope.run_deferred_ops()
        key = id(self)
        scope.open_tapes[key] = weakref.ref(self, partial(scope.open_tapes.pop, key))
        self._ended_at = None
        scope.tape.set(self)
        return self

    def _undo(self) -> None:
        if scope.tape.get() is self:
            scope.tape.set(None)
            self._ended_at = next_key()

    def _leave(self, *failure: Any) -> None:
        super()._leave()
        updates, self._updates, self._staged, self._new_values = self._updates, [], {}, {}
        if failure[0] is None:
            for update in updates:
                update()

    def watch(self, tensor: T) -> T:
        """Follow a tensor from here on, and give it back. Trainable parameters need no watching."""
        if not isinstance(tensor, Tensor):
            raise InputError(f"expected a Tensor to watch, found {type(tensor).__name__}")
        if tensor.dtype not in FLOATS:
            raise InputError(f"expected a tensor of floats to watch, found {tensor.dtype}")
        if not self._follows(tensor):
            self._followed.add(tensor._key)
            self._watched.add(tensor._key)
        return tensor

    def _follows(self, value: object) -> bool:
        if isinstance(value, Parameter):
            return value.trainable
        return isinstance(value, Tensor) and value._key in self._followed

    def _unseen_in(self, operands: Iterable[Tensor]) -> list[Lineage]:
        """What went into these operands outside this tape, including those it does not follow."""
        return [
            t._lineage if t._key in self._watched else descent_from([t])
            for t in operands
            if t._key in self._watched or not self._follows(t)
        ]

    def _record(self, record: Record, kept: Iterable[Any] = ()) -> None:
        """Add an op to the tape. `kept` has the tensors whose memory its gradient may read."""
        for tensor in kept:
            if isinstance(tensor, Tensor):
                self._memory_kept.add((tensor if tensor._owner is None else tensor._owner)._key)
        self._records.append(record)
        for slot in record.outputs:
            if slot.dtype in INEXACT:
                self._followed.add(slot.key)

    def _note_copy(self, source: Tensor, copy: Tensor) -> None:
        """Let the gradient pass through `Tensor(source)`."""
        if self._follows(source):
            slots: list[Slot | None] = [_slot(source)]
            unseen = self._unseen_in([source])
            self._record(Record(slots, [_slot(copy)], lambda g, _: g, current_backend(), unseen))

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
        sources: Layer | Tensor | Iterable[Layer | Tensor] | Mapping[Any, Tensor],
    ) -> dict[Tensor, Tensor]:
        """The gradient of `scalar` for each source, in the source's own type.

        A layer stands for its parameters. Frozen ones are left out, and a source that `scalar` does
        not depend on gets zeros, which the built-in optimisers pass over.
        """
        if self._used:
            raise SettingError("this tape has given its gradients; record a new one")
        if not isinstance(scalar, Tensor) or scalar.size != 1 or scalar.dtype not in FLOATS:
            found = type(scalar).__name__
            if isinstance(scalar, Tensor):
                found = f"{scalar.dtype} of shape {scalar.shape}"
            raise InputError(f"expected a tensor of one float to differentiate, found {found}")
        wanted = self._wanted(sources)
        if wanted:
            self._check_recording(scalar)
            self._check_paths(scalar, wanted)
        self._used = True
        backend = current_backend()
        try:
            with np.errstate(all="ignore"):
                seed = backend.xp.ones(scalar.shape, IN_MEMORY[scalar.dtype])
                found_for = self._backward({scalar._key: seed}, {source._key for source in wanted})
                self._check_predictions([s for s in wanted if s._key not in found_for])
                arrays = _distinct([found_for.pop(source._key, None) for source in wanted])
                gradients = {
                    source: (NoGradient if g is None else Tensor)._wrap(
                        _finish(g, _slot(source), backend), source.dtype
                    )
                    for source, g in zip(wanted, arrays)
                }
        except Exception as error:
            backend.raise_if_out_of_memory(error)
            raise
        finally:
            self._records.clear()
            self._predicted.clear()
            scope.open_tapes.pop(id(self), None)
        lineage = descent_from([scalar])
        for gradient in gradients.values():
            gradient._lineage = lineage
        return gradients

    def _check_recording(self, scalar: Tensor) -> None:
        """Refuse a value that this tape did not record, or whose inputs have since changed."""
        if not self._follows(scalar):
            remedy = "compute the value inside its with block"
            if not self._records:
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
        if {source._key for source in anywhere}.isdisjoint([source._key for source in wanted]):
            return
        for record in reversed(self._records):
            if any(slot.key in reaching for slot in record.outputs):
                reaching.update(slot.key for slot in record.inputs if slot is not None)
                unseen += record.unseen
        cut = {source._key for source in sources_in(unseen)}
        for source in wanted:
            if source._key in cut:
                raise InputError(
                    f"the value depends on {_describe(source)} through a tensor that this tape did "
                    "not record, such as an earlier result or another tape's gradient. Compute "
                    "that tensor inside the with block, after any tape.watch, or pass it through "
                    "ops.stop_gradient to treat it as a constant. Gradients of gradients are not "
                    "supported"
                )

    def _check_predictions(self, unreached: list[Tensor]) -> None:
        """Refuse to give zeros for a weight that the block only used through `predict`."""
        for layer in self._predicted.values() if unreached else ():
            own = {parameter._key for parameter in parameters_in(layer).values()}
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
            elif not self._follows(source):
                raise InputError(
                    "expected each source to be a parameter or a tensor given to tape.watch, "
                    f"found another {type(source).__name__}"
                )
            if self._follows(source):
                wanted[source._key] = source
        return list(wanted.values())

    def _backward(self, gradients: dict[int, Array], sources: set[int]) -> dict[int, Array]:
        needed = set(sources)
        for record in self._records:
            if not needed.isdisjoint([slot.key for slot in record.inputs if slot is not None]):
                needed.update([slot.key for slot in record.outputs])
        # Popping a record drops its closures, and with them its activations.
        while self._records:
            _propagate(self._records.pop(), gradients, needed, sources)
        return gradients


def _with_layers_opened(sources: Any) -> Iterator[Any]:
    if isinstance(sources, Tensor | Counted) or not isinstance(sources, Iterable):
        sources = [sources]
    for source in sources.values() if isinstance(sources, Mapping) else sources:
        yield from parameters_in(source).values() if hasattr(source, "_members") else [source]


def _describe(source: Tensor) -> str:
    kind = "weight" if isinstance(source, Parameter) else "watched tensor"
    return f"a {kind} of shape {source._shape}"


def _slot(tensor: Tensor) -> Slot:
    return Slot(tensor._key, tensor.shape, tensor._dtype)


def _propagate(
    record: Record, gradients: dict[int, Array], needed: set[int], sources: set[int]
) -> None:
    arrived = [
        gradients.get(slot.key) if slot.key in sources else gradients.pop(slot.key, None)
        for slot in record.outputs
    ]
    needs = [slot is not None and slot.key in needed for slot in record.inputs]
    if not any(needs) or not [g for g in arrived if g is not None]:
        return
    arrived = [_finish(g, slot, record.backend) for g, slot in zip(arrived, record.outputs)]
    for slot, need, g in zip(record.inputs, needs, record.backward(arrived, needs)):
        if slot is None or not need or g is None:
            continue
        if g.shape != slot.shape:
            g = _sum_to(g, slot.shape, record.backend)
        earlier = gradients.get(slot.key)
        if earlier is not None:
            g = widen(record.backend.adopt(earlier)) + g
        gradients[slot.key] = np.asarray(g) if isinstance(g, np.generic) else g


def _finish(gradient: Array | None, slot: Slot, backend: Backend) -> Array:
    """A fully summed gradient, rounded to its tensor's type."""
    if gradient is None:
        return backend.xp.zeros(slot.shape, IN_MEMORY[slot.dtype])
    return convert(backend.contexts[slot.dtype, False], backend.adopt(gradient), slot.dtype)


def _sum_to(gradient: Array, shape: Shape, backend: Backend) -> Array:
    """Undo broadcasting."""
    extra = gradient.ndim - len(shape)
    axes = tuple(axis for axis in range(gradient.ndim) if axis < extra or shape[axis - extra] == 1)
    return sum_over(backend.contexts["float32", False], gradient, axes).reshape(shape)


def _distinct(gradients: list[Array | None]) -> list[Array | None]:
    """Copy views and repeats, so that writing to one gradient cannot change another."""
    seen: set[int] = set()
    distinct = []
    for g in gradients:
        if g is not None:
            owner = id(g if g.base is None else g.base)
            broadcast = 0 in g.strides
            g = g.copy() if owner in seen or broadcast else g
            seen.add(owner)
        distinct.append(g)
    return distinct
