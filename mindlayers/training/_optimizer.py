"""What all optimisers share: groups, penalties, a schedule, and state that can be saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from mindlayers._backends import current_backend, to_host
from mindlayers._context import scope
from mindlayers._core import habits
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.tape import Tape
from mindlayers._core.tensor import Tensor, TensorLike, as_tensor
from mindlayers._dtypes import Array
from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module.registry import is_built_in
from mindlayers.serialization.checksums import Hasher
from mindlayers.serialization.fields import Count, checked_argument
from mindlayers.training._configured import Configured, Rate, Record
from mindlayers.training._lineage import Lineage, Mark
from mindlayers.training._own_steps import supervised
from mindlayers.training._schedules import Schedule
from mindlayers.training._slots import SlotTable

Sources: TypeAlias = Layer | Tensor | Iterable[Layer | Tensor] | Mapping[Any, Tensor]
Gradients: TypeAlias = Mapping[Tensor, TensorLike]


class Outcome(NamedTuple):
    """One evaluation of an objective.

    `weight` is its batch's share when gradients are accumulated. `halted` is a flag on the device:
    if it is nonzero, the update changes nothing.
    """

    loss: Tensor
    gradients: Gradients
    weight: float = 1.0
    halted: Array | None = None


def _listed(sources: Any) -> list[Any]:
    if isinstance(sources, Mapping):
        return list(sources.values())
    single = isinstance(sources, Layer | Tensor | str) or not isinstance(sources, Iterable)
    return [sources] if single else list(sources)


def tensors_in(sources: Any) -> list[Tensor]:
    """Collect the tensors in a layer, a tensor or a collection of those, without repeats."""
    found: dict[int, Tensor] = {}
    for source in _listed(sources):
        if not isinstance(source, Layer | Tensor):
            raise SettingError(f"expected layers or parameters, found {type(source).__name__}")
        tensors: Sequence[Tensor] = source.parameters() if isinstance(source, Layer) else [source]
        found.update((tensor._key, tensor) for tensor in tensors)
    return list(found.values())


class Group(Configured, type="Group"):
    """Gives some parameters their own learning rate, weight decay or penalties.

    `parameters` is a layer, a parameter, or a collection of them. A setting that is None keeps the
    optimiser's value. If several groups set the same thing for a parameter, the last one wins.

    >>> from mindlayers.layers import Linear
    >>> Group(Linear(2, 3).bias, weight_decay=0)
    Group(parameters=(Parameter(shape=(3,), dtype='float32'),), weight_decay=0.0)
    """

    if TYPE_CHECKING:
        parameters: Sources
    else:
        parameters: tuple[Tensor, ...]
    _: KW_ONLY
    lr: Rate | None = None
    weight_decay: Rate | None = None
    l1: Rate | None = None
    l2: Rate | None = None

    def _checked(self, name: str, value: Any) -> Any:
        if name == "parameters":
            sources = _listed(value)
            value = tensors_in(sources)
            self._entries = [keys for s in sources if (keys := {t._key for t in tensors_in(s)})]
        return super()._checked(name, value)

    def _validate(self) -> None:
        self._keys = frozenset(tensor._key for tensor in tensors_in(self.parameters))

    def _set_state(self, state: Record) -> None:
        self._entries = [set(self._keys)]  # a file does not say which were given as one layer

    def _record(self) -> Record:
        record = super()._record()
        alive = [tensor for tensor in tensors_in(self.parameters) if tensor._data is not None]
        record["settings"]["parameters"] = alive
        return record


@habits.explains(habits.ON_OPTIMIZERS)
class Optimizer(Configured):
    """The base of the optimisers. Settings may be assigned at any time, as in `adam.lr = 1e-4`.

    An optimiser takes no list of parameters: it updates whatever it is given gradients for.
    `schedule` multiplies every rate. `l1` and `l2` add `l1 * sum(abs(w)) + l2 * sum(w ** 2)` to
    what is minimised. `groups` give some parameters other settings.
    """

    lr: Rate = 1e-3
    _: KW_ONLY
    schedule: Schedule | None = None
    groups: Sequence[Group] = ()
    l1: Rate = 0.0
    l2: Rate = 0.0

    _saved = {
        "steps": Count,
        "updates": Count,
        "origin": str | None,
        "tensors": list[dict[str, Tensor]],
    }

    if not TYPE_CHECKING:

        def __init_subclass__(cls, **options: Any) -> None:
            super().__init_subclass__(**options)
            if not is_built_in(next(base for base in cls.__mro__ if "step" in vars(base))):
                cls.step = supervised(cls.step)

        def __init__(self, /, *args: Any, **kwargs: Any) -> None:
            if args and isinstance(args[0], Layer | Iterable) and not isinstance(args[0], str):
                raise SettingError(
                    f"{type(self).__name__}: expected the learning rate first. An optimiser takes "
                    "no parameters: it updates those for which step() is given gradients"
                )
            super().__init__(*args, **kwargs)

    def _start(self) -> None:
        self._steps = self._updates = 0
        self._slots = SlotTable()
        self._lineage = Lineage()  # for `training.save`
        # A digest of the first step's settings, weights and gradients, which tells runs apart.
        self._origin: str | None = None
        self._checked_groups: list[frozenset[int]] = []
        self._supervising = False  # whether a subclass's own `step` is running

    def _checked(self, name: str, value: Any) -> Any:
        if name == "lr" and isinstance(value, Schedule):
            raise SettingError("lr: expected a number; pass the schedule separately, as schedule=")
        return super()._checked(name, value)

    @property
    def steps(self) -> int:
        """The number of steps so far, including those that only accumulated or were skipped."""
        return self._steps

    @property
    def current_lr(self) -> float:
        """The rate of the next update, which is `lr` times the schedule's factor."""
        return self.lr * self._factor()

    def parameters(self) -> list[Tensor]:
        """List the tensors that this optimiser has updated, in the order of their first updates."""
        return self._slots.tensors()

    def scale(self, loss: Tensor) -> Tensor:
        """Multiply `loss` by the loss scale, if there is one. Take the gradients of the result."""
        factor = self._take_scale()
        return loss if factor is None else loss * factor

    def _take_scale(self) -> Tensor | None:
        """The loss scale, if there is one. The caller has to multiply the loss by it."""
        return None

    def step(self, gradients: Gradients) -> None:
        """Update each tensor from its gradient, in the mapping that `Tape.gradients` returns."""
        raise SettingError(
            f"{type(self).__name__} evaluates the loss several times in a step: "
            "call minimize(lambda: loss, parameters)"
        )

    def minimize(
        self, objective: Callable[[], Tensor], sources: Sources, *, training: bool = False
    ) -> Tensor:
        """Take one step that lowers `objective()`, and give its value from before the step.

        `sources` are layers, parameters or other tensors, such as inputs. `training` switches on
        dropout and batch statistics.

        >>> from mindlayers.training import SGD
        >>> x = Tensor(3.0)
        >>> SGD(lr=0.25).minimize(lambda: x * x, x).item(), x.item()
        (9.0, 1.5)
        """
        if not callable(objective):
            raise SettingError(f"expected a function that gives the loss, found {objective!r:.60}")
        tensors = tensors_in(sources)
        first: list[Tape] = []

        def evaluate() -> Outcome:
            with Tape(training) as tape:
                if first and (noise := first[0]._noise) is not None:
                    tape._noise = NoiseStream(noise.seed, noise.step)
                for tensor in tensors:
                    if not isinstance(tensor, Parameter):
                        tape.watch(tensor)
                loss = objective()
                scaled = self.scale(loss)
                if first:
                    tape._updates.clear()  # running statistics move once in a step
                else:
                    first.append(tape)
            return Outcome(loss, tape.gradients(scaled, tensors))

        return self._minimize(evaluate)

    def _minimize(self, evaluate: Callable[[], Outcome]) -> Tensor:
        if type(self).step is Optimizer.step:
            raise SettingError(f"{type(self).__name__}: expected a subclass that defines step()")
        outcome = evaluate()
        self.step(outcome.gradients)
        return outcome.loss

    def _supervise(self, step: Callable[[Gradients], Any], gradients: Gradients) -> Any:
        """Run a subclass's own `step` and count it. If it fails, undo what it has assigned."""
        self._refuse_open_tape()
        self._begin_step(gradients)
        steps = self._steps
        weights = [(p, p._data, p._dtype) for p in gradients if isinstance(p, Parameter)]
        try:
            result = step(gradients)
        except BaseException:
            for weight, values, dtype in weights if self._steps == steps else ():
                weight._replace(values, dtype)
            raise
        if self._steps == steps:  # a built-in step counts itself
            self._steps, self._updates = steps + 1, self._updates + 1
        return result

    def _begin_step(self, gradients: Gradients) -> None:
        """Check the groups when they are new, and note how the run began at its first step."""
        if self._checked_groups != (groups := [group._keys for group in self.groups]):
            self._check_groups_are_stepped({tensor._key for tensor in gradients})
            self._checked_groups = groups
        if not self._steps:
            backend = current_backend()
            tensors = (as_tensor(values) for pair in gradients.items() for values in pair)
            with np.errstate(all="ignore"), backend.explaining_out_of_memory():
                sums = [tensor._on(backend).sum(dtype="float64").reshape(1) for tensor in tensors]
                found = to_host(backend.xp.concatenate(sums)).tobytes() if sums else b""
            self._origin = Hasher(repr(self).encode() + found).hexdigest()

    def _check_groups_are_stepped(self, stepped: set[int]) -> None:
        """Refuse a group that gets no gradient, while weights outside every group do."""
        if stepped <= {key for group in self.groups for key in group._keys}:
            return
        met = stepped | {tensor._key for tensor in self.parameters()}
        for number, group in enumerate(self.groups):
            members = tensors_in(group.parameters)
            frozen = members and not any(getattr(m, "trainable", True) for m in members)
            if not frozen and not group._keys & met:
                raise SettingError(
                    f"{type(self).__name__}: groups[{number}] holds none of the weights in this "
                    "step, so its settings would have no effect. Build the groups from the model "
                    "that is trained. To step parts in turn, give every part a group"
                )

    def _rewind(self, steps: int, updates: int) -> None:
        """Set the counters back, after a GPU has skipped steps whose loss was not finite."""
        self._steps, self._updates = steps, updates

    def _factor(self) -> float:
        if self.schedule is None:
            return 1.0
        factor = self.schedule.factor(self._updates)
        if type(factor) is not float or not 0 <= factor < float("inf"):
            factor = checked_argument(f"{type(self.schedule).__name__}.factor", factor, Rate)
        return factor

    def _setting(self, name: str, tensor: Tensor) -> float:
        """One tensor's value of a setting: that of its last group, or else the optimiser's."""
        for group in reversed(self.groups):
            if tensor._key in group._keys and (value := getattr(group, name)) is not None:
                return float(value)
        return float(getattr(self, name))

    def _refuse_open_tape(self) -> None:
        if scope.tape.get() is not None:
            raise SettingError(
                f"{type(self).__name__}: expected the step after the tape's with block, "
                "found it inside: move it out of the block"
            )

    @property
    def _tensors(self) -> list[Record]:
        return self._slots.records()

    def _set_state(self, state: Record) -> None:
        self._slots.restore(state.pop("tensors"))
        self._lineage.loaded = Mark(state["origin"], state["steps"], None)
        if state["steps"]:
            self._checked_groups = [group._keys for group in self.groups]
        super()._set_state(state)
