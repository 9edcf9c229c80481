"""What happens between `layer(x)` and `layer.forward(x)`."""

from __future__ import annotations

import dataclasses
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import numpy as np

from mindlayers._backends import host_only
from mindlayers._context import scope
from mindlayers._core.cast import cast
from mindlayers._core.frames import is_table
from mindlayers._core.narrowing import without_overflow
from mindlayers._core.sharing import unborrowed
from mindlayers._core.symbolic import Node, Tracer, held, is_symbolic, placeholder_for, spec_of
from mindlayers._core.tensor import Constant, Tensor, as_tensor
from mindlayers._dtypes import FLOATS, HALVES
from mindlayers._errors import InputError, MindLayersError, TraceError
from mindlayers._ir.program import Spec
from mindlayers._module import precision, unmasked, withheld
from mindlayers._module.attributes import attributes_restored
from mindlayers._module.call_checks import check_call, outputs_by_name
from mindlayers._module.columns import with_tables_read
from mindlayers._module.module import Module
from mindlayers._module.nesting import blame_depth
from mindlayers._module.ownership import CustomCall
from mindlayers._module.ragged import with_sequences_padded
from mindlayers._module.raw_input import is_numeric
from mindlayers._module.raw_routes import (
    encoded_tensor,
    has_pictures,
    has_raw_input,
    reaches_users_code,
    with_raw_inputs,
)
from mindlayers._tree import leaves, map_leaves

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# While this holds a list, every layer call that is recorded as a step is added to it.
recorded_calls: ContextVar[list[Node] | None] = ContextVar("recorded_calls", default=None)


def call(layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    """Run a layer, or record the call if its inputs are symbolic."""
    withheld.check(layer)
    if scope.running.get() is not None:
        return call_once(layer, args, kwargs)
    infers = scope.tape.get() is None and scope.tracer.get() is None
    try:
        if infers and layer._freed_at is None and precision.has_halves(layer):
            first = partial(call_once, layer, args, kwargs)
            again = partial(call_in_float32, layer, args, kwargs)
            return map_leaves(unborrowed, without_overflow(first, again))
        return map_leaves(unborrowed, call_once(layer, args, kwargs))
    except RecursionError:
        blame_depth(layer)
        raise


def call_in_float32(layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    """Run a model with float32 in place of each 16-bit precision."""
    with scope.using(scope.running, scope.Running(None, None, (), scope.Narrowing(off=True))):
        return map_leaves(unborrowed, call_once(layer, args, kwargs))


def call_once(layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    """Run or record a layer once. Unlike `call`, it does not try again after a 16-bit overflow."""
    try:
        if layer._freed_at is not None:
            layer._check_alive()
        tracer = scope.tracer.get()
        if tracer is None and len(args) == 1 and not kwargs:  # a fast path for one array
            x = args[0]
            if type(x) is np.ndarray and x.dtype.kind in "biufc" and not has_raw_input(layer):
                return enter(layer, (as_tensor(x),), kwargs)
            if isinstance(x, Tensor) and (x._is_deferred or x._data is not None):
                return enter(layer, args, kwargs)
        args, kwargs = as_inputs(layer, args, kwargs)
        if tracer is not None and tracer.inline:
            return enter_traced(layer, args, kwargs, tracer)
        if tracer is not None or any(map(is_symbolic, leaves((args, kwargs)))):
            return _record(layer, args, kwargs)
        return enter(layer, args, kwargs)
    except MindLayersError as error:
        error._passed_through(layer)
        raise


def as_inputs(layer: Module, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """Turn arrays, tables, lists of numbers and raw input into tensors. Flags and None stay."""
    if has_raw_input(layer) or has_pictures(args, kwargs):
        args, kwargs = with_raw_inputs(layer, args, kwargs, encoded_tensor)
        if any(reaches_users_code(layer, place) for place in (*range(len(args)), *kwargs)):
            return tuple(map(_unless_raw, args)), {k: _unless_raw(v) for k, v in kwargs.items()}
    is_one_dict = len(args) == 1 and not kwargs and type(args[0]) is dict
    if is_one_dict and scope.running.get() and (named := outputs_by_name(layer, args[0])):
        args, kwargs = (), named
    args, kwargs = with_sequences_padded(layer, *with_tables_read(layer, args, kwargs))
    if args and isinstance(args[0], int | float | np.number):
        args = (np.asarray(args[0]), *args[1:])
    return tuple(map(_as_input, args)), {key: _as_input(value) for key, value in kwargs.items()}


def _unless_raw(value: Any) -> Any:
    """Convert only plain numbers, since a user's `forward` may want anything else as it is."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    return _as_input(value) if is_numeric(first) or isinstance(first, int | float) else value


def _as_input(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "__array__") or hasattr(value, "__dlpack__") or is_table(value):
        return as_tensor(value)
    if isinstance(value, list) and isinstance(next(leaves(value), 0), int | float | np.generic):
        try:
            return as_tensor(value)
        except InputError:
            if not any(map(is_symbolic, leaves(value))):  # a list of free sizes stays a list
                raise
    return map_leaves(_as_input, value) if isinstance(value, tuple | list | dict) else value


def enter(layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    """Run `forward` in the layer's precision."""
    outer = scope.running.get() or scope.Running(None, None, (), scope.Narrowing())
    chosen = layer.precision or outer.chosen
    compute = chosen or precision.implied(layer)
    if outer.narrowing.off and compute in HALVES:
        compute = "float32"
    custom = outer.custom
    if layer._is_custom:
        custom = (*custom, CustomCall(layer, (args, kwargs)))
    running = scope.Running(chosen, compute, (*outer.layers, layer), outer.narrowing, custom)
    # The call runs in a copy of the context, so nothing needs undoing, even after Ctrl-C.
    return copy_context().run(_run, layer, args, kwargs, running, compute == outer.compute)


def _run(
    layer: Module, args: Arguments, kwargs: Keywords, running: scope.Running, inherited: bool
) -> Any:
    """Cast the inputs and run `forward`. `inherited` says that the caller has this precision."""
    scope.running.set(running)
    if layer._host_only:
        host_only().__enter__()
    compute, narrowing = running.compute, running.narrowing
    starts_narrowing = not inherited and compute in HALVES
    spared_before = narrowing.spared
    if starts_narrowing:
        narrowing.spared = False
    if compute is not None and (
        kwargs or len(args) != 1 or not isinstance(args[0], Tensor) or args[0]._dtype != compute
    ):
        convert = partial(_in_precision, compute, narrowing)
        args, kwargs = map_leaves(convert, args), kwargs and map_leaves(convert, kwargs)
    if unmasked.is_watched(layer):
        outputs = unmasked.watching(layer, args, kwargs, partial(_forward, layer, args, kwargs))
    else:
        outputs = _forward(layer, args, kwargs)
    if layer._is_custom and running.custom[-1].is_unanswered:
        raise TraceError("its forward reads a value or a free size, which is unknown in a trace")
    if starts_narrowing:
        outputs = map_leaves(partial(_narrowed, compute), outputs) if narrowing.spared else outputs
        narrowing.spared = spared_before
    return outputs


def _in_precision(compute: str, narrowing: scope.Narrowing, leaf: Any) -> Any:
    """Cast a float input to the layer's precision. A 16-bit layer takes wider ones as float32."""
    if not isinstance(leaf, Tensor) or leaf._dtype not in FLOATS:
        return leaf
    if compute in HALVES and leaf._dtype not in HALVES:
        narrowing.spared = True
        return cast(leaf, "float32")
    return cast(leaf, compute)


def _narrowed(dtype: Any, leaf: Any) -> Any:
    """Cast an output of a model's 16-bit part to 16 bits. A scalar, such as a loss, stays wide."""
    is_wide = isinstance(leaf, Tensor) and leaf._dtype == "float32" and leaf._shape != ()
    return cast(leaf, dtype) if is_wide else leaf


def _forward(layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    if args and type(args[0]) is tuple:  # An op would silently stack a layer's several outputs.
        check_call(layer.forward, args, kwargs)
    try:
        outputs = layer.forward(*args, **kwargs)
    except (AttributeError, TypeError):
        check_call(layer.forward, args, kwargs)
        raise
    if isinstance(outputs, Tensor):
        return outputs
    return map_leaves(
        lambda o: as_tensor(o) if isinstance(o, np.ndarray | np.number) else o, outputs
    )


def enter_traced(layer: Module, args: Arguments, kwargs: Keywords, tracer: Tracer) -> Any:
    """Run `forward` under this tracer, and report the outputs to its observer."""
    inside = dataclasses.replace(tracer, layers=(*tracer.layers, layer))
    with scope.using(scope.tracer, inside):
        outputs = enter(layer, args, kwargs)
    if tracer.observer is not None:
        tracer.observer(inside.layers, outputs)
    return outputs


def _record(layer: Module, args: Arguments, kwargs: Keywords) -> Any:
    """Record the call as one step of a graph. Running it on placeholders gives the shapes."""

    def placeholder(leaf: Any) -> Any:
        return placeholder_for(leaf) if isinstance(leaf, Tensor) and is_symbolic(leaf) else leaf

    def constant(leaf: Any) -> Any:
        leaf = held(leaf, tracing=scope.tracer.get() is not None)
        plain = type(leaf) is Tensor and not is_symbolic(leaf) and leaf._origin is None
        return Constant(leaf) if plain else leaf

    try:
        inner_args, inner_kwargs = map_leaves(placeholder, (args, kwargs))
        with attributes_restored(layer), scope.using(scope.tape, None):
            outputs = enter_traced(layer, inner_args, inner_kwargs, Tracer(False, inline=True))
        results = map_leaves(lambda o: spec_of(o) if isinstance(o, Tensor) else o, outputs)
    except TraceError:
        # `forward` needs real values or sizes, so assume that it gives one tensor of unknown shape.
        given = [leaf._dtype for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        results = Spec(None, layer.precision or precision.implied(layer) or [*given, "float32"][0])
    node = Node(layer, map_leaves(constant, args), map_leaves(constant, kwargs), results)
    if (calls := recorded_calls.get()) is not None:
        calls.append(node)
    return node.outputs()
