"""The rule for resizing.

The usual cases are one Resize node. Runtimes lack the others, or round their positions in float32,
so for those the graph works out the tables of `compat.resampling` and gathers by them.
"""

from functools import reduce
from typing import Any

from mindlayers._dtypes import FLOATS
from mindlayers._ir.dims import known
from mindlayers._tree import leaves
from mindlayers.compat.reference.resampling import as_ratio
from mindlayers.interop._onnx_export.wires import Rules, Wire, rules_for
from mindlayers.ops._resizing import SMALL_IMAGE
from mindlayers.ops._windows import per_axis

_NEAREST = {
    "floor": ("Floor", 0.0),
    "ceil": ("Ceil", 0.0),
    "round_prefer_floor": ("Ceil", -0.5),
    "round_prefer_ceil": ("Floor", 0.5),
}


def _resize(x: Wire, *, size: Any, scale: Any, axes: Any, region: Any, **how: Any) -> Wire:
    shape, graph = x.shape, x.graph
    chosen = [axis % x.ndim for axis in (range(2, x.ndim) if axes is None else axes)]
    targets = dict(zip(chosen, per_axis("size", scale if size is None else size, len(chosen))))
    if how["method"] != "nearest" and x.dtype not in FLOATS:
        x = x.to("float32")
    if _is_usual(x, targets, size is None, **how):
        return _resize_node(x, targets, size is None, **how)
    lengths = {axis: graph.scalar(shape[axis], "float64") for axis in chosen}
    wanted = {axis: graph.scalar(target, "float64") for axis, target in targets.items()}
    if size is None:
        plans = {a: ((lengths[a] * wanted[a]).op("Floor"), wanted[a]) for a in chosen}
    elif how["aspect_ratio"] == "stretch":
        plans = {axis: (wanted[axis], None) for axis in chosen}  # type: ignore[misc]
    else:
        pick = Wire.at_most if how["aspect_ratio"] == "not_larger" else Wire.at_least
        common = reduce(pick, (wanted[axis] / lengths[axis] for axis in chosen))
        plans = {axis: ((lengths[axis] * common + 0.5).op("Floor"), common) for axis in chosen}
    outside = []
    for axis, part in zip(chosen, region or [(0.0, 1.0)] * len(chosen)):
        length, (outputs, factor) = lengths[axis], plans[axis]
        if size is None and isinstance(targets[axis], int | float):
            ratio: tuple[Any, Any] = as_ratio(targets[axis])
        else:
            ratio = (factor, 1) if factor else (outputs.at_least(1), length)
        positions = _positions(length, outputs, ratio, part, how["coordinates"])
        if how["coordinates"] == "pytorch_nearest" and size is None and len(chosen) == 2:
            is_small = plans[chosen[0]][0] + plans[chosen[1]][0] <= SMALL_IMAGE
            is_whole = outputs.equals(length) | outputs.equals(2 * length)
            whole = _positions(length, outputs, (outputs, length), part, "asymmetric")
            positions = (is_small & is_whole).where(whole, positions)
        after = len(shape) - axis - 1
        x = _sampled(x, axis, after, positions, length, factor or outputs / length, **how)
        if how["coordinates"] == "tf_crop_and_resize":
            outside.append(((positions < 0) | (positions > length - 1)).trailed(after))
    for beyond in outside:
        x = beyond.where(how["fill"], x)
    computed = any(isinstance(leaf, Wire) for leaf in leaves(scale))
    if computed or not known(*leaves(size), *(shape[axis] for axis in chosen)):
        x.shaped(tuple(None if axis in targets else n for axis, n in enumerate(shape)))
    return x


def _is_usual(x: Wire, targets: dict[int, Any], scaled: bool, **how: Any) -> bool:
    method, coordinates = how["method"], how["coordinates"]
    if (
        x.dtype != "float32"
        or x.ndim not in ((4,) if method == "cubic" else (3, 4, 5))
        or min(targets, default=0) < 2
        or how["antialias"]
        or how["aspect_ratio"] != "stretch"
        or coordinates not in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
        or (method == "nearest" and coordinates == "align_corners")
    ):
        return False
    if scaled:
        return all(isinstance(s, int | float) and s % 1 == 0 for s in targets.values())
    pairs = [(x.shape[axis], outputs) for axis, outputs in targets.items()]
    return method != "nearest" or all(known(n, m) and n and m % n == 0 for n, m in pairs)


def _resize_node(x: Wire, targets: dict[int, Any], scaled: bool, **how: Any) -> Wire:
    if scaled:
        factors = [targets.get(axis, 1) for axis in range(x.ndim)]
        inputs: list[Any] = [None, x.graph.constant(factors, "float32")]
    else:
        inputs = [None, None, [targets.get(axis, size) for axis, size in enumerate(x.shape)]]
    return x.op(
        "Resize",
        *inputs,
        mode=how["method"],
        coordinate_transformation_mode=how["coordinates"],
        nearest_mode=how["rounding"],
        cubic_coeff_a=float(how["cubic_coefficient"]),
        exclude_outside=int(how["exclude_outside"] and how["method"] == "cubic"),
    )


def _positions(
    length: Wire, outputs: Wire, ratio: tuple[Any, Any], region: Any, coordinates: str
) -> Any:
    """Where in the input each output lies. `ratio` is the scale, as a fraction."""
    numbers = length.graph.count_to(outputs, "float64")

    def unscaled(values: Wire) -> Any:
        return values * ratio[1] / ratio[0]

    if coordinates.startswith("pytorch_nearest"):
        step = (length.like(1) * ratio[1] / ratio[0]).to("float32")
        half = 0.5 if coordinates == "pytorch_nearest_exact" else 0
        return ((numbers + half).to("float32") * step).to("float64") - half
    cornered = numbers * (length - 1) / (outputs - 1).at_least(1)
    centred = unscaled(numbers + 0.5) - 0.5
    start, stop = region
    along = (outputs > 1).where(cornered, (numbers + length - 1) / 2)
    return {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (length - unscaled(outputs)) / 2,
        "pytorch_linear": outputs.equals(length).where(numbers, centred),
        "pytorch_half_pixel": outputs.equals(1).where(numbers, centred),
        "align_corners": cornered,
        "asymmetric": unscaled(numbers),
        "tf_crop_and_resize": (length - 1) * start + along * (length.like(0) + stop - start),
    }[coordinates]


def _sampled(
    x: Wire, axis: int, after: int, positions: Wire, length: Wire, factor: Wire, **how: Any
) -> Any:
    def gathered(places: Wire) -> Wire:
        return x.op("Gather", places.at_least(0).at_most(length - 1).to("int64"), axis=axis)

    if how["method"] == "nearest":
        rounding, shift = _NEAREST[how["rounding"]]
        return gathered((positions + shift).op(rounding))
    stretch = factor.at_most(1) if how["antialias"] else length.like(1)
    radius = ((1 if how["method"] == "linear" else 2) / stretch).op("Ceil")
    positions = positions.trailed(1)
    places = positions.op("Floor") + (x.graph.count_to(2 * radius, "float64") + 1 - radius)
    d = abs(places - positions) * stretch
    if how["method"] == "linear":
        weights = (1 - d).at_least(0)
    else:
        a = how["cubic_coefficient"]
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
        weights = (d <= 1).where(near, (d < 2).where(far, 0))
    if how["exclude_outside"]:
        weights = ((places >= 0) & (places < length)).where(weights, 0)
    if how["exclude_outside"] or how["antialias"]:
        sums = weights.reduce("Sum", [1])
        weights /= sums.equals(0).where(1, sums)
    return (gathered(places) * weights.to(x.dtype).trailed(after)).reduce("Sum", [axis + 1], False)


RULES: Rules = rules_for({"resize": _resize})
