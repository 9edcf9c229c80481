"""Turning a layer's `forward` into a program, for plans, export and portable files."""

from collections.abc import Callable
from typing import Any

from mindlayers._context import scope
from mindlayers._core.linearize import linearize
from mindlayers._core.symbolic import Tracer, held, placeholder_for
from mindlayers._core.tensor import Tensor
from mindlayers._errors import MindLayersError, SettingError, TraceError
from mindlayers._ir.program import Program
from mindlayers._module import calling, withheld
from mindlayers._module.attributes import attributes_restored, has_custom_code
from mindlayers._module.compare import first_difference
from mindlayers._module.module import Module
from mindlayers._tree import map_leaves, named_leaves


def trace(
    layer: Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    training: bool = False,
    inline: bool = True,
) -> Program:
    """Trace a layer for a file, as `trace_once` does, and check that every call would do the same.

    A user's `forward` runs twice, which shows up random numbers from NumPy and state that it keeps.
    """
    withheld.check(layer)
    with attributes_restored(layer), scope.using(scope.keeps_dropout, False):
        traced = trace_once(layer, args, kwargs, training=training, inline=inline)
        if not has_custom_code(layer):
            return traced
        if any(getattr(step.target, "is_private", False) for step in traced.steps):
            error = TraceError("its forward takes gradients, which a file cannot hold as ops")
            error._passed_through(layer)
            raise error
        try:
            again = trace_once(layer, args, kwargs, training=training, inline=inline)
        except SettingError:  # it used a tensor of the first trace
            again = None
    if first_difference(traced, again) is not None:
        error = TraceError(
            "its forward does something else at each call, so a file cannot record it. Make it "
            "depend only on its inputs and fields"
        )
        error._passed_through(layer)
        raise error
    return traced


def trace_once(
    layer: Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    training: bool = False,
    inline: bool = True,
    observer: Callable[[tuple[Any, ...], Any], None] | None = None,
    for_plan: bool = False,
) -> Program:
    """Run `layer` on placeholders shaped like the given tensors, real or symbolic.

    With `inline` every step is an op; without it, child layers stay whole. The program's inputs are
    the tensors among the arguments, in order, named by position or keyword. Raises `TraceError` if
    `forward` reads a value, or compares a free size.
    """
    try:
        layer._check_alive()
        args, kwargs = map_leaves(_placeholder, calling.as_inputs(layer, args, kwargs or {}))
        assert kwargs is not None
        named = [*named_leaves(args), *named_leaves(kwargs)]
        inputs = {name: leaf for name, leaf in named if isinstance(leaf, Tensor)}
        tracer = Tracer(training, inline, observer=observer, for_plan=for_plan)
        with scope.using(scope.tape, None):
            outputs = calling.enter_traced(layer, args, kwargs, tracer)
        outputs = map_leaves(lambda leaf: held(leaf, tracing=True), outputs)
        return linearize(inputs, outputs, tracer.updates)
    except MindLayersError as error:
        error._passed_through(layer)
        raise


def _placeholder(leaf: Any) -> Any:
    return placeholder_for(leaf) if isinstance(leaf, Tensor) else leaf
