"""Runs `predict`: finds or makes the plan for a call, or else makes a plain call."""

import contextvars
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from mindlayers._backends import current_backend, host_only
from mindlayers._compile.cache import Plans, Sizes, TraceAt
from mindlayers._compile.collected import outline_of, tracer_of_collected
from mindlayers._compile.deferral import Deferral
from mindlayers._compile.sizes import Layout
from mindlayers._context import scope
from mindlayers._core.narrowing import without_overflow
from mindlayers._core.symbolic import is_symbolic
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers._errors import MindLayersError, TraceError
from mindlayers._host.threads import limited_blas
from mindlayers._ir.dims import known
from mindlayers._ir.program import Program, Value, values_in
from mindlayers._module import calling
from mindlayers._module.module import Module
from mindlayers._module.tracing import trace_once
from mindlayers._tree import leaves, map_leaves

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
_Call = tuple[Hashable, Sizes, Sequence[Array]]  # a signature, the sizes and the input arrays

_PLAIN = (type(None), bool, int, float, str)
_NATIVE = frozenset(IN_MEMORY.values())


def predict(layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    if scope.tape.get() is not None or scope.running.get() is not None:
        _note_in_surroundings(layer, args, kwargs)
        return contextvars.copy_context().run(_predict_apart, layer, args, kwargs)
    if layer._host_only and not current_backend().is_pure_numpy:
        with host_only():
            return predict(layer, args, kwargs)
    if layer._freed_at is not None or scope.tracer.get() is not None:
        return _op_by_op(layer, args, kwargs)
    plans = _plans_of(layer)
    if plans.shortcuts and len(args) == 1 and type(x := args[0]) is np.ndarray and not kwargs:
        try:
            y = plans.shortcuts[x.shape, x.dtype](x)[0]
            return y if y.flags.c_contiguous else y.copy()
        except (KeyError, MindLayersError):
            pass  # the usual route then runs the call, or raises a better error
    if plans.has_raw_input:
        args, kwargs = _as_inputs(layer, args, kwargs)
    run = _deferring if plans.has_custom_code else _by_plan
    if not plans.has_halves:
        return run(layer, plans, args, kwargs)
    again = partial(calling.call_in_float32, layer, args, kwargs)
    return without_overflow(partial(run, layer, plans, args, kwargs), again)


def _as_inputs(layer: Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    try:
        return calling.as_inputs(layer, args, kwargs)
    except MindLayersError as error:
        error._passed_through(layer)
        raise


def _note_in_surroundings(layer: Module, args: Arguments, kwargs: Keywords) -> None:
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


def _predict_apart(layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    for variable in scope.tape, scope.running, scope.deferral:
        variable.set(None)
    return predict(layer, args, kwargs)


def _plans_of(layer: Module) -> Plans:
    backend = current_backend()
    key = "plans with dropout" if scope.keeps_dropout.get() else "plans"
    plans: Plans | None = layer._cache.get(key)
    if (
        plans is None
        or plans.backend is not backend
        or (plans.checked_at != scope.Changes.values and not plans.follow_changes())
    ):
        plans = layer._cache[key] = Plans(layer, backend)
    return plans


def _by_plan(layer: Module, plans: Plans, args: Arguments, kwargs: Keywords) -> Any:
    """Run a model of built-in layers, whose ops follow from the shapes of its inputs."""
    try:
        call: _Call | None
        if (
            len(args) == 1
            and not kwargs
            and type(x := args[0]) is np.ndarray
            and x.dtype in _NATIVE
        ):
            call = (x.ndim, x.dtype), x.shape, args  # the usual call, kept short
        else:
            args, kwargs = calling.as_inputs(layer, args, kwargs)
            call = _described(args, kwargs)
        if call is not None:
            signature, sizes, inputs = call
            plan, extent = plans.find(signature, sizes) or plans.add(
                signature, sizes, *_tracer_of(layer, args, kwargs)
            )
            if plan is not None:
                if inputs is args:
                    plans.note_shortcut((x.shape, x.dtype), plan, extent)
                return _in_structure(plan.program.outputs, plan(inputs, sizes, extent))
    except MemoryError:
        raise
    except MindLayersError:
        pass  # the plain route raises it again, and knows in which layer
    return _op_by_op(layer, args, kwargs)


def _described(args: Arguments, kwargs: Keywords) -> _Call | None:
    """A call's signature, sizes and arrays, or None if an argument cannot be in a signature."""
    given = list(leaves((args, kwargs)))
    if not all(isinstance(v, (Tensor, *_PLAIN)) and not is_symbolic(v) for v in given):
        return None
    outline = map_leaves(
        lambda v: {v.ndim: v._dtype} if isinstance(v, Tensor) else v, (args, kwargs)
    )
    tensors = [v for v in given if isinstance(v, Tensor)]
    return repr(outline), [n for x in tensors for n in x.shape], [x._readable() for x in tensors]


def _tracer_of(layer: Module, args: Arguments, kwargs: Keywords) -> tuple[Layout, TraceAt]:
    arguments = calling.as_inputs(layer, args, kwargs)
    layout = Layout([x.ndim for x in leaves(arguments) if isinstance(x, Tensor)])

    def trace_at(sizes: Sizes) -> Program:
        shapes = iter(layout.shapes(sizes))
        resized = map_leaves(
            lambda x: Tensor._symbolic(next(shapes), x._dtype) if isinstance(x, Tensor) else x,
            arguments,
        )
        program = trace_once(layer, *resized, for_plan=True)
        if not known(*leaves(program.outputs)):
            raise TraceError("a plan cannot return a free size as an output")
        return program

    return layout, trace_at


def _in_structure(structure: Any, arrays: list[Array]) -> Any:
    """A program's outputs, with these arrays for its values and tensors."""
    if type(structure) is Value:
        return arrays[0]
    found = iter(arrays)
    return map_leaves(lambda y: next(found) if isinstance(y, Value | Tensor) else y, structure)


def _deferring(layer: Module, plans: Plans, args: Arguments, kwargs: Keywords) -> Any:
    """Run a model that has a user's `forward` in it, and compute its ops by a plan if possible."""
    if len(args) == 1 and not kwargs and type(x := args[0]) is np.ndarray and x.dtype in _NATIVE:
        given, elements = [as_tensor(x)], x.size  # the usual call, kept short
        args = tuple(given)
    else:
        args, kwargs = _as_inputs(layer, args, kwargs)
        given = [v for v in leaves((args, kwargs)) if isinstance(v, Tensor) and not is_symbolic(v)]
        elements = sum([x.size for x in given])
    if plans.backoff.skips(elements):
        return (_plain_call if plans.backoff.is_trifling else _op_by_op)(layer, args, kwargs)
    deferral = Deferral(given)
    with limited_blas():
        try:
            structure = contextvars.copy_context().run(_collect, deferral, layer, args, kwargs)
        except Exception:
            with suppress(MindLayersError):
                deferral.catch_up()  # `forward` may have stored a deferred tensor
            raise
        wanted = values_in(structure)
        is_trifling = not deferral.caught_up and deferral.is_trifling()
        arrays = None if is_trifling else _collected_by_plan(layer, deferral, wanted)
        plans.backoff.note(elements, arrays is not None, is_trifling)
        if arrays is None:
            arrays = [y.numpy() for y in deferral.catch_up(wanted)]
    if type(structure) is Value:
        return arrays[0]
    found = iter(arrays)
    return map_leaves(lambda y: next(found) if type(y) is Value else _as_array(y), structure)


def _collect(deferral: Deferral, layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    """Run `forward`, and give its outputs with a value for each deferred tensor."""
    scope.deferral.set(deferral)
    return map_leaves(deferral.value_of, calling.call_once(layer, args, kwargs))


def _collected_by_plan(
    layer: Module, deferral: Deferral, wanted: list[Value]
) -> list[Array] | None:
    """The wanted values, or None if the collected ops have to be computed one by one."""
    if deferral.caught_up or deferral.has_escaped():
        return None
    plans = _plans_of(layer)  # `forward` may have changed a weight
    signature, sizes = outline_of(deferral.inputs, deferral.steps, wanted)
    plan, extent = plans.find(signature, sizes) or plans.add(
        signature, sizes, *tracer_of_collected(deferral.inputs, deferral.steps, wanted)
    )
    if plan is None:
        return None
    try:
        return plan([x._readable() for x in deferral.inputs.values()], sizes, extent)
    except MemoryError:
        raise
    except MindLayersError:
        return None  # it is raised again op by op, with the layer's name


def _op_by_op(layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    with limited_blas():
        return _plain_call(layer, args, kwargs)


def _plain_call(layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    outputs = calling.call_once(layer, args, kwargs)
    return outputs.numpy() if type(outputs) is Tensor else map_leaves(_as_array, outputs)


def _as_array(leaf: Any) -> Any:
    return Tensor.numpy(leaf) if isinstance(leaf, Tensor) else leaf
