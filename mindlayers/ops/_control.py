"""What branches and loops share: nested containers of tensors, conditions, and element types.

On real tensors a branch or a loop is plain Python, so gradients of any order pass through it. On
symbolic tensors its functions are traced once, and become the bodies of one step.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from mindlayers._backends import to_host
from mindlayers._context import scope
from mindlayers._core.lineage import changing, may_change
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import is_symbolic
from mindlayers._core.tensor import Constant, Tensor, as_tensor
from mindlayers._dtypes import FLOATS, Array, promote
from mindlayers._errors import InputError, SettingError, TraceError
from mindlayers._ir.dims import count, differ
from mindlayers._tree import leaves, map_leaves
from mindlayers.ops._creation import full


def leaf_as_tensor(leaf: Any) -> Tensor:
    """Convert to a tensor. A number or an array takes its precision from the tensors it meets."""
    if is_symbolic(leaf) and not isinstance(leaf, Tensor):  # a free size
        return full((), leaf, "int64")
    return as_tensor(np.asarray(leaf) if isinstance(leaf, float) else leaf, Constant)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf_as_tensor(leaf) for leaf in leaves(tree) if leaf is not None]


def shaped_like(tree: Any, tensors: Sequence[Any]) -> Any:
    each = iter(tensors)
    return map_leaves(lambda leaf: None if leaf is None else next(each), tree)


def _outline(tree: Any) -> Any:
    """Describe how a value is nested, with "tensor" for each leaf. A list counts as a tuple."""
    if isinstance(tree, dict):
        return {key: _outline(item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return tuple(map(_outline, tree))
    return None if tree is None else "tensor"


def in_order_of(model: Any, tree: Any, what: str) -> list[Tensor]:
    """List the tensors of `tree` in the order of `model`. Both must be nested alike."""
    if _outline(tree) != _outline(model):
        raise InputError(
            f"expected {what} to have the structure {_outline(model)}, found {_outline(tree)}"
        )
    if isinstance(model, dict):
        return [x for key in model for x in in_order_of(model[key], tree[key], what)]
    if isinstance(model, tuple | list):
        return [x for pair in zip(model, tree) for x in in_order_of(*pair, what)]
    return tensors_in(tree)


def as_condition(value: Any, what: str) -> Tensor:
    truth = leaf_as_tensor(value)
    if truth._shape is not None and differ(count(truth.shape), 1):
        raise InputError(f"expected {what} to be one value, found shape {truth.shape}")
    return truth


def may_differ_later(truth: Tensor) -> bool:
    """Whether a value came from weights or random numbers, so that it is not a constant."""
    return isinstance(truth, Parameter) or truth._origin is not None or may_change(truth._lineage)


def marked_as_chosen(may_differ: bool, results: list[Tensor]) -> list[Tensor]:
    """Mark results that another call might choose differently, so that they are not constants."""
    if not may_differ or scope.running.get() is not None or scope.tape.get() is not None:
        return results
    marked = list(map(copy.copy, results))
    for y in marked:
        y._lineage = changing(y._lineage)
    return marked


def is_true(truth: Array) -> bool:
    if truth.size != 1:
        raise InputError(f"expected a condition to be one value, found shape {truth.shape}")
    return bool(to_host(truth).item())


def refuse_under_tape(name: str) -> None:
    if scope.tracer.get() is not None and scope.tape.get() is not None:
        raise TraceError(f"the gradient of {name} depends on values, so it cannot be traced")


def check_functions(name: str, **given: Any) -> None:
    for what, function in given.items():
        if not callable(function):
            raise SettingError(f"{name}: expected a function as {what}, found {function!r:.60}")


def is_weak(x: Tensor) -> bool:
    """Whether it stands for a number or a bare array, which has no precision of its own."""
    return type(x) is Constant


def as_weak_as(new: Tensor, *sources: Tensor) -> Tensor:
    """Let a new tensor take its precision from others, if all that it is made of does."""
    if all(map(is_weak, sources)):
        new.__class__ = Constant
    return new


def joined_type(old: Tensor, new: Tensor) -> str:
    is_free = is_weak(old) and new.dtype in FLOATS and not is_weak(new)
    return new.dtype if is_free else promote(old.dtype, new.dtype)
