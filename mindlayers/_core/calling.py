"""What happens between `layer(x)` and `layer.forward(x)`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from mindlayers._backends import host_only
from mindlayers._core import precision, scope
from mindlayers._core.call_checks import check_call
from mindlayers._core.cast import cast
from mindlayers._core.columns import with_tables_read
from mindlayers._core.structure import leaves, map_leaves
from mindlayers._core.symbolic import Node, Spec, Tracer, is_symbolic, spec_of, warn_of_lost_layers
from mindlayers._core.tensor import Constant, Tensor, as_tensor
from mindlayers._dtypes import FLOATS
from mindlayers._errors import InputError, MindLayersError, TraceError

if TYPE_CHECKING:
    from mindlayers._core.layer import Layer

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def call(layer: Layer, args: Arguments, kwargs: Keywords) -> Any:
    """Run a layer, or record the call if its inputs are symbolic."""
    try:
        layer._check_alive()
        tracer = scope.tracer.get()
        if tracer is None and _is_one_tensor(args, kwargs) and args[0]._data is not None:
            return enter(layer, args, kwargs)  # the usual call, kept short
        args, kwargs = as_inputs(layer, args, kwargs)
        if tracer is not None and tracer.inline:
            return enter_traced(layer, args, kwargs, tracer)
        if tracer is not None or any(map(is_symbolic, leaves((args, kwargs)))):
            if tracer is None:
                warn_of_lost_layers((args, kwargs))
            return _record(layer, args, kwargs)
        return enter(layer, args, kwargs)
    except MindLayersError as error:
        error._passed_through(layer)
        raise


def _is_one_tensor(args: Arguments, kwargs: Keywords) -> bool:
    return len(args) == 1 and not kwargs and isinstance(args[0], Tensor)


def as_inputs(layer: Layer, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """Turn arrays, tables and lists of numbers into tensors. Flags, numbers and None stay."""
    args, kwargs = with_tables_read(layer, args, kwargs)
    if args and isinstance(args[0], int | float | np.number):
        args = (np.asarray(args[0]), *args[1:])
    return tuple(map(_as_input, args)), {key: _as_input(value) for key, value in kwargs.items()}


def _as_input(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "__array__") or hasattr(value, "__dlpack__"):
        return as_tensor(value)
    if isinstance(value, list) and isinstance(next(leaves(value), 0), int | float | np.generic):
        try:
            return as_tensor(value)
        except InputError:
            if not any(map(is_symbolic, leaves(value))):  # sizes, of which some are free
                raise
    return map_leaves(_as_input, value) if isinstance(value, tuple | list | dict) else value


def enter(layer: Layer, args: Arguments, kwargs: Keywords) -> Any:
    """Run `forward` in the layer's precision."""
    outer = scope.running.get()
    chosen = layer.precision or (outer.chosen if outer else None)
    compute = chosen or precision.implied(layer)
    token = scope.running.set(
        scope.Running(chosen, compute, (*outer.layers, layer) if outer else (layer,))
    )
    try:
        if layer._host_only:
            with host_only():
                return _forward(layer, args, kwargs, compute)
        return _forward(layer, args, kwargs, compute)
    finally:
        scope.running.reset(token)


def _forward(layer: Layer, args: Arguments, kwargs: Keywords, compute: str | None) -> Any:
    if compute is not None and not (_is_one_tensor(args, kwargs) and args[0]._dtype == compute):

        def to_compute(leaf: Any) -> Any:
            return (
                cast(leaf, compute) if isinstance(leaf, Tensor) and leaf._dtype in FLOATS else leaf
            )

        args, kwargs = map_leaves(to_compute, args), kwargs and map_leaves(to_compute, kwargs)
    if args and type(args[0]) is tuple:  # several outputs of a layer: an op would stack them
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


def enter_traced(layer: Layer, args: Arguments, kwargs: Keywords, tracer: Tracer) -> Any:
    inside = dataclasses.replace(tracer, layers=(*tracer.layers, layer))
    with scope.using(scope.tracer, inside):
        outputs = enter(layer, args, kwargs)
    if tracer.observer is not None:
        tracer.observer(inside.layers, outputs)
    return outputs


def _record(layer: Layer, args: Arguments, kwargs: Keywords) -> Any:
    """Make the call one node of a graph. Its shapes come from running it on placeholders."""

    def placeholder(leaf: Any) -> Any:
        return (
            spec_of(leaf).placeholder() if isinstance(leaf, Tensor) and is_symbolic(leaf) else leaf
        )

    def constant(leaf: Any) -> Any:
        plain = type(leaf) is Tensor and not is_symbolic(leaf) and leaf._origin is None
        return Constant(leaf) if plain else leaf

    try:
        inner_args, inner_kwargs = map_leaves(placeholder, (args, kwargs))
        outputs = enter_traced(layer, inner_args, inner_kwargs, Tracer(False, inline=True))
        results = map_leaves(lambda o: spec_of(o) if isinstance(o, Tensor) else o, outputs)
    except TraceError:
        # It needs values, or sizes that are free. It can still run, as one output of unknown shape.
        given = [leaf._dtype for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        results = Spec(None, layer.precision or precision.implied(layer) or [*given, "float32"][0])
    return Node(layer, map_leaves(constant, args), map_leaves(constant, kwargs), results).outputs()
