"""Limited-memory BFGS."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers.compat.reference.rounding import convert
from mindlayers.serialization.fields import Size
from mindlayers.training._configured import Rate, Record
from mindlayers.training._line_search import Point, strong_wolfe
from mindlayers.training._optimizer import Optimizer, Outcome
from mindlayers.training._signals import uninterrupted
from mindlayers.training._slots import working_dtype, writable

_PROBES = 25  # in one line search
_LEAST_CURVATURE = 1e-10


class _Problem:
    """The objective, penalties included, as a function of all its tensors in one vector."""

    def __init__(self, optimizer: Optimizer, evaluate: Callable[[], Outcome]) -> None:
        self.backend = current_backend()
        self.evaluate = evaluate
        self.first = evaluate()
        self.evaluations = 1
        self.tensors = list(self.first.gradients)
        self.dtype = max(map(working_dtype, self.tensors), default="float32")
        self.penalties = [
            (optimizer._setting("l1", tensor), optimizer._setting("l2", tensor))
            for tensor in self.tensors
        ]

    def _joined(self, arrays: list[Array]) -> Array:
        return self.backend.xp.concatenate([a.reshape(-1).astype(self.dtype) for a in arrays])

    def position(self) -> Array:
        return self._joined([tensor._on(self.backend) for tensor in self.tensors])

    def move_to(self, position: Array) -> None:
        start = 0
        for tensor in self.tensors:
            values = position[start : start + tensor.size].reshape(tensor.shape)
            k = self.backend.contexts[tensor.dtype, False]
            tensor._overwritten()  # before as well as after, so that no interrupt can skip it
            writable(tensor, self.backend)[...] = convert(k, values, tensor.dtype)
            tensor._overwritten()
            start += tensor.size

    def read(self, outcome: Outcome) -> tuple[float, Array]:
        xp, value, gradients = self.backend.xp, float(outcome.loss), []
        for tensor, (l1, l2) in zip(self.tensors, self.penalties):
            gradient = outcome.gradients[tensor]
            assert isinstance(gradient, Tensor)
            gradients.append(gradient._on(self.backend))
            if l1 or l2:
                weight = tensor._on(self.backend).astype(np.float64)
                value += float((l1 * xp.abs(weight) + l2 * weight * weight).sum())
                gradients[-1] = gradients[-1] + l1 * xp.sign(weight) + 2 * l2 * weight
        return value, self._joined(gradients)

    def probe(self, start: Array, direction: Array, distance: float) -> Point:
        self.move_to(start + distance * direction)
        self.evaluations += 1
        value, gradient = self.read(self.evaluate())
        return Point(distance, value, float(gradient @ direction), gradient)


class LBFGS(Optimizer, type="LBFGS"):
    """Limited-memory BFGS, for a smooth loss over all of the data. Use it through `minimize`.

    A step makes up to `max_iter` iterations, and evaluates the loss about `max_eval` times, which
    defaults to `1.25 * max_iter`. With `line_search_fn=None`, it moves by `lr` without a search.
    Its `groups` may set only `l1` and `l2`.

    >>> x = Tensor([0.0, 0.0])
    >>> _ = LBFGS().minimize(lambda: ((x - [1.0, 2.0]) ** 2).sum(), x)
    >>> x.numpy().round(6)
    array([1., 2.])
    """

    lr: Rate = 1.0
    max_iter: Size = 20
    max_eval: Size | None = None
    tolerance_grad: Rate = 1e-7
    tolerance_change: Rate = 1e-9
    history_size: Size = 100
    line_search_fn: Literal["strong_wolfe"] | None = "strong_wolfe"

    _saved = {
        **Optimizer._saved,
        "history": list[tuple[Tensor, Tensor]],
        "last": tuple[Tensor, Tensor] | None,
    }

    def _start(self) -> None:
        super()._start()
        self._history: list[tuple[Tensor, Tensor]] = []  # moves, and the changes of gradient
        self._last: tuple[Tensor, Tensor] | None = None  # a move, and the gradient before it

    def _validate(self) -> None:
        if any(g.lr is not None or g.weight_decay is not None for g in self.groups):
            raise SettingError("groups: expected only l1 and l2, found lr or weight_decay")

    def _set_state(self, state: Record) -> None:
        super()._set_state(state)
        size = sum(tensor.size for tensor in self.parameters())
        for vector in (v for pair in (*self._history, self._last or ()) for v in pair):
            if vector.shape != (size,) or vector.dtype not in ("float32", "float64"):
                raise SettingError(
                    f"history: expected vectors of {size} floats, "
                    f"found {vector.dtype} of shape {vector.shape}"
                )

    def _state(self) -> Record:
        if self._last and self._last[0].size != sum(t.size for t in self.parameters()):
            self._history, self._last = [], None  # some of its tensors have been freed
        return super()._state()

    def _minimize(self, evaluate: Callable[[], Outcome]) -> Tensor:
        self._refuse_open_tape()
        if type(self).step is not Optimizer.step:
            raise SettingError(
                f"{type(self).__name__}: LBFGS never calls step(), so overriding it has no effect"
            )
        problem = _Problem(self, evaluate)
        self._begin_step(problem.first.gradients)
        if any(tensor.size for tensor in problem.tensors):
            self._adopt(problem.tensors)
            with problem.backend.explaining_out_of_memory(), np.errstate(all="ignore"):
                self._iterate_or_undo(problem)
        self._steps += 1
        self._updates += 1
        return problem.first.loss

    def _iterate_or_undo(self, problem: _Problem) -> None:
        start, history, last = problem.position(), list(self._history), self._last
        try:
            self._iterate(problem)
        except BaseException:
            uninterrupted(lambda: problem.move_to(start))
            self._history, self._last = history, last
            raise

    def _adopt(self, tensors: list[Tensor]) -> None:
        """Optimise these tensors from now on. The history is dropped if it is about other ones."""
        if [t._key for t in tensors] != [t._key for t in self.parameters()]:
            self._slots, self._history, self._last = type(self._slots)(), [], None
            for tensor in tensors:
                self._slots.of(tensor)

    def _iterate(self, problem: _Problem) -> None:
        value, gradient = problem.read(problem.first)
        if not math.isfinite(value + float(abs(gradient).sum())):
            raise InputError(f"LBFGS: expected a finite loss and gradient, found a loss of {value}")
        max_eval = self.max_eval or self.max_iter * 5 // 4
        for iteration in range(1, self.max_iter + 1):
            if float(abs(gradient).max()) <= self.tolerance_grad:
                return
            distance = self.current_lr
            if self._last is None and not self._history:
                distance *= min(1.0, 1 / float(abs(gradient).sum()))
            direction = self._direction(gradient)
            origin = Point(0.0, value, float(gradient @ direction), gradient)
            if not origin.slope < -self.tolerance_change:
                return
            start, longest = problem.position(), float(abs(direction).max())
            probe = partial(problem.probe, start, direction)
            if self.line_search_fn is not None:
                resolution = self.tolerance_change / longest
                point = strong_wolfe(probe, origin, distance, _PROBES, resolution)
            elif iteration < self.max_iter:
                point = probe(distance)
            else:
                point = origin._replace(distance=distance)
            problem.move_to(start + point.distance * direction)
            if not point.distance:
                self._history = []  # it led nowhere, so the next step follows the gradient
                return
            self._last = Tensor._wrap(point.distance * direction), Tensor._wrap(gradient)
            change = min(point.distance * longest, abs(point.value - value))
            if change <= self.tolerance_change or problem.evaluations >= max_eval:
                return
            value, gradient = point.value, point.gradient

    def _direction(self, gradient: Array) -> Array:
        """Minus the gradient times the estimated inverse Hessian, by the two-loop recursion."""
        backend = current_backend()
        if self._last is not None:
            move, change = self._last[0], gradient - self._last[1]._on(backend)
            if float(move._on(backend) @ change) > _LEAST_CURVATURE:
                self._history.append((move, Tensor._wrap(change)))
            self._last = None
        del self._history[: -self.history_size]
        pairs = [(move._on(backend), change._on(backend)) for move, change in self._history]
        curvatures = [move @ change for move, change in pairs]
        direction, shares = -gradient, []
        for (move, change), curvature in zip(pairs[::-1], curvatures[::-1]):
            shares.append(move @ direction / curvature)
            direction -= shares[-1] * change
        if pairs:
            direction *= curvatures[-1] / (pairs[-1][1] @ pairs[-1][1])
        for (move, change), curvature, share in zip(pairs, curvatures, shares[::-1]):
            direction += (share - change @ direction / curvature) * move
        return direction
