import math

import numpy as np

from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats, integers, layer_case, op_case

X, Y, ROW = floats(3, 4), floats(3, 4, seed=1, low=-1.7, high=2.1), floats(4, seed=2, high=1.3)
POSITIVE, UNIT = floats(3, 4, low=0.6, high=2.5), floats(3, 4, low=-0.8, high=0.8)
CUBE = floats(2, 3, 4)
WHOLE, SMALL = integers(40, 3, 4) - 20, integers(3, 3, 4, seed=1) + 1
REDUCTIONS = ("replace", "add", "multiply", "maximum", "minimum")


def each(names, **settings):
    return lambda *xs: tuple(getattr(ops, name)(*xs, **settings) for name in names.split())


def spectrum(x):
    z = ops.fft(ops.stop_gradient(x), 5) * (1 + 2j)
    parts = z.real, z.imag, ops.angle(z + 99), abs(ops.ifft(z.conj()))
    # Spectra have no 16-bit type, so the results are brought back to that of the input.
    return tuple(ops.full_like(x, part[:, 1:]) for part in parts)


CASES = [
    layer_case("Linear", lambda: L.Linear(4, 3), CUBE),
    layer_case("Linear.no_bias", lambda: L.Linear(4, 2, use_bias=False), X),
    layer_case("GramMatrix", L.GramMatrix, floats(2, 3, 2, 2)),
    layer_case("Add", L.Add, X, Y, UNIT),
    layer_case("Add.flat", lambda: L.Add(flat=True), floats(3, 1), floats(3, 2, 2), X),
    layer_case("Multiply", L.Multiply, X, Y, UNIT),
    layer_case("Concatenate", lambda: L.Concatenate(1), X, floats(3, 2), Y),
    layer_case("Concatenate.flat", lambda: L.Concatenate(flat=True), X, floats(3, 2, 2)),
    layer_case("Residual", lambda: L.Residual(L.Linear(4, 4)), X),
    layer_case("Residual.shortcut", lambda: L.Residual(L.Linear(4, 2), L.Linear(4, 2)), X),
    layer_case("Identity", L.Identity, X),
    layer_case("Flatten", L.Flatten, CUBE),
    layer_case("Unflatten", lambda: L.Unflatten(2, (-1, 2)), CUBE),
    layer_case("Reshape", lambda: L.Reshape((6, -1)), CUBE),
    layer_case("Permute", lambda: L.Permute((0, 2, 1)), CUBE),
    layer_case("Slice", lambda: L.Slice(-1, 0, -2, axis=-1), CUBE),
    layer_case("Split", lambda: L.Split((1, 3)), X),
    layer_case("Bias", lambda: L.Bias(3, axis=1, bias=floats(3)), CUBE),
    layer_case("Scale", lambda: L.Scale(4, weight=ROW), CUBE),
    layer_case("Constant", lambda: L.Constant(4, value=ROW), X),
    op_case("arithmetic", each("add subtract multiply maximum minimum"), X, ROW),
    op_case("division", each("divide power"), POSITIVE, ROW),
    op_case(
        "remainders", each("floor_divide remainder fmod"), X, np.float32([0.75, -1.25, 3, 0.875])
    ),
    op_case("arctan2", ops.arctan2, X, Y),
    op_case("integers", each("floor_divide remainder fmod power"), WHOLE, SMALL, gradients=False),
    op_case("signs", each("negative abs sign square copy"), X),
    op_case("rounding", each("floor ceil trunc round"), X),
    op_case("exponentials", each("exp expm1 sinh cosh tanh arcsinh"), X),
    op_case("logarithms", each("log log1p log2 log10 sqrt reciprocal"), POSITIVE),
    op_case("angles", each("sin cos tan arcsin arccos arctan arctanh"), UNIT),
    op_case("arccosh", lambda x: ops.arccosh(x + 1), POSITIVE),
    op_case("clip", lambda x, low: (ops.clip(x, low, 1.5), ops.clip(x, max=0.5)), X, ROW),
    op_case("astype", lambda x: x.astype("int32") + x, X),
    op_case("stop_gradient", ops.stop_gradient, X, gradients=False),
    op_case(
        "comparisons",
        each("equal not_equal less less_equal greater greater_equal"),
        SMALL,
        SMALL[::-1].copy(),
        gradients=False,
    ),
    op_case("logic", each("logical_and logical_or logical_xor"), X > 0, Y > 0, gradients=False),
    op_case("predicates", each("isnan isinf isfinite logical_not"), X, gradients=False),
    op_case(
        "bits",
        lambda a, b: (a & b, a | b, a ^ b, ~a, a << b, a >> b),
        (WHOLE + 20).astype(np.uint32),
        SMALL.astype(np.uint32),
        gradients=False,
    ),
    op_case("where", lambda mask, x: ops.where(mask, x, -1.0), Y > 0, X),
    op_case(
        "reshaping",
        lambda x: (x.reshape(4, -1), x.flatten(1), ops.expand_dims(x, (0, 2)).squeeze(2)),
        CUBE,
    ),
    op_case("reordering", lambda x: (x.T, ops.flip(x, (0, 2)), ops.roll(x, 1, -1)), CUBE),
    op_case(
        "repeating",
        lambda x: (ops.broadcast_to(x, (2, 3, 4)), ops.tile(x, (2, 1, 2)), ops.repeat(x, 2, 1)),
        X,
    ),
    op_case("stack", lambda a, b: ops.stack([a, b], -1), X, Y),
    op_case("triangles", lambda x: (ops.tril(x), ops.triu(x, 1)), CUBE),
    op_case("full", lambda x: (ops.full((2, 4), x), ops.full_like(x, 2.5) + x), ROW),
    op_case("ones", lambda x: x + ops.ones(ops.shape(x)), X),
    op_case("arange", lambda x: x * ops.arange(ops.shape(x)[1]), X),
    op_case("slice", lambda x: x[-1, None, ..., 3:0:-2], CUBE),
    op_case("take", lambda x, i: ops.take(x, i, 1), CUBE, integers(6, 2, 2) - 3),
    op_case("index", lambda x, i, j: x[i, :, j], CUBE, integers(2, 3), integers(4, 2, 1)),
    op_case("masked", lambda x, mask: x[:, mask], CUBE, Y > 0),
    op_case("argwhere", ops.argwhere, X > 0, gradients=False),
    op_case("gather", each("gather take_along_axis", axis=1), X, integers(4, 3, 2)),
    op_case(
        "scatter",
        lambda x, i, v: tuple(ops.scatter(x, i, v, how) for how in REDUCTIONS),
        X,
        np.array([2, 0, -1]),
        Y,
    ),
    op_case(
        "scatter_along_axis",
        lambda x, i, v: ops.scatter_along_axis(x, i, v, 1, "add"),
        X,
        integers(4, 3, 4),
        Y,
    ),
    op_case("sorting", lambda x: (ops.sort(x, 0), *ops.top_k(x, 2)), X),
    op_case("reductions", each("sum mean prod max min logsumexp", axis=(0, 2)), CUBE),
    op_case("positions", each("argmax argmin", axis=1, keepdims=True), X, gradients=False),
    op_case("truth", each("any all", axis=0), X > -0.5, gradients=False),
    op_case("scans", each("cumsum cumprod", axis=1), X),
    op_case("spread", each("var std", axis=-1, ddof=1), X),
    op_case("norm", lambda x: tuple(ops.norm(x, p, 1) for p in (1, 2, 3, math.inf)), X),
    op_case(
        "distances",
        each("vecdot cosine_similarity euclidean_distance manhattan_distance", axis=1),
        X,
        Y,
    ),
    op_case("matmul", lambda a, b, v: (a @ b.T, a @ a.mT, a @ v), CUBE, X, ROW),
    op_case("einsum", lambda a, b: ops.einsum("...ij,kj->...ki", a, b), CUBE, X),
    op_case("fourier", spectrum, X, gradients=False),
]
