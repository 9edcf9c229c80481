"""The rules for layers that have weights."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers import layers, ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import larger, smaller
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential
from mindlayers.interop._mindseye.spec import Rule, Spec, formula, image_formula


def _dense(spec: Spec) -> Layer:
    shape = spec.dimensions("outputDims", low=1)[::-1]
    ins, outs = math.prod(spec.dimensions("inputDims", low=1)), math.prod(shape)
    flat = spec.flat("weights", ins * outs)
    old, new = flat.reshape(ins, outs).T, flat.reshape(outs, ins)
    weight = spec.parameter(new if _is_new_order(spec, old, new) else old)
    chain = {
        "flatten": layers.Flatten(),
        "linear": layers.Linear(ins, outs, use_bias=False, weight=weight),
    }
    return Sequential(chain if len(shape) == 1 else chain | {"reshape": layers.Reshape(shape)})


def _is_new_order(spec: Spec, old: NDArray[np.float64], new: NDArray[np.float64]) -> bool:
    survey, on_gpu = spec.reading.survey, spec.kind.startswith("cudnn.")
    if spec.reading.dense_order != "auto":
        return spec.reading.dense_order == "new"
    if survey.is_old or (on_gpu and survey.needs_gpu):
        return False
    if (survey.is_new and not on_gpu) or np.array_equal(old, new, equal_nan=True):
        return True
    raise spec.error(
        "the file does not show which order these weights are in. Pass dense_order='old' "
        "(--dense-order old) if the model "
        + ("ran on a GPU" if on_gpu else "was saved before 26 January 2018")
        + ", and otherwise 'new'"
    )


def _kernels(spec: Spec) -> NDArray[np.float64]:
    """`(in * out, height, width)`, flipped: MindsEye convolves where `ops.conv` correlates."""
    kernels = spec.tensor("filter")
    if kernels.ndim != 3:
        raise spec.error(f"expected a filter of 3 dimensions, found {list(kernels.shape[::-1])}")
    return kernels[:, ::-1, ::-1]


def _strided_pads(size: Any, kernel: int, stride: int, padding: int) -> tuple[Any, Any]:
    """The zeros that the simple layer puts before and after an axis."""
    extra = (kernel - size) % stride
    border = larger(padding - (extra + 1) // 2, 0) if padding else 0
    if stride > kernel:
        extra -= kernel * smaller(extra // kernel, 1)
    return border + extra // 2, border + extra - extra // 2


def _simple_convolution(spec: Spec, x: Tensor) -> Tensor:
    """The file gives only the product of the band counts, so the input splits the filter."""
    kernels, stride = _kernels(spec), spec.per_axis("stride", 1, low=1)
    size = kernels.shape[1:]
    padding = [spec.integer(f"padding{axis}", k // 2, low=0) for axis, k in zip("YX", size)]
    weight = ops.reshape(spec.weight("filter", kernels), (-1, x.shape[1], *size))
    pads = tuple(map(_strided_pads, x.shape[2:], size, stride, padding))
    return ops.conv(x, weight, None, stride, pads)


def _convolution(spec: Spec) -> Layer:
    kernels, stride = _kernels(spec), spec.per_axis("stride", 1, low=1)
    size, padding = kernels.shape[1:], spec.per_axis("padding", 0)
    weight = None
    if "inputBands" in spec:
        ins = spec.integer("inputBands", low=1)
        outs = spec.integer("outputBands", max(len(kernels) // ins, 1), low=1)
        if ins * outs != len(kernels):
            raise spec.error(f"expected a filter of {ins} * {outs} bands, found {len(kernels)}")
        weight = kernels.reshape(ins, outs, *size).swapaxes(0, 1)
        if stride == (1, 1) and min(padding) >= 0:
            zeros = tuple(amount + k // 2 for amount, k in zip(padding, size))
            given = spec.parameter(weight)
            return layers.Conv2d(ins, outs, size, padding=zeros, use_bias=False, weight=given)

    def convolve(spec: Spec, x: Tensor) -> Tensor:
        filters: Tensor
        if weight is None:
            split = ops.reshape(spec.weight("filter", kernels), (x.shape[1], -1, *size))
            filters = ops.transpose(split, (1, 0, 2, 3))
        else:
            filters = spec.weight("weight", weight)
        pads, crops = zip(*map(_margins, x.shape[2:], size, stride, padding))
        x = _cropped(x, [max(-amount, 0) for amount in padding])
        return _cropped(ops.conv(x, filters, None, stride, pads), crops)

    return spec.graph(convolve, images=True)


def _margins(size: Any, kernel: int, stride: int, padding: int) -> tuple[tuple[Any, Any], int]:
    """The general layer's zeros around one axis, and what it cuts off each end of the result."""
    rim = (kernel - 1) // 2 if stride > 1 else 0  # at stride 1, adding and cutting it cancel
    before, after = _strided_pads(size + 2 * (padding + rim), kernel, stride, kernel // 2)
    added = max(padding, 0) + rim
    return (before + added, after + added), rim + max(-padding, 0)


def _cropped(x: Tensor, amounts: Any) -> Tensor:
    return ops.pad(x, [(-amount, -amount) for amount in amounts]) if any(amounts) else x


def _bias(spec: Spec, x: Tensor) -> Any:
    return layers.Add(flat=True)(x, spec.weight("bias", spec.tensor("bias").reshape(1, -1)))


def _per_band(spec: Spec, name: str) -> Tensor:
    return spec.weight(name, spec.tensor("bias").reshape(-1, 1, 1))


def _linear_activation(spec: Spec, x: Tensor) -> Tensor:
    scale, bias = map(spec.weight, ("scale", "bias"), spec.flat("weights", 2))
    finite = ops.isfinite(scale * x + bias)
    # The inner `where` keeps an infinite input out of the weights' gradients.
    return ops.where(finite, scale * ops.where(finite, x, 0.0) + bias, 0.0)


def _value(spec: Spec) -> Layer:
    if "values" in spec:
        read = spec.reading.tensors.read
        batch = [read(item, spec.at("values")) for item in spec.items("values")]
    else:
        batch = [spec.tensor("value")]
    if len({sample.shape for sample in batch}) != 1:
        raise spec.unexpected("values", "a list of tensors of one shape")
    values = spec.parameter(batch)
    return Graph((), ops.reshape(values, values.shape), names={"values": values})


RULES: dict[str, Rule] = {
    "java.FullyConnectedLayer": _dense,
    "java.FullyConnectedReferenceLayer": _dense,
    "cudnn.FullyConnectedLayer": _dense,
    "cudnn.SimpleConvolutionLayer": image_formula(_simple_convolution),
    "cudnn.ConvolutionLayer": _convolution,
    "java.BiasLayer": formula(_bias),
    "java.ImgBandBiasLayer": image_formula(lambda s, x: x + _per_band(s, "bias")),
    "cudnn.ImgBandBiasLayer": image_formula(lambda s, x: x + _per_band(s, "bias")),
    "java.ImgBandScaleLayer": image_formula(lambda s, x: x * _per_band(s, "scale")),
    "java.LinearActivationLayer": formula(_linear_activation),
    "java.ReLuActivationLayer": formula(
        lambda s, x: ops.relu(s.weight("scale", s.flat("weights", 1)[0]) * x)
    ),
    "ValueLayer": _value,
}
