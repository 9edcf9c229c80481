"""Random numbers. They come from `ml.seed`'s generator, so a node's own seed has no effect."""

from typing import Any

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import DTYPES

_RULES = {"never_folds": True, "allowed": {"dtype": DTYPES}}


def _like(call: Call) -> tuple[Any, str]:
    """The shape and the type of the result."""
    if not call.has(0):
        return call["shape"], DTYPES[call["dtype"]]
    x = call.tensor()
    return ops.shape(x) if x._shape is None else x.shape, DTYPES.get(call["dtype"], x.dtype)


@operator("RandomNormal", "RandomNormalLike", **_RULES)
def _normal(call: Call) -> Any:
    shape, dtype = _like(call)
    return ops.random_normal(shape, call["mean"], call["scale"], dtype)


@operator("RandomUniform", "RandomUniformLike", **_RULES)
def _uniform(call: Call) -> Any:
    shape, dtype = _like(call)
    return ops.random_uniform(shape, call["low"], call["high"], dtype)


@operator("Bernoulli", **_RULES)
def _bernoulli(call: Call) -> Any:
    shape, dtype = _like(call)
    return cast(ops.less(ops.random_uniform(shape, dtype="float32"), call.tensor()), dtype)


@operator("Multinomial", **_RULES)
def _multinomial(call: Call) -> Any:
    """Each sample is the first class at which the running total of the chances passes a draw."""
    totals = ops.cumsum(ops.softmax(cast(call.tensor(), "float32")), -1)
    draws = ops.random_uniform((totals.shape[0], call["sample_size"], 1), dtype="float32")
    passed = ops.less_equal(totals[:, None, :-1], draws * totals[:, None, -1:])
    return cast(ops.sum(passed, -1), DTYPES[call["dtype"]])
