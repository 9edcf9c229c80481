"""Turning a layer's `forward` into a program, for plans, export and portable files."""

from collections.abc import Callable
from typing import Any

from mindlayers._core import calling, scope
from mindlayers._core.layer import Layer
from mindlayers._core.program import Trace, linearize
from mindlayers._core.structure import map_leaves, named_leaves
from mindlayers._core.symbolic import Tracer, spec_of
from mindlayers._core.tensor import Tensor
from mindlayers._errors import MindLayersError


def trace(
    layer: Layer,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    training: bool = False,
    inline: bool = True,
    observer: Callable[[tuple[Any, ...], Any], None] | None = None,
) -> Trace:
    """Run `layer` on placeholders shaped like the given tensors, real or symbolic.

    With `inline` every step is an op; without it, child layers stay whole. The program's inputs are
    the tensors among the arguments, in order, named by position or keyword. Raises `TraceError` if
    `forward` reads a value.
    """
    try:
        layer._check_alive()
        args, kwargs = map_leaves(_placeholder, calling.as_inputs(layer, args, kwargs or {}))
        assert kwargs is not None
        named = [*named_leaves(args), *named_leaves(kwargs)]
        inputs = {name: leaf for name, leaf in named if isinstance(leaf, Tensor)}
        tracer = Tracer(training, inline, observer=observer)
        with scope.using(scope.tape, None):
            outputs = calling.enter_traced(layer, args, kwargs, tracer)
        return linearize(inputs, outputs, tracer.updates)
    except MindLayersError as error:
        error._passed_through(layer)
        raise


def _placeholder(leaf: Any) -> Any:
    return spec_of(leaf).placeholder() if isinstance(leaf, Tensor) else leaf
