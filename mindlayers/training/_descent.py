"""The step of every optimiser that needs one gradient: check, accumulate, unscale, clip, update."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mindlayers._backends import Backend, current_backend, to_host
from mindlayers._compile.step import GradientArrays
from mindlayers._core.op import op
from mindlayers._core.parameter import Parameter
from mindlayers._core.tape import NoGradient
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import COMPLEXES, FLOATS, Array
from mindlayers._errors import InputError, SettingError
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.optimizers import Rule, Settings, apply_updates, squared_norm
from mindlayers.serialization.fields import Count, Size
from mindlayers.training._configured import Positive, Rate
from mindlayers.training._optimizer import Gradients, Optimizer, Outcome
from mindlayers.training._scaling import LossScale
from mindlayers.training._signals import uninterrupted
from mindlayers.training._slots import Buffers, working_dtype

_GROUPED = "lr", "l1", "l2", "weight_decay"  # the settings that a group may change
_grouped_settings = attrgetter(*_GROUPED)


class Update(NamedTuple):
    """All that `update_weights` takes beside the gradients. It is made anew for each update."""

    rule: Rule
    buffers: Buffers
    launches: dict[Settings, list[int] | None]  # the positions that share settings; None for all
    gain: float  # multiplies every gradient
    clip_norm: float | None
    loss_scale: LossScale | None
    halted: Array | None  # if this is nonzero, nothing changes


@op(shape=lambda *_: [], result=lambda _: [], role="update", is_private=True)
def update_weights(k: Context, update: Update, *gradients: Array) -> None:
    """Unscale and clip the gradients, and apply the rule to the weights and moments in place."""
    rule, buffers, launches, gain, clip_norm, loss_scale, skip = update
    factor = None if gain == 1 else k.xp.full(1, gain, np.float64)
    if loss_scale is not None or clip_norm is not None:
        squares = squared_norm(k, gradients)
        factor = gain if loss_scale is None else loss_scale._inverse(current_backend()) * gain
        if clip_norm is not None:
            factor = k.xp.minimum(clip_norm / (k.xp.sqrt(squares) * factor + 1e-6), 1.0) * factor
        if loss_scale is not None:
            overflowed = ~k.xp.isfinite(squares)
            loss_scale._adjust(overflowed, skip)
            skip = overflowed.astype(np.int64) if skip is None else skip | overflowed
    # Marking the weights first holds even if an interrupt stops the update halfway. Marking them
    # afterwards outdates a plan that another thread has made meanwhile.
    for tensor in buffers.tensors:
        tensor._overwritten()
    columns: Any = buffers.weights, gradients, buffers.states, buffers.counters, buffers.storage
    for settings, positions in launches.items():
        chosen = columns if positions is None else [[c[p] for p in positions] for c in columns]
        apply_updates(k, rule, settings, *chosen, factor, skip)  # type: ignore[call-arg]
    for tensor in buffers.tensors:
        tensor._overwritten()


class Descent(Optimizer):
    """The base of the optimisers that update weights from one gradient in each step.

    `clip_norm` limits the norm of all gradients together, and then `clip_value` limits each value.
    With `accumulate=n`, only every nth step updates the weights, by the mean of the n gradients.
    """

    _: KW_ONLY
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    accumulate: Size = 1
    loss_scale: LossScale | None = None
    maximize: bool = False

    _rule: ClassVar[Rule]
    _saved = {**Optimizer._saved, "held_steps": Count, "held_weight": Rate}

    def _start(self) -> None:
        super()._start()
        self._held_steps, self._held_weight = 0, 0.0
        self._scaled = False
        self._outcome: Outcome | None = None  # the evaluation that `_minimize` is now using

    def _moments(self) -> dict[str, float]:
        """The names and first values of the arrays that the rule keeps, in the rule's order."""
        raise NotImplementedError

    def _rule_settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _take_scale(self) -> Tensor | None:
        if self.loss_scale is None:
            return None
        self._scaled = True
        return self.loss_scale._scale

    def step(self, gradients: Gradients) -> None:
        """Update each tensor in the mapping that `Tape.gradients` gave.

        Frozen parameters are skipped. If anything in the mapping is wrong, nothing changes.
        Ctrl-C takes effect after the step has finished.
        """
        outcome = self._outcome
        weight, halted = (1.0, None) if outcome is None else (outcome.weight, outcome.halted)
        uninterrupted(self._step, gradients, weight, halted, Buffers())

    def _supervise(self, step: Callable[[Gradients], Any], gradients: Gradients) -> Any:
        """Give a subclass's step the unscaled gradients, and skip it if they have overflowed."""
        if self.loss_scale is None:
            return super()._supervise(step, gradients)
        self._refuse_unscaled_loss()
        backend = current_backend()
        scale = self.loss_scale._scale._on(backend)
        with np.errstate(all="ignore"):
            tensors, arrays = gradient_arrays(gradients, backend)
            arrays = [backend.xp.asarray(array / scale) for array in arrays]
            squares = squared_norm(backend.contexts["float32", False], arrays)
        true = dict(zip(tensors, map(Tensor._wrap, arrays)))
        if not np.isfinite(to_host(squares)).all():
            return Descent.step(self, true)  # which skips the update and lowers the scale
        return super()._supervise(step, true)

    def _refuse_unscaled_loss(self) -> None:
        if self.loss_scale is not None and not self._scaled:
            raise SettingError(
                f"{type(self).__name__} has a loss scale: expected the gradients of "
                "optimizer.scale(loss), computed inside the tape's with block"
            )

    def _minimize(self, evaluate: Callable[[], Outcome]) -> Tensor:
        self._outcome = outcome = evaluate()
        try:
            self.step(outcome.gradients)  # which a subclass may have overridden
        finally:
            self._outcome = None
        return outcome.loss

    @np.errstate(all="ignore")
    def _step(
        self,
        gradients: Gradients,
        weight: float,
        halted: Array | None,
        buffers: Buffers,
        screen: Callable[[list[Array]], Array | None] | None = None,
    ) -> None:
        """Take a step. `Outcome` explains `weight` and `halted`; `buffers` may be used again.

        `screen` sees the gradients before anything changes. It raises, or gives a new `halted`.
        """
        self._refuse_open_tape()
        self._refuse_unscaled_loss()
        backend = current_backend()
        try:
            tensors, arrays = gradient_arrays(gradients, backend)
            if screen is not None:
                halted = screen(arrays)
            if (fault := backend.fault_flag()) is not None:
                halted = fault if halted is None else halted | fault
            if not self._supervising:
                self._begin_step(gradients)
            elif self.loss_scale is not None:  # `_supervise` took the scale out
                scale = self.loss_scale._scale._on(backend)
                arrays = [backend.xp.asarray(array * scale) for array in arrays]
            if self.accumulate == 1 and not self._held_steps:
                self._update(tensors, arrays, 1.0, halted, buffers, backend)
            else:
                self._accumulate(zip(tensors, arrays), weight, halted, buffers, backend)
        except Exception as error:
            backend.raise_if_out_of_memory(error)
            raise
        self._steps += 1
        if self._scaled:
            self._scaled = False

    def _accumulate(
        self,
        pairs: Iterable[tuple[Tensor, Array]],
        weight: float,
        halted: Array | None,
        buffers: Buffers,
        backend: Backend,
    ) -> None:
        # New sums replace the old only when all exist, so running out of memory loses nothing.
        sums = {}
        for tensor in self._slots.tensors():
            if "accumulated" in (slots := self._slots.of(tensor)):
                sums[tensor._key] = tensor, slots.like("accumulated", tensor, backend)
        for tensor, gradient in pairs:
            self._slots.of(tensor)  # enters it in the table
            share = gradient * weight
            if halted is not None:
                share = backend.xp.where(halted.reshape(()) != 0, share.dtype.type(0), share)
            if tensor._key in sums:
                share += sums[tensor._key][1]
            sums[tensor._key] = tensor, backend.xp.asarray(share)
        total = self._held_weight + weight
        if self._held_steps + 1 < self.accumulate:
            for tensor, held in sums.values():
                self._slots.of(tensor)["accumulated"] = held
            self._held_steps, self._held_weight = self._held_steps + 1, total
            return
        # In the table's order, so that the norm is summed alike after a resume.
        tensors = [t for t in self._slots.tensors() if t._key in sums and _trainable(t)]
        arrays = [sums[tensor._key][1] for tensor in tensors]
        self._update(tensors, arrays, 1 / total if total else 1.0, halted, buffers, backend)
        self._drop_held()

    def _drop_held(self) -> None:
        for tensor in self._slots.tensors():
            self._slots.of(tensor).pop("accumulated", None)
        self._held_steps, self._held_weight = 0, 0.0

    def _rewind(self, steps: int, updates: int) -> None:
        super()._rewind(steps, updates)
        self._drop_held()

    def _update(
        self,
        tensors: list[Tensor],
        gradients: list[Array],
        gain: float,
        halted: Array | None,
        buffers: Buffers,
        backend: Backend,
    ) -> None:
        launches = self._launches(tensors)
        buffers.fill(self._slots, tensors, self._moments(), backend)  # the last allocation
        rule = type(self)._rule
        update = Update(rule, buffers, launches, gain, self.clip_norm, self.loss_scale, halted)
        update_weights.function(backend.contexts["float32", False], update, *gradients)
        self._updates += 1

    def _launches(self, tensors: list[Tensor]) -> dict[Settings, list[int] | None]:
        """The settings as they stand now, each with the positions of the tensors that have them."""
        factor = self._factor()
        shared = self.clip_value, self.maximize
        of_rule = self._rule_settings()

        def settings(lr: float, l1: float, l2: float, decay: float) -> Settings:
            return Settings(lr * factor, *shared, l1 or None, l2 or None, decay or None, **of_rule)

        if not self.groups:
            return {settings(*_grouped_settings(self)): None} if tensors else {}
        launches: dict[Settings, Any] = {}
        for position, tensor in enumerate(tensors):
            own = settings(*(self._setting(name, tensor) for name in _GROUPED))
            launches.setdefault(own, []).append(position)
        return launches


def _trainable(tensor: Tensor) -> bool:
    return not isinstance(tensor, Parameter) or tensor.trainable


def gradient_arrays(gradients: Gradients, backend: Backend) -> tuple[list[Tensor], list[Array]]:
    """Give the trainable tensors that have gradients, and those gradients in the working type."""
    if type(gradients) is GradientArrays:
        tensors, arrays = gradients.reached, gradients.arrays
    else:
        tensors, arrays = _from_mapping(gradients, backend)
    return tensors, [a.astype(working_dtype(t), "C", copy=False) for t, a in zip(tensors, arrays)]


def _from_mapping(gradients: Gradients, backend: Backend) -> tuple[list[Tensor], list[Array]]:
    if not isinstance(gradients, Mapping):
        raise InputError(
            "expected the mapping from parameters to gradients that tape.gradients gives, "
            f"found {type(gradients).__name__}"
        )
    tensors, arrays = [], []
    for number, (tensor, given) in enumerate(gradients.items()):
        if not isinstance(tensor, Tensor) or tensor._dtype not in FLOATS:
            found = f"{tensor.dtype} values" if isinstance(tensor, Tensor) else f"{tensor!r:.60}"
            raise InputError(
                f"gradient {number}: expected a parameter or tensor of floats as key, found {found}"
            )
        tensor._held()  # raises if it has been freed
        try:
            gradient = as_tensor(given)
        except InputError as error:
            raise InputError(f"gradient {number}: {error}") from None
        if gradient.shape != tensor.shape or gradient._dtype in COMPLEXES:
            raise InputError(
                f"gradient {number}: expected real values of shape {tensor.shape}, "
                f"found {gradient.dtype} of shape {gradient.shape}"
            )
        if _trainable(tensor) and type(gradient) is not NoGradient:
            tensors.append(tensor)
            arrays.append(backend.adopt(gradient._readable()))
    return tensors, arrays
