"""Declaring an elementwise op and its public function in one line."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import INEXACT, Array
from mindlayers._errors import InputError
from mindlayers._ir.shapes import broadcast
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.formulas import arithmetic

F = TypeVar("F", bound=Callable[..., Any])


class Unary(Protocol):
    def __call__(self, x: TensorLike, *, out: TensorLike | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(
        self, a: TensorLike, b: TensorLike, *, out: TensorLike | None = None
    ) -> Tensor: ...


def numbers_only(dtype: str, /, **settings: Any) -> str:
    if dtype == "bool":
        raise InputError("expected numbers, found bool")
    return dtype


def integers_only(dtype: str, /) -> str:
    if dtype in INEXACT:
        raise InputError(f"expected integers or booleans, found {dtype}")
    return dtype


def real_part_type(dtype: str, /, **settings: Any) -> str:
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def _declare(name: str, function: Callable[..., Any], rules: dict[str, Any]) -> Op:
    function.__name__ = name
    return Op(function, **{"shape": broadcast, "style": "elementwise", **rules})


def publish(function: F, name: str, doc: str) -> F:
    """Give a generated function the name and the docstring that `help` shows."""
    function.__name__ = function.__qualname__ = name
    function.__module__ = "mindlayers.ops"
    function.__doc__ = doc
    return function


def unary(
    name: str,
    doc: str,
    *,
    value: Callable[[Any, Array], Array] | None = None,
    by_input: Callable[[Tensor, Tensor], Tensor | None] | None = None,
    by_output: Callable[[Tensor, Tensor], Tensor | None] | None = None,
    **rules: Any,
) -> Unary:
    """Declare an op of one input. It calls NumPy's or CuPy's `name`, or else `value(xp, x)`.

    The gradient is `by_input(g, x)` or `by_output(g, y)`, so only one tensor is kept.
    """

    def compute(k: Context, x: Array) -> Array:
        return getattr(k.xp, name)(x) if value is None else value(k.xp, x)

    declared = _declare(name, compute, {"domain": "inexact", **rules})
    if by_input is not None:
        declared.gradient(lambda y, x: [lambda g: by_input(g, x)])
    elif by_output is not None:
        declared.gradient(lambda y, x: [lambda g: by_output(g, y)])

    def public(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
        return declared(x, out=out)

    return publish(public, name, doc)


def binary(
    name: str,
    doc: str,
    gradient: Callable[[Tensor, Any, Any], Any] | None = None,
    kernel: Callable[[Context, Array, Array], Array] | None = None,
    **rules: Any,
) -> Binary:
    """Declare an op of two inputs. It calls NumPy's or CuPy's `name`, or else `kernel`."""
    compute = kernel or (lambda k, a, b: arithmetic(k, name, a, b))
    declared = _declare(name, compute, {"domain": "any", **rules})
    if gradient is not None:
        declared.gradient(gradient)

    def public(a: TensorLike, b: TensorLike, *, out: TensorLike | None = None) -> Tensor:
        return declared(a, b, out=out)

    return publish(public, name, doc)
