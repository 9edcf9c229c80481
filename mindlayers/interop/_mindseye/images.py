"""The rules for layers that pool, pad, crop or rearrange images."""

from collections.abc import Callable
from typing import Any

from mindlayers import layers, ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import larger, smaller
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential
from mindlayers.interop._mindseye.spec import Rule, Spec, image_formula

_ALIGNMENTS = {"Left": "left", "Center": "center", "Right": "right"}


def _half(size: Any) -> Any:
    """Java's `size / 2`, which rounds towards zero."""
    return larger(size, 0) // 2 - larger(-size, 0) // 2


def _local_response_norm(spec: Spec) -> Layer:
    width = spec.integer("width", low=1)
    norm = layers.LocalResponseNorm(width, *map(spec.number, ("alpha", "beta", "k")))
    if width % 2:
        return norm
    # An even window reaches further up the bands than down, and ours does the opposite.
    return spec.graph(lambda s, x: ops.flip(norm(ops.flip(x, 1)), 1), images=True)


def _window(spec: Spec) -> tuple[int, ...]:
    return spec.integers(spec.spelling("heapCopy", "inner"), 3, low=1)[::-1]


def _pooled(pool: Callable[..., Tensor], x: Tensor, window: tuple[int, ...]) -> Tensor:
    """Pool with a window over bands, height and width."""
    if window[0] == 1:
        return pool(x, window[1:])
    return ops.squeeze(pool(ops.expand_dims(x, 1), window), 1)


def _max_pooling(spec: Spec, x: Tensor) -> Tensor:
    """The last window of an axis shifts back to fit, so the cells that it shares are repeated."""
    window = _window(spec)
    for axis, step in enumerate(window, 1):
        if step > 1:
            size, later = x.shape[axis], [(0, 0)] * (3 - axis)
            whole = ops.pad(x, [(0, (size - 1) // step * step - size), *later])
            last = ops.pad(x, [(step - size, 0), *later], "replicate")
            x = ops.concatenate([whole, last], axis)
    return _pooled(ops.max_pool, x, window)


def _mirrors_edges(spec: Spec) -> bool:
    survey = spec.reading.survey
    if spec.reading.pooling != "auto":
        return spec.reading.pooling == "new"
    if survey.is_old or survey.has_long_names or survey.has_short_names:
        return survey.has_short_names and not survey.is_old
    raise spec.error(
        "the file does not show how the edges of an image are pooled. Pass pooling='old' "
        "(--pooling old) if the model was saved before March 2019, and otherwise 'new'"
    )


def _cudnn_pooling(spec: Spec, x: Tensor) -> Tensor:
    is_max = spec.choice("mode", {0: True, 2: False})
    window, stride = spec.per_axis("window", low=1), spec.per_axis("stride", low=1)
    padding: tuple[Any, ...] = spec.per_axis("padding", 0, low=0)
    if _mirrors_edges(spec):
        lacks = [(n - 1) // s * s + w - n for n, w, s in zip(x.shape[2:], window, stride)]
        may_be_negative = any(w < s for w, s in zip(window, stride))
        if may_be_negative or any(padding):
            padding = tuple(larger(p - _half(lack + 1), 0) for p, lack in zip(padding, lacks))
        # An axis with cells to spare is cropped only if the other one has to grow.
        resizes = smaller(larger(larger(*lacks), 0), 1) if may_be_negative else 1
        pads = [(resizes * (lack // 2), resizes * (lack - lack // 2)) for lack in lacks]
        x = ops.pad(x, pads, "mirror")
    if is_max:
        return spec.scaled(ops.max_pool(x, window, stride, padding))
    return spec.scaled(ops.avg_pool(x, window, stride, padding, count_include_pad=False))


def _band_reducer(spec: Spec, x: Tensor) -> Tensor:
    reduce = spec.choice("mode", {0: ops.adaptive_max_pool, 2: ops.adaptive_avg_pool})
    return spec.scaled(reduce(x, 1))


def _gramian(spec: Spec, x: Tensor) -> Tensor:
    batch, bands, height, width = x.shape
    features = ops.reshape(x, (batch, bands, height * width))
    gram = ops.divide(features @ ops.transpose(features, (0, 2, 1)), height * width)
    return spec.scaled(ops.reshape(gram, (batch, bands * bands, 1, 1)))


def _concatenation(spec: Spec) -> Layer:
    limit = spec.integer("maxBands", 0)
    if limit <= 0:
        return layers.Concatenate(1)
    return Sequential([layers.Concatenate(1), layers.Slice(0, limit)])


def _band_range(spec: Spec) -> Layer:
    start = spec.integer("from", low=0)
    return layers.Slice(start, spec.integer("to", low=start + 1))


def _space_to_depth(spec: Spec, x: Tensor) -> Tensor:
    """Within a block, x varies more slowly than y: the reverse of `PixelUnshuffle`."""
    step, other = spec.per_axis("kernelSize", low=1)
    if step != other:
        raise spec.error(f"expected a square kernel, found {other} by {step}")
    expands = spec.flag(spec.spelling("expandPlasma", "expand"))
    shuffle = layers.PixelShuffle(step) if expands else layers.PixelUnshuffle(step)
    return ops.transpose(shuffle(ops.transpose(x, (0, 1, 3, 2))), (0, 1, 3, 2))


def _java_crop(spec: Spec, x: Tensor) -> Tensor:
    extras = [wanted - found for wanted, found in zip(spec.per_axis("size", low=1), x.shape[2:])]
    return ops.pad(x, [(_half(extra), extra - _half(extra)) for extra in extras])


def _alignments(spec: Spec) -> list[str]:
    return [spec.choice(key, _ALIGNMENTS, "Center") for key in ("verticalAlign", "horizontalAlign")]


def _frame(spec: Spec) -> dict[str, Any]:
    names = "size_y", "size_x", "vertical_align", "horizontal_align", "round_up"
    values = *spec.per_axis("size", low=1), *_alignments(spec), spec.flag("roundUp", False)
    return dict(zip(names, values))


def _zero_padding(spec: Spec) -> Layer:
    rows, columns = spec.per_axis("size")
    return layers.ZeroPad2d((columns, columns, rows, rows))


def _reflection_padding(spec: Spec, x: Tensor) -> Tensor:
    pads = []
    for extra, align in zip(spec.per_axis("size"), _alignments(spec)):
        before = {"left": 0, "center": extra // 2, "right": extra}[align]
        pads.append((before, extra - before))
    return ops.pad(x, pads, "mirror")


RULES: dict[str, Rule] = {
    "cudnn.LRNLayer": _local_response_norm,
    "java.MaxPoolingLayer": image_formula(_max_pooling),
    "java.AvgPoolingLayer": image_formula(lambda s, x: _pooled(ops.avg_pool, x, _window(s))),
    "cudnn.PoolingLayer": image_formula(_cudnn_pooling),
    "cudnn.BandReducerLayer": image_formula(_band_reducer),
    "cudnn.BandAvgReducerLayer": image_formula(lambda s, x: s.scaled(ops.adaptive_avg_pool(x, 1))),
    "java.MaxImageBandLayer": lambda s: layers.AdaptiveMaxPool2d(1),
    "java.ImgPixelSumLayer": image_formula(lambda s, x: ops.sum(x, 1, keepdims=True)),
    "cudnn.GramianLayer": image_formula(_gramian),
    "java.ImgConcatLayer": _concatenation,
    "cudnn.ImgConcatLayer": _concatenation,
    "java.ImgBandSelectLayer": lambda s: layers.ImgBandSelect(s.integers("bands")),
    "cudnn.ImgBandSelectLayer": _band_range,
    "java.ImgReshapeLayer": image_formula(_space_to_depth),
    "java.ImgCropLayer": image_formula(_java_crop),
    "cudnn.ImgCropLayer": lambda s: layers.ImgCrop(**_frame(s), value=s.number("baseValue", 0.0)),
    "cudnn.ImgPaddingLayer": lambda s: layers.ImgPadding(**_frame(s)),
    "java.ImgZeroPaddingLayer": _zero_padding,
    "cudnn.ImgZeroPaddingLayer": _zero_padding,
    "cudnn.SpatialReflectionPadding": image_formula(_reflection_padding),
}
