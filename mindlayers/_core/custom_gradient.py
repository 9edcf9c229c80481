"""Functions that bring their own gradient."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, ParamSpec

import numpy as np

from mindlayers._context import scope
from mindlayers._core.body import (
    Body,
    Traced,
    control_op,
    is_recording,
    trace_function,
)
from mindlayers._core.cast import plain_cast, unchanged
from mindlayers._core.lineage import descent_from
from mindlayers._core.op import op
from mindlayers._core.sharing import unborrowed
from mindlayers._core.symbolic import Tracer, placeholder_for, spec_of
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError, SettingError, TraceError, printable
from mindlayers._ir.shapes import same_shape
from mindlayers._tree import leaves, map_leaves
from mindlayers.compat.kernel import Context
from mindlayers.serialization.fields import Count

P = ParamSpec("P")
# Takes a gradient for each result, and gives a gradient or None for each input.
Gradient = Callable[..., list[Any]]


class Custom(NamedTuple):
    """A function with its own gradient, on flat lists of tensors."""

    name: str
    call: Callable[..., tuple[list[Tensor], Gradient]]


# A hook that sees each call first, and may return another function to run in its place.
inspector: ContextVar[Callable[[Custom, list[Tensor]], Custom] | None] = ContextVar(
    "inspector", default=None
)


def custom_gradient(function: Callable[P, tuple[Any, Callable[..., Any]]]) -> Callable[P, Tensor]:
    """Let a function give its own gradient, by returning `(result, gradient_function)`.

    The gradient function gets the gradient of each result, and gives one, or None, for each tensor
    or array that was passed by position. Both may call NumPy or SciPy. If they use only ops, they
    can be differentiated again, and graphs and portable files hold both.

    >>> from mindlayers import Tape
    >>> @custom_gradient
    ... def reverse(x):
    ...     return x, lambda g: -g
    >>> with Tape() as tape:
    ...     x = tape.watch(Tensor(3.0))
    ...     y = reverse(x) * 2
    >>> tape.gradients(y, x)[x].item()
    -2.0
    """
    if not callable(function):
        raise SettingError(f"custom_gradient: expected a function, found {function!r:.60}")
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function)
    def with_gradient(*args: Any, **kwargs: Any) -> Any:
        args = map_leaves(lambda x: as_tensor(x) if isinstance(x, np.ndarray) else x, args)
        outlines = []

        def call(*tensors: Tensor) -> tuple[list[Tensor], Gradient]:
            each = iter(tensors)
            given = map_leaves(lambda x: next(each) if isinstance(x, Tensor) else x, args)
            result, gradient = _pair(name, function(*given, **kwargs))
            outlines.append(map_leaves(lambda _: None, result))
            results = [_as_result(y, tensors) for y in leaves(result)]
            places = [isinstance(x, Tensor) for x in leaves(given)]
            return results, lambda *g: _one_for_each(name, gradient(*g), places)

        inputs = [x for x in leaves(args) if isinstance(x, Tensor)]
        results = iter(_apply(Custom(name, call), inputs))
        return map_leaves(lambda _: next(results), outlines[-1])

    return with_gradient


def _pair(name: str, returned: Any) -> tuple[Any, Callable[..., Any]]:
    if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
        raise InputError(
            f"{name}: expected it to return (result, gradient_function), found {returned!r:.60}"
        )
    return returned[0], returned[1]


def _as_result(value: Any, inputs: Sequence[Tensor]) -> Tensor:
    """Convert a result to a tensor. NumPy's floats take the type of the first float input."""
    if isinstance(value, Tensor):
        return value
    like = next((x.dtype for x in inputs if x.dtype in FLOATS), None)
    return Tensor(value, like if as_tensor(value).dtype in FLOATS else None)


def _one_for_each(name: str, returned: Any, places: list[bool]) -> list[Any]:
    """The gradients of the tensors. The function may also give None for each other argument."""
    found = list(leaves(returned))
    if len(found) == len(places):
        found = [g for g, is_tensor in zip(found, places) if is_tensor]
    if len(found) != sum(places):
        raise InputError(
            f"{name}: expected its gradient function to give {sum(places)} gradients, one for "
            f"each tensor passed by position, found {len(found)}"
        )
    return [g if g is None or isinstance(g, Tensor) else Tensor(g) for g in found]


@op(shape=same_shape, domain="any", style="movement", is_private=True)
def _detached(k: Context, x: Array) -> Array:
    return x


@op(shape=same_shape, domain="any", style="movement", is_private=True)
def _own_copy(k: Context, x: Array) -> Array:
    return x.copy()


_own_copy.gradient(lambda y, x: [unchanged])


def _detach(x: Tensor) -> Tensor:
    """The same values as a new tensor, which no tape follows."""
    tensor: Tensor = _detached.evaluate([unborrowed(x)], {}, x.dtype)
    return tensor


def _apply(custom: Custom, inputs: list[Tensor]) -> list[Tensor]:
    if (inspect := inspector.get()) is not None:
        custom = inspect(custom, inputs)
    tape, tracer = scope.tape.get(), scope.tracer.get()
    is_inline = tracer is not None and tracer.inline
    if is_recording(inputs) and not is_inline:
        return _record(custom, inputs)
    if tape is None and is_inline:
        return custom.call(*inputs)[0]
    chain = tape._chain() if tape is not None else ()
    tapes = [tape for tape in chain if not tape._used and any(map(tape._has, inputs))]
    # An outer tape has to see how the gradient follows from the inputs, which NumPy would hide.
    is_nested = bool(tapes and tapes[-1]._outer)
    is_seen = is_nested and _uses_only_ops(custom, inputs)
    found, gradient = custom.call(*(inputs if is_seen else map(_detach, inputs)))
    if not is_seen:
        _refuse_other_weights(custom.name, found)
    sources = [x for x in inputs if x.dtype in FLOATS] + ([] if is_seen else found)
    results = tuple(map(_detach, found))
    for y in results:
        y._lineage = descent_from(sources) if y.dtype in FLOATS else None
    pullback = functools.partial(_pull, custom.name, gradient, inputs, is_seen)
    for tape in tapes:
        tape._record(inputs, results, pullback, None, sources)
    return list(results)


def _refuse_other_weights(name: str, used: Sequence[Any]) -> None:
    tape = scope.tape.get()
    if tape is not None and any(map(tape._follows, used)):
        raise InputError(
            f"{name} uses a weight or a watched tensor for which its gradient function gives no "
            "gradient: pass it by position, or through ops.stop_gradient"
        )


def _uses_only_ops(custom: Custom, inputs: list[Tensor]) -> bool:
    """Try the function on placeholders, which computes nothing and draws no random numbers."""
    running = scope.running.get()
    try:
        with (
            scope.using(scope.tracer, Tracer(scope.is_training(), inline=True)),
            scope.using(scope.tape, None),
            scope.using(scope.running, running and running._replace(custom=())),
        ):
            forward = _trace_both(custom, inputs)[0]
    except TraceError:
        return False
    _refuse_other_weights(custom.name, forward.outside)
    return True


def _pull(
    name: str, gradient: Gradient, inputs: list[Tensor], is_seen: bool, arrived: Any, needs: Any
) -> list[Tensor | None]:
    tape = scope.tape.get()  # it is set only if an outer tape records this pass
    is_hidden = tape is not None and not is_seen
    with scope.using(scope.tape, None if is_hidden else tape):
        found = gradient(*(map(_detach, arrived) if is_hidden else arrived))
        found = [_fitted(name, g, x) if need else None for g, x, need in zip(found, inputs, needs)]
    given = tuple(g for g in found if g is not None)
    for outer in tape._chain() if is_hidden and given else ():
        operands = [*arrived, *inputs]
        outer._record(operands, given, functools.partial(_refuse_second, name), None, ())
    return found


def _fitted(name: str, gradient: Tensor | None, x: Tensor) -> Tensor | None:
    """Check that a gradient has its input's shape, or a shape to which that one broadcasts."""
    if gradient is None:
        return None
    pairs = zip(x.shape[::-1], gradient.shape[::-1])
    if gradient.ndim < x.ndim or any(size not in (1, found) for size, found in pairs):
        raise InputError(f"{name}: expected a gradient of shape {x.shape}, found {gradient.shape}")
    copied: Tensor = _own_copy.call_as(gradient.dtype, [gradient], {})  # the function may keep it
    return copied if copied.dtype in FLOATS else plain_cast(copied, x.dtype)


def _refuse_second(name: str, *_: Any) -> NoReturn:
    raise InputError(
        f"{name} has no second derivative, as it reads values out of tensors: write it and its "
        "gradient function with ops only"
    )


def _trace_both(custom: Custom, inputs: list[Tensor]) -> tuple[Traced, Traced]:
    """Trace the function and its gradient function as two bodies.

    After its own results, the forward body also returns every value that the gradient body reads.
    """
    backward: list[Traced] = []

    def forward(*placeholders: Tensor) -> list[Any]:
        results, gradient = custom.call(*placeholders)
        backward.append(trace_function(gradient, list(map(placeholder_for, results))))
        return [*results, *backward[0].outside]

    return trace_function(forward, list(map(placeholder_for, inputs))), backward[0]


def _record(custom: Custom, inputs: list[Tensor]) -> list[Tensor]:
    try:
        forward, backward = _trace_both(custom, inputs)
    except TraceError as error:
        raise TraceError(
            f"{custom.name} needs values ({error}), so a graph or a portable file cannot hold it: "
            "write it with ops only, or call it in a layer that is saved by its class"
        ) from None
    results: list[Tensor] = _custom_gradient.record(
        [*inputs, *forward.outside],
        [spec_of(y) for y in backward.parameters],
        name=custom.name,
        forward=forward.body(forward.outside),
        backward=backward.body(backward.outside),
        arguments=len(inputs),
    )
    return results


def _counts(operands: int, results: int, *, forward: Body, arguments: int, **_: Any) -> Any:
    passed_on = max(len(forward.program.outputs), results)
    given = operands if arguments <= operands else -1
    return {"forward": (given, passed_on), "backward": (passed_on, arguments)}


@control_op(_counts)
def _custom_gradient(
    k: Context,
    *operands: Array,
    name: str,
    forward: Body,
    backward: Body,
    arguments: Count,
    dtypes: tuple[str, ...],
) -> list[Array]:
    return forward(*operands)[: len(dtypes)]


@_custom_gradient.definition
def _(
    *operands: Any, name: str, forward: Body, backward: Body, arguments: int, dtypes: Any
) -> list[Tensor]:
    def call(*inputs: Tensor) -> tuple[list[Tensor], Gradient]:
        found = forward(*inputs, *operands[arguments:])
        results, saved = found[: len(dtypes)], found[len(dtypes) :]
        return list(map(as_tensor, results)), lambda *g: backward(*g, *saved)

    return _apply(Custom(printable(name), call), list(map(as_tensor, operands[:arguments])))
