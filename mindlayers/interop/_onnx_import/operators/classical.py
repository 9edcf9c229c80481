"""What scikit-learn's converter writes for scalers, encoders and linear models."""

from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers.interop._onnx_import.applying import applied
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.classifiers import CLASSICAL, labels_of
from mindlayers.interop._onnx_import.model import Known, Unsupported

_TRANSFORMS = {"NONE": "Identity", "SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid"}
_TEXT_TABLES = "keys_strings", "values_strings", "classes_strings"


def _floats(call: Call) -> Tensor:
    return cast(call.tensor(), "float32")


def _listed(call: Call, values: Any, dtype: str = "float32") -> Tensor:
    return call.as_tensor(Known(np.array(values, dtype), dtype))


@operator(f"{CLASSICAL}Scaler")
def _scale(call: Call) -> Any:
    x = call.tensor()
    # ONNX Runtime subtracts from a double before it rounds.
    x = x if x.dtype == "float64" else cast(x, "float32")
    offset, scale = _listed(call, call["offset"] or [0]), _listed(call, call["scale"] or [1])
    return cast((x - offset) * scale, "float32")


@operator(f"{CLASSICAL}Normalizer", allowed={"norm": ("MAX", "L1", "L2")})
def _normalize(call: Call) -> Any:
    x, norm = _floats(call), call["norm"]
    size = (
        ops.max(x, -1, keepdims=True)
        if norm == "MAX"
        else ops.norm(x, int(norm[1]), -1, keepdims=True)
    )
    return x / ops.where(ops.equal(size, 0), 1, size)


@operator(f"{CLASSICAL}Binarizer")
def _binarize(call: Call) -> Any:
    return cast(ops.greater(call.tensor(), call["threshold"]), call.input(0).dtype)


@operator(f"{CLASSICAL}Imputer")
def _impute(call: Call) -> Any:
    x = call.tensor()
    kind = "float" if x.dtype in FLOATS else "int64"
    gap, fills = call[f"replaced_value_{kind}"], call[f"imputed_value_{kind}s"]
    if not fills:
        raise Unsupported(f"the attribute imputed_value_{kind}s is missing")
    is_gap = ops.isnan(x) if np.isnan(gap) else ops.equal(x, gap)
    return ops.where(is_gap, _listed(call, fills, x.dtype), x)


@operator(f"{CLASSICAL}ArrayFeatureExtractor")
def _extract(call: Call) -> Any:
    picked = ops.take(call.tensor(), ops.reshape(call.tensor(1), (-1,)), -1)
    return ops.expand_dims(picked, 0) if call.input(0).ndim == 1 else picked


@operator(f"{CLASSICAL}FeatureVectorizer")
def _join_features(call: Call) -> Any:
    parts = [ops.flatten(cast(call.as_tensor(value), "float32"), 1) for value in call.inputs]
    widths = zip(parts, call["inputdimensions"] or (), strict=True)
    return ops.concatenate([ops.pad(x, [(0, width - x.shape[1])]) for x, width in widths], 1)


@operator(f"{CLASSICAL}OneHotEncoder", allowed={"cats_strings": ()})
def _one_hot(call: Call) -> Any:
    values = ops.expand_dims(cast(call.tensor(), "int64"), -1)
    found = ops.equal(values, _listed(call, call["cats_int64s"] or (), "int64"))
    if call["zeros"]:
        return cast(found, "float32")
    # An unknown category has to be an error, so it gets a row that the table does not have.
    count = found.shape[-1]
    rows = ops.where(ops.any(found, -1), ops.argmax(cast(found, "uint8"), -1), count)
    return cast(
        ops.equal(ops.take(ops.arange(count), rows[..., None], 0), ops.arange(count)), "float32"
    )


@operator(f"{CLASSICAL}LabelEncoder", allowed=dict.fromkeys(_TEXT_TABLES, ()))
def _encode_labels(call: Call) -> Any:
    def listed(side: str) -> Known:
        for suffix, dtype in ("int64s", "int64"), ("floats", "float32"):
            if call[f"{side}_{suffix}"]:
                return Known(np.array(call[f"{side}_{suffix}"], dtype), dtype)
        if not isinstance(table := call[f"{side}_tensor"], Known):
            raise Unsupported(f"expected a list of {side}, found none")
        return table

    keys, values = listed("keys"), listed("values")
    if keys.shape != values.shape or keys.ndim != 1:
        raise Unsupported(
            f"expected a value for each of {keys.array.size} keys, found {values.array.size}"
        )
    default = call["default_float" if values.is_float else "default_int64"]
    if isinstance(given := call.node.attributes.get("default_tensor"), Known):
        (default,) = given.numbers()
    if len(np.unique(keys.array)) < len(keys.array):
        raise Unsupported("expected distinct keys, found one twice")
    x, known = ops.expand_dims(call.tensor(), -1), _listed(call, keys.array, keys.dtype)
    found = ops.equal(x, known)
    if np.isnan(keys.array).any():
        found = ops.logical_or(found, ops.logical_and(ops.isnan(x), ops.isnan(known)))
    rows = ops.where(ops.any(found, -1), ops.argmax(cast(found, "uint8"), -1), len(keys.array))
    return ops.take(_listed(call, [*values.array, default], values.dtype), rows, 0)


@operator(f"{CLASSICAL}ZipMap")
def _scores_by_label(call: Call) -> Any:
    """The scores stay an array, with a column for each label."""
    return call.input(0)


def _linear_scores(call: Call, count: int) -> Any:
    x, made = _floats(call), call.node.made
    if not made:
        matrix = np.array(call["coefficients"] or (), "float32").reshape(count, -1)
        made.append(Known(matrix, "float32", "linear.weight", is_weight=True))
        if call["intercepts"]:
            bias = np.array(call["intercepts"], "float32")
            made.append(Known(bias, "float32", "linear.bias", is_weight=True))
    return applied(call, "Gemm", ops.expand_dims(x, 0) if x.ndim == 1 else x, *made, transB=1)


@operator(f"{CLASSICAL}LinearRegressor", allowed={"post_transform": ("NONE",)})
def _regress(call: Call) -> Any:
    return _linear_scores(call, call["targets"])


@operator(f"{CLASSICAL}LinearClassifier", allowed={"post_transform": _TRANSFORMS})
def _classify(call: Call) -> Any:
    labels = labels_of(call.node)
    if len(labels) < 2 or len(call["intercepts"] or ()) != len(labels):
        raise Unsupported("expected two or more labels, and an intercept for each")
    scores = _linear_scores(call, len(labels))
    transformed = applied(call, _TRANSFORMS[call["post_transform"]], scores)
    if not call.wants(0):
        return None, transformed
    if isinstance(labels[0], str):
        raise Unsupported("its text labels can only be the model's first output, before the scores")
    best = ops.argmax(call.as_tensor(scores), 1)
    return ops.take(_listed(call, labels, "int64"), best, 0), transformed
