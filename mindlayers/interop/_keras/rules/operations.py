"""The operations that Keras records between layers, for code such as `x + y` or `x[:, 0]`.

Each function's parameters are named as in the library that it stands for.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._tree import leaves, map_leaves
from mindlayers.interop._keras.rules.activations import by_name
from mindlayers.interop._keras.rules.merging import in_one_layout
from mindlayers.interop._keras.site import Flow, Rule, Site

Function = Callable[..., Any]

# Each row has our op, its class in Keras 3, and its names in TensorFlow.
_UNARY: list[tuple[Function, str, str]] = [
    (ops.abs, "Absolute Abs", "math.abs"),
    (ops.negative, "Negative", "math.negative"),
    (ops.exp, "Exp", "math.exp"),
    (ops.log, "Log", "math.log"),
    (ops.log1p, "Log1p", "math.log1p"),
    (ops.sqrt, "Sqrt", "math.sqrt"),
    (lambda x: x**-0.5, "Rsqrt", "math.rsqrt"),
    (ops.square, "Square", "math.square"),
    (ops.sin, "Sin", "math.sin"),
    (ops.cos, "Cos", "math.cos"),
    (ops.sign, "Sign", "math.sign"),
    (ops.floor, "Floor", "math.floor"),
    (ops.ceil, "Ceil", "math.ceil"),
    (ops.erf, "Erf", "math.erf"),
    (ops.logical_not, "LogicalNot", "math.logical_not"),
    (ops.stop_gradient, "StopGradient", "stop_gradient"),
]
_BINARY: list[tuple[Function, str, str]] = [
    (ops.add, "Add", "__operators__.add math.add"),
    (ops.subtract, "Subtract", "math.subtract"),
    (ops.multiply, "Multiply", "math.multiply"),
    (ops.divide, "Divide TrueDivide", "math.truediv math.divide"),
    (ops.power, "Power", "math.pow"),
    (ops.floor_divide, "FloorDivide", ""),
    (ops.remainder, "Mod", ""),
    (ops.maximum, "Maximum", "math.maximum"),
    (ops.minimum, "Minimum", "math.minimum"),
    (ops.equal, "Equal", "math.equal"),
    (ops.not_equal, "NotEqual", "math.not_equal"),
    (ops.greater, "Greater", "math.greater"),
    (ops.greater_equal, "GreaterEqual", "math.greater_equal"),
    (ops.less, "Less", "math.less"),
    (ops.less_equal, "LessEqual", "math.less_equal"),
    (ops.logical_and, "LogicalAnd", "math.logical_and"),
    (ops.logical_or, "LogicalOr", "math.logical_or"),
]
_REDUCTIONS: list[tuple[Function, str, str]] = [
    (ops.sum, "Sum", "math.reduce_sum"),
    (ops.mean, "Mean", "math.reduce_mean"),
    (ops.max, "Max Amax", "math.reduce_max"),
    (ops.min, "Min Amin", "math.reduce_min"),
    (ops.prod, "Prod", "math.reduce_prod"),
    (ops.logsumexp, "Logsumexp", "math.reduce_logsumexp"),
    (ops.std, "Std", "math.reduce_std"),
    (ops.var, "Var", "math.reduce_variance"),
    (ops.any, "Any", "math.reduce_any"),
    (ops.all, "All", "math.reduce_all"),
]
_ACTIVATIONS = {
    "relu": ("Relu", "nn.relu"),
    "relu6": ("Relu6", "nn.relu6"),
    "sigmoid": ("Sigmoid", "math.sigmoid"),
    "tanh": ("Tanh", "math.tanh"),
    "silu": ("Silu", "nn.silu"),
    "selu": ("Selu", "nn.selu"),
    "softplus": ("Softplus", "math.softplus"),
    "hard_sigmoid": ("HardSigmoid", ""),
    "hard_silu": ("HardSilu", ""),
}


def _whole(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _cast(x: Tensor, dtype: str | None = None) -> Tensor:
    is_kept = dtype is None or (dtype in FLOATS and x.dtype in FLOATS)
    return x if is_kept else ops.astype(x, dtype)


def _matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _broadcast(x: Tensor, shape: list[int | None]) -> Tensor:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return ops.broadcast_to(x, tuple(n if size is None else size for n, size in zip(own, shape)))


def _split(x: Tensor, sizes: int | list[int], axis: int) -> Any:
    if isinstance(sizes, int):
        return ops.split(x, sizes, axis)
    rest = x.shape[axis] - sum(sizes) - 1
    return ops.split(x, np.cumsum([rest if n == -1 else n for n in sizes])[:-1].tolist(), axis)


def _softmax(op: Function, x: Tensor, axis: int | None) -> Any:
    """With no axis, Keras takes all the values together, those of the whole batch."""
    return ops.reshape(op(ops.reshape(x, -1), 0), x.shape) if axis is None else op(x, axis)


def _gelu(x: Tensor, approximate: bool) -> Tensor:
    return ops.gelu(x, "tanh" if approximate else "none")


_OTHERS: dict[str, Function] = {
    "keras.ops.GetItem": lambda x, key: x[_whole(key)],
    "keras.ops.Cast": _cast,
    "keras.ops.ConvertToTensor": lambda x, dtype=None: _cast(x, dtype),
    "keras.ops.Reshape": lambda x, newshape: ops.reshape(x, _whole(newshape)),
    "keras.ops.Transpose": lambda x, axes=None: ops.transpose(x, _whole(axes)),
    "keras.ops.Swapaxes": lambda x, axis1, axis2: ops.swapaxes(x, axis1, axis2),
    "keras.ops.ExpandDims": lambda x, axis: ops.expand_dims(x, _whole(axis)),
    "keras.ops.Squeeze": lambda x, axis=None: ops.squeeze(x, _whole(axis)),
    "keras.ops.Concatenate": lambda xs, axis=0: ops.concatenate(xs, axis),
    "keras.ops.Stack": lambda x, axis=0: ops.stack(x, axis),
    "keras.ops.Split": lambda x, indices_or_sections, axis=0: ops.split(
        x, indices_or_sections, axis
    ),
    "keras.ops.Tile": lambda x, repeats: ops.tile(x, _whole(repeats)),
    "keras.ops.Repeat": lambda x, repeats, axis=None: ops.repeat(x, repeats, axis),
    "keras.ops.Cumsum": lambda x, axis=None: ops.cumsum(x, axis),
    "keras.ops.Flip": lambda x, axis=None: ops.flip(x, _whole(axis)),
    "keras.ops.BroadcastTo": _broadcast,
    "keras.ops.OnesLike": lambda x, dtype=None: ops.ones_like(x, dtype),
    "keras.ops.ZerosLike": lambda x, dtype=None: ops.zeros_like(x, dtype),
    "keras.ops.Where": lambda condition, x1, x2: ops.where(condition, x1, x2),
    "keras.ops.Clip": lambda x, x_min, x_max: ops.clip(x, x_min, x_max),
    "keras.ops.Matmul": lambda x1, x2: ops.matmul(x1, x2),
    "keras.ops.Einsum": lambda *operands, subscripts: ops.einsum(subscripts, *operands),
    "keras.ops.Softmax": lambda x, axis=None: _softmax(ops.softmax, x, axis),
    "keras.ops.LogSoftmax": lambda x, axis=None: _softmax(ops.log_softmax, x, axis),
    "keras.ops.Gelu": _gelu,
    "keras.ops.LeakyRelu": lambda x, negative_slope: ops.leaky_relu(x, negative_slope),
    "keras.ops.Elu": lambda x, alpha: ops.elu(x, alpha),
    "tf.__operators__.getitem": lambda x, slice_spec: x[_whole(slice_spec)],
    "tf.cast": _cast,
    "tf.convert_to_tensor": _cast,
    "tf.identity": lambda x: x,
    "tf.reshape": lambda x, shape: ops.reshape(x, _whole(shape)),
    "tf.compat.v1.transpose": lambda x, perm=None, conjugate=False: ops.transpose(x, _whole(perm)),
    "tf.expand_dims": lambda x, axis: ops.expand_dims(x, _whole(axis)),
    "tf.compat.v1.squeeze": lambda x, axis=None: ops.squeeze(x, _whole(axis)),
    "tf.concat": lambda xs, axis: ops.concatenate(xs, axis),
    "tf.stack": lambda xs, axis=0: ops.stack(xs, axis),
    "tf.split": lambda x, num_or_size_splits, axis=0: _split(x, num_or_size_splits, axis),
    "tf.reverse": lambda x, axis: ops.flip(x, _whole(axis)),
    "tf.clip_by_value": lambda x, clip_value_min, clip_value_max: ops.clip(
        x, clip_value_min, clip_value_max
    ),
    "tf.linalg.matmul": _matmul,
    "tf.nn.softmax": lambda x, axis=-1: ops.softmax(x, axis),
    "tf.nn.log_softmax": lambda x, axis=-1: ops.log_softmax(x, axis),
    "tf.nn.gelu": lambda x, approximate=False: _gelu(x, approximate),
    "tf.nn.leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "tf.nn.bias_add": lambda x, bias: x + np.asarray(bias, x.dtype),
}


def _run(function: Function, is_elementwise: bool, site: Site, /, *args: Any, **kwargs: Any) -> Any:
    names = inspect.signature(function).parameters
    given = {**site.spec.config, **kwargs}
    settings = {key: value for key, value in given.items() if key in names and value is not None}
    flows = [x for x in leaves((args, settings)) if isinstance(x, Flow)]
    has_arrays = any(isinstance(x, list) for x in (*args, *settings.values()))
    keeps_layout = is_elementwise and not has_arrays
    tensors, is_moved = in_one_layout(flows) if keeps_layout else ([x.plain for x in flows], False)
    pending = iter(tensors)
    inputs = map_leaves(lambda x: next(pending) if isinstance(x, Flow) else x, (args, settings))
    outputs = site.formula(lambda a, k: function(*a, **k), *inputs)
    return map_leaves(lambda y: Flow(y, is_moved), outputs)


def _rule(function: Function, is_elementwise: bool = False) -> Rule:
    reads = " ".join(inspect.signature(function).parameters)
    return Rule(partial(_run, function, is_elementwise), reads, {"sparse": (False,)})


def _unary(op: Function) -> Rule:
    return _rule(lambda x: op(x), is_elementwise=True)


def _binary(op: Function) -> Rule:
    def apply(x1: Any, x2: Any = None, y: Any = None) -> Any:
        pair = x1, y if x2 is None else x2
        dtype = next(x.dtype for x in pair if isinstance(x, Tensor))
        as_type = dtype if dtype in FLOATS else None
        return op(*(np.asarray(x, as_type) if isinstance(x, list) else x for x in pair))

    return _rule(apply, is_elementwise=True)


def _reduction(op: Function) -> Rule:
    return _rule(lambda x, axis=None, keepdims=False: op(x, _whole(axis), keepdims=keepdims))


def _activation(name: str) -> Rule:
    return Rule(lambda site, x: by_name(site, name, Flow(x.tensor, x.is_moved)))


def _named(rule: Rule, in_keras: str, in_tensorflow: str) -> dict[str, Rule]:
    names = [f"keras.ops.{name}" for name in in_keras.split()]
    return dict.fromkeys(names + [f"tf.{name}" for name in in_tensorflow.split()], rule)


RULES = {name: _rule(function) for name, function in _OTHERS.items()}
for _make, _rows in ((_unary, _UNARY), (_binary, _BINARY), (_reduction, _REDUCTIONS)):
    for _op, *_names in _rows:
        RULES |= _named(_make(_op), *_names)
for _name, _classes in _ACTIVATIONS.items():
    RULES |= _named(_activation(_name), *_classes)
