"""Joins the scores, the check for NaN and the update to a step's pass, for a GPU to replay."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from mindlayers._backends import Backend, current_backend
from mindlayers._compact import stored_array
from mindlayers._compile.ending import Ending
from mindlayers._compile.step import CapturedStep
from mindlayers._compile.step_deferral import Number
from mindlayers._context import scope
from mindlayers._core.random import NoiseStream
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._tree import leaves, map_leaves
from mindlayers.training._batch_gradients import Part
from mindlayers.training._descent import Descent, Update, update_weights
from mindlayers.training._optimizer import Optimizer
from mindlayers.training._samples import Samples
from mindlayers.training._scaling import LossScale
from mindlayers.training._scores import Scorer
from mindlayers.training._slots import Buffers, working_dtype


class WholeStep:
    """Takes the steps of one call of `fit` that can be replayed from the batch to the update.

    `statistics` are the running statistics that the stepper can roll back.
    """

    def __init__(
        self,
        scorer: Scorer,
        samples: Samples,
        statistics: Sequence[Tensor],
        buffers: Buffers,
    ) -> None:
        self._scorer, self._samples, self._buffers = scorer, samples, buffers
        self._rolled_back = set(map(id, statistics))
        self._zeros: dict[Backend, Array] = {}

    @np.errstate(all="ignore")
    def take(
        self,
        optimizer: Descent,
        flag: Callable[[Array, list[Array]], Array],
        halted: Array | None,
        part: Part,
        columns: list[Tensor],
        noise: NoiseStream,
        step: CapturedStep,
        inputs: Sequence[Tensor],
        layout: Any,
    ) -> tuple[Array, Array] | None:
        """Take the step and give its totals and the new `halted`, or do nothing and give None.

        `flag` is the stepper's check for NaN, and `halted` tells whether an earlier step failed it.
        """
        replay, backend, buffers = step.replay, current_backend(), self._buffers
        if replay is None or not step.reached or not _only_updates(optimizer):
            return None
        if not self._rolled_back.issuperset(map(id, replay.statistics)):
            return None
        if layout is not None and any(type(leaf) is not Number for leaf in leaves(layout)):
            return None
        scorer, split, loss_scale = self._scorer, self._samples.split, optimizer.loss_scale
        has_metrics, given, rows = len(scorer.names) > 1, None, part.rows
        if has_metrics:
            given, rows = split(part.columns)[1], self._samples.scored_rows(part.columns)
        if (scores_key := scorer.replay_key(given, rows)) is None:
            return None
        launches, rule = optimizer._launches(step.reached), type(optimizer)._rule

        def function(reported: Any, gradients: list[Array], tensors: list[Tensor]) -> list[Array]:
            if layout is not None:
                in_order = iter(reported)
                reported = map_leaves(lambda _: next(in_order), layout)
            loss, outputs = reported if has_metrics else (reported, None)
            targets = split(tensors[-len(columns) :])[1] if has_metrics else None
            weight = replay.whole_steps.number(part.weight)
            totals = scorer.totals(loss, outputs, targets, given, rows, weight)
            pairs = zip(step.reached, gradients)
            gradients = [g.astype(working_dtype(w), "C", copy=False) for w, g in pairs]
            skip = flag(totals, gradients) | tensors[0]._data | tensors[1]._data
            if (fault := backend.fault_flag()) is not None:
                skip |= fault
            skip = backend.xp.minimum(skip, 1)  # a graph gives its checks other numbers
            update = Update(rule, buffers, launches, 1.0, optimizer.clip_norm, loss_scale, skip)
            return [skip, totals, *_updated(backend, update, gradients, tensors[2:4])]

        with backend.explaining_out_of_memory():
            buffers.fill(optimizer._slots, step.reached, optimizer._moments(), backend)
            flags = halted, backend.fault_flag()
            tensors = [Tensor._wrap(self._zero(backend) if f is None else f) for f in flags]
            tensors += [] if loss_scale is None else [loss_scale._scale, loss_scale._streak]
            tensors += columns if has_metrics else []
            groups = [(s._replace(lr=0.0), p and tuple(p)) for s, p in launches.items()]
            key = scores_key, repr(layout), rule, optimizer.clip_norm, _key_of(loss_scale), *groups
            numbers = [part.weight, *(settings.lr for settings in launches)]
            changes = [*map(stored_array, buffers.weights), *buffers.counters]
            changes += [array for states in buffers.states for array in states]
            ending = Ending(function, tensors, key, numbers, changes)
            for tensor in buffers.tensors:  # before and after, as `update_weights` explains
                tensor._overwritten()
            results = step.with_ending(inputs, noise, ending)
        if results is None:
            return None
        for tensor in buffers.tensors:
            tensor._overwritten()
        if loss_scale is not None:
            loss_scale._scale, loss_scale._streak = map(Tensor._wrap, results[2:])
        optimizer._updates += 1
        optimizer._steps += 1
        optimizer._scaled = False
        return results[1], results[0]

    def _zero(self, backend: Backend) -> Array:
        if backend not in self._zeros:
            self._zeros[backend] = backend.xp.zeros(1, np.int64)
        return self._zeros[backend]


def _only_updates(optimizer: Descent) -> bool:
    """Whether the next step is a plain update, with nothing to accumulate or to check first."""
    return (
        optimizer.accumulate == 1
        and not optimizer._held_steps
        and optimizer._steps > 0
        and optimizer._checked_groups == [group._keys for group in optimizer.groups]
        and type(optimizer).scale is Optimizer.scale
        and scope.tape.get() is None
    )


def _key_of(scale: LossScale | None) -> Hashable:
    if scale is None:
        return None
    return scale.growth_factor, scale.backoff_factor, scale.growth_interval


def _updated(
    backend: Backend, update: Update, gradients: list[Array], scale_state: list[Tensor]
) -> list[Array]:
    """Update the weights. A loss scale stays as it is, and its next state is given instead."""
    k, loss_scale = backend.contexts["float32", False], update.loss_scale
    if loss_scale is None:
        update_weights.function(k, update, *gradients)
        return []
    before = loss_scale._scale, loss_scale._streak
    try:
        loss_scale._scale, loss_scale._streak = scale_state
        update_weights.function(k, update, *gradients)
        return [loss_scale._scale._data, loss_scale._streak._data]
    finally:
        loss_scale._scale, loss_scale._streak = before
