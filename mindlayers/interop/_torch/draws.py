"""Random numbers: PyTorch's calls written with our noise ops, and fixed draws for comparing both.

The two libraries draw different numbers. To compare a training pass, each is given the same fixed
pattern in their place.
"""

import math
from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindlayers import ops
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._ir.program import Program, Step
from mindlayers.interop._torch.functions import FUNCTIONS, Table
from mindlayers.ops._attention import _attention
from mindlayers.ops._noise import _dropout, _dropout2d, _gaussian_noise


def is_training() -> Tensor:
    """A tensor that is true under `Tape(training=True)`, where this dropout drops everything."""
    return ops.equal(ops.dropout(Constant(1.0, "float32"), 1.0), 0)


def _normal(x: Any, mean: Any = 0.0, std: Any = 1.0) -> Any:
    return ops.gaussian_noise(ops.zeros_like(x)) * std + mean


def _uniform(x: Any, low: Any = 0.0, high: Any = 1.0) -> Any:
    normal = ops.gaussian_noise(ops.zeros_like(x, "float32"))
    share = ops.minimum((ops.erf(normal / math.sqrt(2)) + 1) / 2, 1 - 2**-24)
    return (share * (high - low) + low).astype(x.dtype)


def _bernoulli(x: Any, p: Any) -> Any:
    if isinstance(p, Tensor):
        return (_uniform(ops.zeros_like(x, "float32")) < p).astype(x.dtype)
    return (ops.dropout(ops.ones_like(x, "float32"), 1 - p) > 0).astype(x.dtype)


def _normal_around(mean: Any, std: Any = 1.0, size: Any = None) -> Any:
    like = mean + std if size is None else ops.zeros(size)
    return ops.stop_gradient(_normal(like, mean, std))


def _made_by(maker: str, draw: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *args, **settings: draw(FUNCTIONS[maker](*args, **settings))


RANDOM: Table = {
    "rand": _made_by("zeros", _uniform),
    "randn": _made_by("zeros", _normal),
    "rand_like": _made_by("zeros_like", _uniform),
    "randn_like": _made_by("zeros_like", _normal),
    "uniform_": _uniform,
    "normal_": _normal,
    "normal": _normal_around,
    "bernoulli_": lambda x, p=0.5: _bernoulli(x, p),
    "bernoulli": lambda x, p=None: _bernoulli(x, x if p is None else p),
}


def pattern(shape: Any, seed: int = 0) -> Any:
    """Normal numbers that are the same at every call."""
    return np.random.default_rng(seed).standard_normal(tuple(shape), np.float32)


def _kept(length: int) -> Any:
    """What a fixed dropout keeps of the last axis, which both libraries lay out alike."""
    return np.arange(length) % 4 != 1


def _fixed_dropout(x: Any, *, p: float) -> Any:
    if p in (0, 1):
        return ops.dropout(x, p)
    return x * (_kept(x.shape[-1]) / (1 - p) if x.ndim else 1 / (1 - p))


def _fixed_attention(query: Any, key: Any, value: Any, *mask: Any, **settings: Any) -> Any:
    value = _fixed_dropout(value.mT, p=settings["dropout_p"]).mT  # dropping a key drops its value
    return _attention(query, key, value, *mask, **{**settings, "dropout_p": 0.0})


_FIXED: dict[Any, Callable[..., Any]] = {
    _dropout: _fixed_dropout,
    _dropout2d: lambda x, *, p: x * (1 / (1 - p) if p < 1 else 0.0),
    _gaussian_noise: lambda x, *, std: x + pattern(x.shape) * std,
    _attention: _fixed_attention,
}


def is_random(step: Step) -> bool:
    is_noise = getattr(step.target, "role", None) == "noise" and step.kwargs.get("p") != 0
    return is_noise or bool(step.kwargs.get("dropout_p"))


def with_fixed_draws(program: Program, tosses: tuple[float, ...] = ()) -> Program:
    """A program of ops that draws what PyTorch draws under `FixedDraws`."""
    turns = cycle(tosses)

    def fixed(step: Step) -> Step:
        if tosses and step.target is _gaussian_noise and step.results.spec.shape == ():
            toss = next(turns)
            return step._replace(target=lambda x, *, std: x + toss * std)
        return step._replace(target=_FIXED[step.target])

    return program._replace(steps=tuple(fixed(s) if is_random(s) else s for s in program.steps))


class FixedDraws(TorchDispatchMode):  # type: ignore[misc]
    """Answers PyTorch's calls for random numbers with fixed patterns.

    Draws of a single number take the normal numbers in `tosses` in turn, if there are any.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and hiding from the compiler would import it.

    def __init__(self, tosses: tuple[float, ...] = ()) -> None:
        super().__init__()
        self._turns = cycle(tosses)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__.partition(".")[0]
        if name == "native_dropout" and args[2] is not False:  # dropout, on a GPU
            mask = _fixed_values("bernoulli_", args[0], {"p": 1 - args[1]}).to(args[0])
            return args[0] * mask / (1 - args[1] or 1), mask.bool()
        if name not in RANDOM:
            return function(*args, **kwargs)
        given = dict(zip((argument.name for argument in function._schema.arguments), args))
        given = {key: x.clone() if torch.is_tensor(x) else x for key, x in given.items()}
        with torch.random.fork_rng(devices=[args[0].device] if _is_on_gpu(args) else []):
            result = function(*args, **kwargs)
        toss = None if result.ndim or name.startswith("bernoulli") else next(self._turns, None)
        return result.copy_(_fixed_values(name, result, {**given, **kwargs}, toss))


def _is_on_gpu(args: Any) -> bool:
    return bool(args and getattr(args[0], "is_cuda", False))


def _fixed_values(name: str, like: Any, given: dict[str, Any], toss: float | None = None) -> Any:
    if name.startswith("bernoulli"):
        p: Any = given.get("p", 0.5 if name == "bernoulli_" else given.get("self"))
        if not torch.is_tensor(p):
            kept = torch.from_numpy(_kept(like.shape[-1])) if like.ndim and 0 < p < 1 else p > 0
            return torch.as_tensor(kept, device=like.device).expand(like.shape)
        return _fixed_values("rand", like, {}) < p
    normal = torch.as_tensor(pattern(like.shape) if toss is None else toss, device=like.device)
    if name.startswith(("normal", "randn")):
        return normal * given.get("std", 1) + given.get("mean", 0)
    low, high = given.get("from", 0), given.get("to", 1)
    return torch.special.ndtr(normal) * (high - low) + low
