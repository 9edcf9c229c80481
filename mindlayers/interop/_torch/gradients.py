"""Gradients that a module defines for itself, in an `autograd.Function` or in a hook on a tensor.

Most are just the gradient of the forward computation, which ours is already. The rest usually
multiply each element's gradient by a slope, as straight-through estimators and gradient reversal
do, and ordinary ops can express that. Running the function in PyTorch tells which kind it is.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, Literal
from unittest.mock import patch

import torch

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._tree import map_leaves
from mindlayers.interop._torch.example import tensors_in

Kind = Literal["natural", "slopes", "other"]

# Sizes of inputs and of their gradients, spread widely so that clipping and thresholds show.
_SCALES = (0.01, 1e-4), (1.0, 1e4), (10.0, 1.0), (1000.0, 100.0)


class Hook(torch.autograd.Function):  # type: ignore[misc]
    """What `tensor.register_hook` does to a gradient, as a function."""

    @staticmethod
    def forward(context: Any, x: Any, hook: Any) -> Any:
        context.hook = hook
        return x

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        changed = context.hook(gradient)
        return gradient if changed is None else changed, None


class Context(SimpleNamespace):
    """Stands in for the `ctx` of a function."""

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = self.saved_variables = tensors

    def _ignore(self, *_: Any) -> None:
        """These calls only inform autograd."""

    mark_dirty = mark_non_differentiable = set_materialize_grads = save_for_forward = _ignore


@contextmanager
def intercepting_functions(
    involves: Callable[[Any], bool], apply: Callable[..., Any]
) -> Iterator[None]:
    """Send this thread's calls of `autograd.Function`s to `apply`, if `involves` picks them.

    No PyTorch mode sees such a call, and `Function.apply` may have been looked up long ago. But it
    always reads the class's `_backward_cls`, and then turns gradients off and reads `forward`.
    """
    thread = threading.get_ident()
    begun: dict[Any, bool] = {}  # for a function whose call has begun, whether gradients were on

    def attribute(function: Any, name: str) -> Any:
        value = type.__getattribute__(function, name)
        if threading.get_ident() == thread and torch._C._is_torch_function_mode_enabled():
            if name == "_backward_cls":
                begun[function] = torch.is_grad_enabled()
            elif name == "forward" and function in begun and not torch.is_grad_enabled():
                return wraps(value)(partial(in_its_place, function, value, begun.pop(function)))
        return value

    def in_its_place(
        function: Any, own: Any, has_gradients: bool, /, *args: Any, **named: Any
    ) -> Any:
        if not involves((args, named)):
            return own(*args, **named)
        args = inspect.signature(own).bind(*args, **named).args[int(_takes_context(function)) :]
        with torch.set_grad_enabled(has_gradients):
            return map_leaves(partial(_kept_by_pytorch, args), apply(function, *args))

    with patch.object(type(torch.autograd.Function), "__getattribute__", attribute):
        yield


def _kept_by_pytorch(args: Any, output: Any) -> Any:
    """The output, or a view of it if PyTorch would put a tensor of its own in its place."""
    with torch._C.DisableTorchFunction():
        is_replaced = torch.is_tensor(output) and (
            output.requires_grad or any(output is x for x in args)
        )
    return output.view_as(output) if is_replaced else output


def _takes_context(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


def applied(function: Any, *args: Any) -> Any:
    """The function's result, as PyTorch itself computes it."""
    return function.apply(*args)


def forward(function: Any, *args: Any) -> tuple[Context, Any]:
    """Run only the forward computation, and give the context that the backward one needs."""
    context = Context(needs_input_grad=tuple(_is_float(x) for x in args))
    if _takes_context(function):
        return context, function.forward(context, *args)
    outputs = function.forward(*args)
    function.setup_context(context, args, outputs)
    return context, outputs


def with_slope(y: Tensor, x: Tensor, slope: Any) -> Tensor:
    """`y`, whose gradient also reaches `x`, multiplied by `slope`."""
    nothing = (x - ops.stop_gradient(x)) * slope
    nothing = ops.where(ops.isfinite(nothing), nothing, 0.0)
    return y + (nothing if nothing.dtype == y.dtype else nothing.astype(y.dtype))


def kind_of_gradient(function: Any, args: tuple[Any, ...]) -> Kind:
    """Try the function on random values, for which the tensors in `args` give shapes and types."""
    kinds: list[Kind] = ["natural", "slopes"]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        for seed, scales in enumerate(_SCALES):
            torch.default_generator.manual_seed(seed)
            trial = _Trial(function, args, *scales)
            kinds = [kind for kind in kinds if trial.fits(kind)]
    return kinds[0] if kinds else "other"


def lost_gradient(function: Any) -> str:
    """The cause to give for a function whose gradient is not kept."""
    name = "a hook" if function is Hook else function.__name__
    return f"{name} computes a gradient that cannot be converted"


class _Trial:
    def __init__(self, function: Any, args: Any, scale: float, gradient_scale: float) -> None:
        self.function, self.gradient_scale = function, gradient_scale
        self.args = [_wide(x, torch.randn(x.shape) * scale) if _is_float(x) else x for x in args]
        self.state = torch.get_rng_state()

    def fits(self, kind: Kind) -> bool:
        try:
            arriving, wanted = self._gradients(applied, self._noise)
            if kind == "natural":
                found = self._gradients(lambda *args: forward(*args)[1], self._noise)[1]
            else:
                (only,), slopes = arriving, self._gradients(applied, torch.ones_like)[1]
                found = [only * slope if slope.any() else slope for slope in slopes]
        except Exception:  # the function's own code may raise anything
            return False
        return all(map(_agree, found, wanted))

    def _noise(self, y: Any) -> Any:
        generator = torch.Generator().manual_seed(y.numel())
        return (torch.randn(y.shape, generator=generator) * self.gradient_scale).to(y)

    def _gradients(self, run: Callable[..., Any], arriving: Callable[[Any], Any]) -> Any:
        """The gradients given to the outputs, and those that the inputs then get."""
        torch.set_rng_state(self.state)
        args = [x.clone().requires_grad_() if _is_float(x) else x for x in self.args]
        inputs = [x for x in args if _is_float(x)]
        returned = run(self.function, *(x.clone() if _is_float(x) else x for x in args))
        outputs = [y for y in tensors_in(returned) if _is_float(y)]
        given = [arriving(y) for y in outputs]
        for y, gradient in zip(outputs, given):
            if y.requires_grad:
                y.backward(gradient.clone(), retain_graph=True)
        return given, [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]


def _wide(like: Any, values: Any) -> Any:
    """The values in at least float32, in which two ways to one gradient can be seen to agree."""
    return values.to(like.device, torch.promote_types(like.dtype, torch.float32))


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.is_floating_point())


def _agree(found: Any, wanted: Any) -> bool:
    if found.shape != wanted.shape:
        return False
    finite = wanted.isfinite()
    found, wanted = found[finite], wanted[finite]
    return not wanted.numel() or bool((found - wanted).abs().max() <= 1e-3 * wanted.abs().max())
