"""Normalisation."""

from typing import Any

from mindlayers import layers, ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import HALVES
from mindlayers._ir.shapes import checked_axis
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Known, dtype_named
from mindlayers.interop._onnx_import.operators.axes import fixed
from mindlayers.interop._onnx_metadata import FIXED


def _fits(call: Call, shape: tuple[Any, ...], *positions: int) -> bool:
    """Whether these inputs, as far as they are given, can be a layer's weights of this shape."""
    shapes = (call.input(position).shape for position in positions if call.has(position))
    return fixed(*shape) and call.weights(*positions) and all(found == shape for found in shapes)


def _is_neutral(call: Call) -> bool:
    """Whether the scale and bias are the ones and zeros that stand in for a norm that has none."""
    given = [(call.input(i), neutral) for i, neutral in ((1, 1), (2, 0)) if call.has(i)]
    return all(isinstance(value, Known) and value.is_all(neutral) for value, neutral in given)


def _affine(call: Call) -> dict[str, Any]:
    """The scale and bias as a layer takes them."""
    if _is_neutral(call):
        return {"weight": None, "bias": None, "use_bias": True}
    return {"weight": call.input(1), "bias": call.input(2), "use_bias": call.has(2)}


@operator("BatchNormalization", allowed={"spatial": (1,)})
def _batch_norm(call: Call) -> Any:
    x, eps, keep = call.tensor(), call["epsilon"], call["momentum"]
    if call["training_mode"] or (call.opset < 14 and any(map(call.wants, range(1, 5)))):
        y, *batch = ops.batch_norm_training(x, call.tensor(1), call.tensor(2), eps=eps)
        old = (call.as_tensor(value, trainable=False) for value in call.inputs[3:])
        return y, *(running * keep + new * (1 - keep) for running, new in zip(old, batch))
    shape = call.input(1).shape
    if len(shape) != 1 or not _fits(call, shape, 1, 2, 3, 4) or not 2 <= len(x._shape or ()) <= 5:
        mean, variance = (call.as_tensor(value, trainable=False) for value in call.inputs[3:])
        return ops.batch_norm(x, mean, variance, call.tensor(1), call.tensor(2), eps=eps)
    return call.layer(
        getattr(layers, f"BatchNorm{max(x.ndim - 2, 1)}d"),
        num_features=shape[0],
        eps=eps,
        momentum=round(1 - keep, 7),
        affine=not _is_neutral(call),
        **_affine(call),
        running_mean=_statistic(call, 3),
        running_var=_statistic(call, 4),
    )(x)


def _statistic(call: Call, position: int) -> Known:
    """A copy for this norm alone: exporters store equal tensors once, and these will diverge."""
    known = call.input(position)
    form = f"statistic {position} of {call.node.scope or id(call.node)}"
    own = Known(known.array, known.dtype, known.name, is_frozen=FIXED in call.node.notes)
    copy: Known = known.forms.setdefault(form, own)
    return copy


@operator("InstanceNormalization")
def _instance_norm(call: Call) -> Any:
    x, eps, shape = call.tensor(), call["epsilon"], call.input(1).shape
    if len(shape) != 1 or not _fits(call, shape, 1, 2):
        return ops.instance_norm(x, weight=call.tensor(1), bias=call.tensor(2), eps=eps)
    settings = {"eps": eps, "affine": not _is_neutral(call), **_affine(call)}
    if len(x._shape or ()) == 4:
        return call.layer(layers.InstanceNorm2d, num_features=shape[0], **settings)(x)
    return call.layer(layers.GroupNorm, num_groups=shape[0], num_channels=shape[0], **settings)(x)


@operator("GroupNormalization")
def _group_norm(call: Call) -> Any:
    x, groups, eps = call.tensor(), call["num_groups"], call["epsilon"]
    channels = x.shape[1]
    if _fits(call, (channels,), 1, 2):
        sizes = {"num_groups": groups, "num_channels": channels}
        affine = not _is_neutral(call)
        return call.layer(layers.GroupNorm, **sizes, eps=eps, affine=affine, **_affine(call))(x)
    weight, bias = call.optional(1), call.optional(2)
    if call.opset < 21:  # one scale and bias for each group
        weight, bias = (ops.repeat(call.tensor(i), channels // groups) for i in (1, 2))
    return ops.group_norm(x, groups, weight, bias, eps)


def _trailing(call: Call) -> tuple[Any, ...]:
    """The sizes of the axes that a layer norm works over."""
    x, axis, scale = call.tensor(), call["axis"], call.input(1)
    if x._shape is None and axis < 0 and scale.ndim == -axis and 1 not in scale.shape:
        return tuple(scale.shape)
    return x.shape[checked_axis(axis, x.shape) :]


@operator("LayerNormalization")
def _layer_norm(call: Call) -> Any:
    x, shape, eps = call.tensor(), _trailing(call), call["epsilon"]
    if _fits(call, shape, 1, 2):
        sizes = {"normalized_shape": shape if shape[1:] else shape[0], "eps": eps}
        affine = not _is_neutral(call)
        y = call.layer(layers.LayerNorm, **sizes, elementwise_affine=affine, **_affine(call))(x)
    else:
        y = _scaled_and_shifted(call, ops.layer_norm(x, shape, eps=eps))
    if not call.wants(1) and not call.wants(2):
        return y
    wide, axes = cast(x, dtype_named(call["stash_type"])), tuple(range(-len(shape), 0))
    deviation = ops.sqrt(ops.var(wide, axes, keepdims=True) + eps)
    return y, ops.mean(wide, axes, keepdims=True), ops.reciprocal(deviation)


@operator("RMSNormalization")
def _rms_norm(call: Call) -> Any:
    x, shape, eps = call.tensor(), _trailing(call), call["epsilon"]
    if not _fits(call, shape, 1):
        return _scaled_and_shifted(call, ops.rms_norm(x, shape, eps=eps))
    weight = _affine(call)["weight"]
    sizes = {"normalized_shape": shape if shape[1:] else shape[0], "eps": eps}
    return call.layer(layers.RMSNorm, **sizes, elementwise_affine=bool(weight), weight=weight)(x)


def _scaled_and_shifted(call: Call, y: Tensor) -> Tensor:
    y = y * call.tensor(1) if call.has(1) else y
    return y + call.tensor(2) if call.has(2) else y


@operator("LpNormalization", allowed={"p": (1, 2)})
def _unit_length(call: Call) -> Any:
    length = ops.norm(call.tensor(), call["p"], call["axis"], keepdims=True)
    return call.tensor() / ops.where(ops.equal(length, 0), 1, length)


@operator("MeanVarianceNormalization")
def _standardize(call: Call) -> Any:
    x, axes = call.tensor(), call["axes"] or None
    wide = cast(x, "float32") if x.dtype in HALVES else x
    eps = 1e-9 if call["epsilon"] is None else call["epsilon"]
    centred = wide - ops.mean(wide, axes, keepdims=True)
    return cast(centred / (ops.std(wide, axes, keepdims=True) + eps), x.dtype)


@operator("LRN")
def _local_response_norm(call: Call) -> Any:
    x, size = call.tensor(), call["size"]
    norm = call.layer(
        layers.LocalResponseNorm, size=size, alpha=call["alpha"], beta=call["beta"], k=call["bias"]
    )
    # A window of even size leans forward in ONNX, and back in the layer.
    return norm(x) if size % 2 else ops.flip(norm(ops.flip(x, 1)), 1)
