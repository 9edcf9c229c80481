"""`predict`: find or make the plan for these inputs, and run it."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from mindlayers._backends import HOST, current_backend, host_only
from mindlayers._core import calling, scope
from mindlayers._core.layer import Layer
from mindlayers._core.program import Value
from mindlayers._core.structure import leaves, map_leaves
from mindlayers._core.symbolic import is_symbolic
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import MindLayersError
from mindlayers._inference.cache import Plans, Schedule
from mindlayers.compat.threads import available_threads, limited_blas

_PLAIN = (type(None), bool, int, float, str)


def predict(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if layer._host_only and current_backend() is not HOST:
        with host_only():
            return predict(layer, args, kwargs)
    if layer._freed_at is None and scope.tracer.get() is None:
        try:
            schedule, inputs = _schedule_for(layer, args, kwargs)
            if schedule is not None:
                outputs = _run(schedule, inputs)
                if type(schedule.structure) is Value:
                    return outputs[0]
                found = iter(outputs)
                return map_leaves(
                    lambda o: next(found) if type(o) is Value else o, schedule.structure
                )
        except MemoryError:
            raise
        except MindLayersError:
            pass  # the plain route raises it again, and knows in which layer
    return _op_by_op(layer, args, kwargs)


@np.errstate(all="ignore")
def _run(schedule: Schedule, inputs: list[Array]) -> list[Array]:
    try:
        return schedule(inputs)
    except Exception as error:
        current_backend().raise_if_out_of_memory(error)
        raise


def _op_by_op(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with scope.using(scope.tape, None), scope.using(scope.running, None), limited_blas():
        outputs = layer(*args, **kwargs)
    return map_leaves(lambda o: Tensor.numpy(o) if isinstance(o, Tensor) else o, outputs)


def _schedule_for(
    layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Schedule | None, list[Array]]:
    backend, threads = current_backend(), available_threads()
    plans: Plans | None = layer._cache.get("plans")
    if (
        plans is None
        or plans.backend is not backend
        or (plans.checked_at != scope.Changes.values and not plans.still_fit())
    ):
        plans = layer._cache["plans"] = Plans(layer, backend)

    signature: Hashable
    if len(args) == 1 and not kwargs and type(x := args[0]) is np.ndarray and x.dtype.isnative:
        signature, inputs = (threads, x.shape, x.dtype), [x]  # the usual call, kept short
    else:
        args, kwargs = calling.as_inputs(layer, args, kwargs)
        given = list(leaves((args, kwargs)))
        if not all(isinstance(v, (Tensor, *_PLAIN)) and not is_symbolic(v) for v in given):
            return None, []
        outline = map_leaves(
            lambda v: (v.shape, v.dtype) if isinstance(v, Tensor) else v, (args, kwargs)
        )
        signature = threads, repr(outline)
        inputs = [v._readable() for v in given if isinstance(v, Tensor)]
        if backend is HOST:
            inputs = list(map(HOST.adopt, inputs))
    try:
        return plans.by_signature[signature], inputs
    except KeyError:
        return plans.add(signature, layer, calling.as_inputs(layer, args, kwargs), threads), inputs
