"""`predict`: find or make the plan for these inputs, and run it."""

import contextvars
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from mindlayers._backends import HOST, current_backend, host_only
from mindlayers._compile.cache import Plans, Schedule
from mindlayers._compile.deferral import Deferral
from mindlayers._context import scope
from mindlayers._core.narrowing import without_overflow
from mindlayers._core.symbolic import is_symbolic
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers._errors import MindLayersError
from mindlayers._host.threads import available_threads, limited_blas
from mindlayers._ir.program import Value
from mindlayers._layer.layer import Layer
from mindlayers._module import calling
from mindlayers._module.tracing import trace_once
from mindlayers._tree import leaves, map_leaves

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_PLAIN = (type(None), bool, int, float, str)
_NATIVE = frozenset(IN_MEMORY.values())


def predict(layer: Layer, args: Arguments, kwargs: Keywords) -> Any:
    if scope.tape.get() is not None or scope.running.get() is not None:
        _note_in_surroundings(layer, args, kwargs)
        return contextvars.copy_context().run(_predict_apart, layer, args, kwargs)
    if layer._host_only and current_backend() is not HOST:
        with host_only():
            return predict(layer, args, kwargs)
    if layer._freed_at is not None or scope.tracer.get() is not None:
        return _op_by_op(layer, args, kwargs)
    plans = _plans_of(layer)
    run = _deferring if plans.has_custom_code else _by_plan
    if not plans.has_halves:
        return run(layer, plans, args, kwargs)
    again = partial(calling.call_in_float32, layer, args, kwargs)
    return without_overflow(partial(run, layer, plans, args, kwargs), again)


def _note_in_surroundings(layer: Layer, args: Arguments, kwargs: Keywords) -> None:
    """Tell the tape and the running layers, if any, that `predict` uses this layer's weights."""
    if (tape := scope.tape.get()) is not None:
        for open_tape in tape._chain():
            open_tape._predicted[id(layer)] = layer
        for leaf in leaves((args, kwargs)):
            if isinstance(leaf, Tensor):
                leaf._refuse_to_lose_gradient("predict()")
    if scope.running.get() is not None:
        for parameter in layer.parameters():
            parameter._note_use()


def _predict_apart(layer: Layer, args: Arguments, kwargs: Keywords) -> Any:
    for variable in scope.tape, scope.running, scope.deferral:
        variable.set(None)
    return predict(layer, args, kwargs)


def _plans_of(layer: Layer) -> Plans:
    backend = current_backend()
    plans: Plans | None = layer._cache.get("plans")
    if (
        plans is None
        or plans.backend is not backend
        or (plans.checked_at != scope.Changes.values and not plans.still_fit())
    ):
        plans = layer._cache["plans"] = Plans(layer, backend)
    return plans


def _by_plan(layer: Layer, plans: Plans, args: Arguments, kwargs: Keywords) -> Any:
    """Run a model of built-in layers, whose ops follow from the shapes of its inputs."""
    try:
        schedule, inputs = _schedule_for(layer, plans, args, kwargs)
        if schedule is not None:
            outputs = _run(schedule, inputs)
            if type(schedule.structure) is Value:
                return outputs[0]
            found = iter(outputs)
            return map_leaves(lambda o: next(found) if type(o) is Value else o, schedule.structure)
    except MemoryError:
        raise
    except MindLayersError:
        pass  # the plain route raises it again, and knows in which layer
    return _op_by_op(layer, args, kwargs)


def _schedule_for(
    layer: Layer, plans: Plans, args: Arguments, kwargs: Keywords
) -> tuple[Schedule | None, list[Array]]:
    threads = available_threads()
    signature: Hashable
    if len(args) == 1 and not kwargs and type(x := args[0]) is np.ndarray and x.dtype in _NATIVE:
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
        inputs = _arrays_of([v for v in given if isinstance(v, Tensor)], plans)
    try:
        return plans.by_signature[signature], inputs
    except KeyError:
        arguments = calling.as_inputs(layer, args, kwargs)
        schedule = plans.add(
            signature, lambda given: trace_once(layer, *given, for_plan=True), arguments, threads
        )
        return schedule, inputs


def _deferring(layer: Layer, plans: Plans, args: Arguments, kwargs: Keywords) -> Any:
    """Run a model that has a user's `forward` in it, and compute its ops by a plan if possible."""
    try:
        args, kwargs = calling.as_inputs(layer, args, kwargs)
    except MindLayersError as error:
        error._passed_through(layer)
        raise
    given = [v for v in leaves((args, kwargs)) if isinstance(v, Tensor) and not is_symbolic(v)]
    deferral = Deferral(given)
    with limited_blas():
        try:
            with scope.using(scope.deferral, deferral):
                structure = map_leaves(deferral.value_of, calling.call_once(layer, args, kwargs))
        except Exception:
            with suppress(MindLayersError):
                deferral.catch_up()  # `forward` may have stored a deferred tensor
            raise
        wanted = [leaf for leaf in leaves(structure) if type(leaf) is Value]
        arrays = _collected_by_plan(layer, deferral, wanted)
        found = iter([y.numpy() for y in deferral.catch_up(wanted)] if arrays is None else arrays)
    return map_leaves(lambda o: next(found) if type(o) is Value else _as_array(o), structure)


def _collected_by_plan(layer: Layer, deferral: Deferral, wanted: list[Value]) -> list[Array] | None:
    """The wanted values, or None if the collected ops have to be computed one by one."""
    if deferral.caught_up or deferral.has_escaped():
        return None
    plans, threads = _plans_of(layer), available_threads()  # `forward` may have changed a weight
    inputs = list(deferral.inputs.values())
    signature = threads, deferral.signature(wanted)
    schedule = plans.add(signature, partial(deferral.trace, outputs=wanted), inputs, threads)
    try:
        return None if schedule is None else _run(schedule, _arrays_of(inputs, plans))
    except MemoryError:
        raise
    except MindLayersError:
        return None  # it is raised again op by op, with the layer's name


def _arrays_of(inputs: list[Tensor], plans: Plans) -> list[Array]:
    arrays = [x._readable() for x in inputs]
    return list(map(HOST.adopt, arrays)) if plans.backend is HOST else arrays


@np.errstate(all="ignore")
def _run(schedule: Schedule, inputs: list[Array]) -> list[Array]:
    try:
        return schedule(inputs)
    except Exception as error:
        current_backend().raise_if_out_of_memory(error)
        raise


def _op_by_op(layer: Layer, args: Arguments, kwargs: Keywords) -> Any:
    with limited_blas():
        return map_leaves(_as_array, calling.call_once(layer, args, kwargs))


def _as_array(leaf: Any) -> Any:
    return Tensor.numpy(leaf) if isinstance(leaf, Tensor) else leaf
