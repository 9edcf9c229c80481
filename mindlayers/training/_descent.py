"""The step of every optimiser that needs one gradient: check, accumulate, unscale, clip, update."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from mindlayers._backends import Backend, current_backend, to_host
from mindlayers._core.parameter import Parameter
from mindlayers._core.tape import NoGradient
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import COMPLEXES, FLOATS, Array
from mindlayers._errors import InputError, SettingError
from mindlayers.compat.reference.optimizers import Rule, Settings, apply_updates, squared_norm
from mindlayers.serialization.fields import Count, Size
from mindlayers.training._configured import Positive, Rate
from mindlayers.training._optimizer import Gradients, Optimizer, Outcome
from mindlayers.training._scaling import LossScale
from mindlayers.training._signals import uninterrupted
from mindlayers.training._slots import working_dtype, writable

Pairs = list[tuple[Tensor, Array]]


class Descent(Optimizer):
    """`clip_norm` limits the norm of all gradients together, and then `clip_value` each value.

    With `accumulate=n`, every nth step updates, by the mean of the n gradients.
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
        self._outcome: Outcome | None = None  # of the evaluation that `_minimize` is stepping by

    def _moments(self) -> dict[str, float]:
        """The names and first values of the arrays that the rule keeps, in the rule's order."""
        raise NotImplementedError

    def _rule_settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def scale(self, loss: Tensor) -> Tensor:
        if self.loss_scale is None:
            return loss
        self._scaled = True
        scaled: Tensor = loss * self.loss_scale._scale
        return scaled

    def step(self, gradients: Gradients) -> None:
        """Update each tensor in the mapping that `Tape.gradients` gave.

        Frozen parameters are passed over. If anything in the mapping is wrong, nothing changes.
        Ctrl-C takes effect once the step is whole.
        """
        outcome = self._outcome
        weight, halted = (1.0, None) if outcome is None else (outcome.weight, outcome.halted)
        uninterrupted(lambda: self._step(gradients, weight, halted))

    def _supervise(self, step: Callable[[Gradients], Any], gradients: Gradients) -> Any:
        """A subclass's step gets the true gradients. It never sees ones that have overflowed."""
        if self.loss_scale is None:
            return super()._supervise(step, gradients)
        self._refuse_unscaled_loss()
        backend = current_backend()
        scale = self.loss_scale._scale._on(backend)
        with np.errstate(all="ignore"):
            pairs = [
                (t, backend.xp.asarray(g / scale)) for t, g in _checked_pairs(gradients, backend)
            ]
        squares = squared_norm(backend.contexts["float32", False], [g for _, g in pairs])
        true = {tensor: Tensor._wrap(gradient) for tensor, gradient in pairs}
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

    def _step(self, gradients: Gradients, weight: float, halted: Array | None) -> None:
        self._refuse_open_tape()
        self._refuse_unscaled_loss()
        backend = current_backend()
        fault = backend.fault_flag()
        if fault is not None:
            halted = fault if halted is None else halted | fault
        try:
            with np.errstate(all="ignore"):
                pairs = _checked_pairs(gradients, backend)
                if not self._supervising:
                    self._begin_step(gradients)
                elif self.loss_scale is not None:  # `_supervise` took the scale out
                    scale = self.loss_scale._scale._on(backend)
                    pairs = [(t, backend.xp.asarray(g * scale)) for t, g in pairs]
                if self.accumulate == 1 and not self._held_steps:
                    self._update(pairs, 1.0, halted, backend)
                else:
                    self._accumulate(pairs, weight, halted, backend)
        except Exception as error:
            backend.raise_if_out_of_memory(error)
            raise
        self._steps += 1
        self._scaled = False

    def _accumulate(
        self, pairs: Pairs, weight: float, halted: Array | None, backend: Backend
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
        ordered = [sums[t._key] for t in self._slots.tensors() if t._key in sums and _trainable(t)]
        self._update(ordered, 1 / total if total else 1.0, halted, backend)
        self._drop_held()

    def _drop_held(self) -> None:
        for tensor in self._slots.tensors():
            self._slots.of(tensor).pop("accumulated", None)
        self._held_steps, self._held_weight = 0, 0.0

    def _rewind(self, steps: int, updates: int) -> None:
        super()._rewind(steps, updates)
        self._drop_held()

    def _update(self, pairs: Pairs, gain: float, halted: Array | None, backend: Backend) -> None:
        k, xp = backend.contexts["float32", False], backend.xp
        launches = self._launches(pairs, backend)
        factor, skip = None if gain == 1 else xp.full(1, gain, np.float64), halted
        if self.loss_scale is not None or self.clip_norm is not None:
            squares = squared_norm(k, [gradient for _, gradient in pairs])
            scaling = gain if self.loss_scale is None else self.loss_scale._inverse(backend) * gain
            factor = scaling
            if self.clip_norm is not None:
                norm = xp.sqrt(squares) * scaling
                factor = xp.minimum(self.clip_norm / (norm + 1e-6), 1.0) * scaling
            if self.loss_scale is not None:
                overflowed = ~xp.isfinite(squares)
                skip = overflowed.astype(np.int64) if halted is None else halted | overflowed
                self.loss_scale._adjust(overflowed, halted)
        # Marking the weights first holds even if an interrupt stops the update halfway. Marking
        # them afterwards outdates a plan that another thread has made meanwhile.
        for tensor, _ in pairs:
            tensor._overwritten()
        for settings, rows in launches.items():
            weights, gradients, states, steps, storage = map(list, zip(*rows))
            rule = type(self)._rule
            apply_updates(
                k, rule, settings, weights, gradients, states, steps, storage, factor, skip
            )
        for tensor, _ in pairs:
            tensor._overwritten()
        self._updates += 1

    def _launches(self, pairs: Pairs, backend: Backend) -> dict[Settings, list[tuple[Any, ...]]]:
        """The kernel's arguments for each tensor, by settings. All memory is taken here."""
        factor, moments = self._factor(), self._moments()
        shared = {"clip_value": self.clip_value, "maximize": self.maximize, **self._rule_settings()}
        launches: dict[Settings, list[tuple[Any, ...]]] = {}
        settings, first_moment = None, next(iter(moments), None)
        for tensor, gradient in pairs:
            if settings is None or self.groups:
                terms: dict[str, Any] = {
                    name: self._setting(name, tensor) or None
                    for name in ("l1", "l2", "weight_decay")
                }
                settings = Settings(self._setting("lr", tensor) * factor, **terms, **shared)
            slots = self._slots.of(tensor)
            if first_moment and first_moment not in slots:
                slots.pop("step", None)  # momentum that is turned on later has its own first step
            states = tuple(slots.like(name, tensor, backend, v) for name, v in moments.items())
            row = writable(tensor, backend), gradient, states, slots.counter(backend), tensor._dtype
            launches.setdefault(settings, []).append(row)
        return launches


def _trainable(tensor: Tensor) -> bool:
    return not isinstance(tensor, Parameter) or tensor.trainable


def _checked_pairs(gradients: Gradients, backend: Backend) -> Pairs:
    """Each trainable tensor that has a gradient, with it, C-ordered and in the working type."""
    if not isinstance(gradients, Mapping):
        raise InputError(
            "expected the mapping from parameters to gradients that tape.gradients gives, "
            f"found {type(gradients).__name__}"
        )
    pairs = []
    for number, (tensor, given) in enumerate(gradients.items()):
        if not isinstance(tensor, Tensor) or tensor._dtype not in FLOATS:
            found = f"{tensor.dtype} values" if isinstance(tensor, Tensor) else f"{tensor!r:.60}"
            raise InputError(
                f"gradient {number}: expected a parameter or tensor of floats as key, found {found}"
            )
        tensor._readable()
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
            array = backend.adopt(gradient._readable())
            pairs.append((tensor, array.astype(working_dtype(tensor), order="C", copy=False)))
    return pairs
