"""Settings, types and edge values that the shared cases leave out, at fixed and free sizes."""

import itertools
import math
import random
from typing import get_args

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import ops
from mindlayers.compat.reference.cells import Nonlinearity
from mindlayers.compat.reference.padding import PadMode
from mindlayers.compat.reference.resampling import Coordinates, Rounding
from tests.cases import floats, integers
from tests.interop.onnx_export.running import Exported, graph_of

IMAGES = floats(2, 3, 7, 9)
OTHER_IMAGES = floats(1, 3, 8, 6), floats(3, 3, 11, 13)
FREE = {2: "batch", 7: "height", 9: "width"}
ROWS = floats(5, 4)


def on_images(function, folder):
    Exported(graph_of(function, IMAGES), folder).agrees(IMAGES)
    exported = Exported(graph_of(function, IMAGES, free=FREE), folder)
    for x in IMAGES, *OTHER_IMAGES:
        exported.agrees(x)


def drawn(count, **choices):
    generator = random.Random(0)
    return [{name: generator.choice(v) for name, v in choices.items()} for _ in range(count)]


WINDOWS = {
    "stride": [1, 2, (3, 1), 4],
    "padding": [0, 1, ((0, 1), (1, 0)), "same", "same_lower"],
    "dilation": [1, 1, 2, (1, 2)],
}


@pytest.mark.parametrize("how", drawn(25, **WINDOWS, kernel=[1, 2, 3], extra=[0, 1, 3]), ids=str)
def test_convolutions(how, tmp_path):
    how = dict(how)
    weight, bias, extra = floats(3, 3, how.pop("kernel"), 3), floats(3), how.pop("extra")
    on_images(
        lambda x: (
            ops.conv(x, weight, bias, **how),
            ops.conv_transpose(x, weight, bias, output_padding=extra, **how),
        ),
        tmp_path,
    )


@pytest.mark.parametrize(
    "how", drawn(40, **WINDOWS, kernel_size=[2, 3, (2, 3)], ceil_mode=[False, True]), ids=str
)
def test_pooling(how, tmp_path):
    on_images(
        lambda x: (
            ops.max_pool(x, **how),
            ops.max_pool_indices(ops.round(x), **how),
            ops.avg_pool(x, **how, count_include_pad=True),
            ops.avg_pool(x, **how, count_include_pad=False),
            ops.avg_pool(x, **how, divisor_override=5),
        ),
        tmp_path,
    )


@pytest.mark.parametrize("size", [1, (7, 3), (3, 4), (None, 2), (1, None), (10, 20)], ids=str)
def test_adaptive_pooling(size, tmp_path):
    pools = ops.adaptive_avg_pool, ops.adaptive_max_pool, ops.adaptive_max_pool_indices
    on_images(lambda x: tuple(pool(ops.round(x), size) for pool in pools), tmp_path)


@pytest.mark.parametrize("mode", get_args(PadMode))
def test_padding(mode, tmp_path):
    amounts = [(1, 2), (3, 0)], [(-2, 3), (4, -1)], [(-1, -1)], [(0, 1), (0, 0), (0, 0), (12, -10)]
    on_images(lambda x: tuple(ops.pad(x, pads, mode, 0.5) for pads in amounts[:3]), tmp_path)
    wide = graph_of(lambda x: [ops.pad(x, p, mode, 0.5) for p in ([(20, 30)], amounts[3])], IMAGES)
    Exported(wide, tmp_path).agrees(IMAGES)


@pytest.mark.parametrize(
    "how",
    drawn(
        30,
        target=[
            *({"scale": scale} for scale in (2, (3, 1), 0.5, 1.3, (0.7, 2))),
            *({"size": size} for size in ((14, 27), (4, 5), (1, 12), 5)),
            {"size": (6, 6), "aspect_ratio": "not_larger"},
            {"size": (5, 4), "axes": (-1, 1)},
        ],
        method=["nearest", "linear", "cubic"],
        coordinates=get_args(Coordinates),
        rounding=get_args(Rounding),
        antialias=[False, False, True],
        exclude_outside=[False, True],
        region=[((0.2, 1.3), (-0.1, 0.8))],
    ),
    ids=str,
)
def test_resizing(how, tmp_path):
    how = dict(how)
    target = how.pop("target")
    on_images(lambda x: ops.resize(x, **target, **how, fill=0.25), tmp_path)


@pytest.mark.parametrize("coordinates", ["linear", "nearest", "nearest_exact"])
@pytest.mark.parametrize("target", [{"size": 22}, {"scale": 1.1}], ids=str)
def test_pytorchs_own_positions_are_kept(coordinates, target, tmp_path):
    how = {"method": coordinates.removesuffix("_exact"), "coordinates": f"pytorch_{coordinates}"}
    symbol = ml.Input((1, 1, "height", "width"))
    graph = ml.Graph(symbol, ops.resize(symbol, **target, **how, rounding="floor"))
    exported = Exported(graph, tmp_path)
    for height in 8, 26, 126:
        exported.agrees(floats(1, 1, height, 8))


@pytest.mark.parametrize("scale", [1.1, 7 / 3])
def test_a_scale_is_taken_as_a_fraction(scale, tmp_path):
    x = floats(1, 2, 60)
    Exported(ml.layers.Upsample(scale_factor=scale), tmp_path, x).agrees(x)


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5), (2, 3, 2, 4, 5)], ids=len)
def test_usual_resizing_is_one_node(shape, tmp_path):
    x = floats(*shape)
    for method in "nearest", "linear":
        exported = Exported(graph_of(lambda x: ops.resize(x, scale=2, method=method), x), tmp_path)  # noqa: B023
        assert exported.agrees(x).operators == ["Resize"]


@pytest.mark.parametrize("curve", get_args(Nonlinearity))
@pytest.mark.parametrize("reverse", [False, True])
def test_recurrent_ops(curve, reverse, tmp_path):
    def weights(gates, width=3):
        shapes = (3 * gates, 2), (3 * gates, width), (3 * gates,), (3 * gates,)
        return [floats(*shape, seed=seed) / 3 for seed, shape in enumerate(shapes)]

    def all_kinds(x, hidden, lengths):
        how = {"reverse": reverse, "nonlinearity": curve, "lengths": lengths}
        gated = {**how, "gate_nonlinearity": "ramp"}
        projected = {"weight_hr": floats(2, 3) / 2, "hidden": hidden[:, :2], "cell": -hidden}
        return (
            ops.rnn(x, *weights(1), hidden=hidden, **how),
            ops.gru(x, *weights(3)[:3], hidden=hidden, **gated),
            ops.gru(x, *weights(3), linear_before_reset=False, **gated),
            ops.lstm(x, *weights(4)[:2], cell=hidden, peepholes=floats(3, 3) / 2, **gated),
            ops.lstm(x, *weights(4, 2), **projected, **how),
            ops.lstm(x, *weights(4, 2), **projected, reverse=reverse),
        )

    arrays = floats(4, 5, 2), floats(4, 3), np.array([5, 0, 2, 1])
    model = graph_of(all_kinds, *arrays, free={4: "batch", 5: "steps"})
    if curve == "hardtanh":
        with pytest.raises(ml.FormatError, match="lstm: ONNX's LSTM has no hardtanh"):
            Exported(model, tmp_path)
    else:
        Exported(model, tmp_path).agrees(*arrays, tolerance=1e-4)


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_sees_no_key_gives_zeros(additive, tmp_path):
    q, mask = floats(2, 3, 4), np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1]], bool)
    mask = np.where(mask, 0.5, -np.inf).astype("float32") if additive else mask
    model = graph_of(lambda q, m: ops.scaled_dot_product_attention(q, q, q, m), q, mask)
    assert not Exported(model, tmp_path).agrees(q, mask).run(q, mask)[0][:, 1].any()


INTEGER_FUNCTIONS = [
    "negative",
    "abs",
    "sign",
    "square",
    "floor",
    "trunc",
    "invert",
    "isnan",
    "logical_not",
    "sum",
    "prod",
    "max",
    "min",
    "argmax",
    "any",
    "all",
    "cumsum",
    "cumprod",
    "sort",
    "tril",
    "flip",
    "mean",
    "add",
    "subtract",
    "multiply",
    "floor_divide",
    "remainder",
    "fmod",
    "maximum",
    "minimum",
    "less",
    "equal",
    "bitwise_xor",
    "left_shift",
    "right_shift",
]


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
)
def test_integers_and_booleans(dtype, tmp_path):
    a = (integers(9, 3, 4) - 4 * dtype.startswith("i")).astype(dtype)
    b = (integers(6, 3, 4, seed=1) - 2 * dtype.startswith("i")).astype(dtype)
    b[0, 0] = 0

    def every_function(a, b):
        results = {"where": ops.where(a, a, b), "tile": ops.tile(a, 2), "clip": ops.clip(a, b)}
        results["pad"] = ops.pad(a, [(1, 2)], value=1)
        results["pool"] = ops.max_pool(a[None], 2, padding="same")
        results["resize"] = ops.resize(a[None], scale=2, method="nearest")
        results["scatter"] = ops.scatter(a, [1, 1], b[:2], "maximum")
        if dtype != "bool":
            results.update(product=a @ b.T, power=a**b)
        for place, name in enumerate(INTEGER_FUNCTIONS):
            try:
                results[name] = getattr(ops, name)(*(a, b)[: 1 + (place > 21)])
            except ml.InputError:
                assert dtype == "bool"
        return results

    Exported(graph_of(every_function, a, b), tmp_path).agrees(a, b)


def test_large_integers_are_exact(tmp_path):
    a = np.array([2**31 + 1, 3 * 2**31, 2**53 + 1, -(2**40) - 1, 2**60 + 3, 5, -(2**31) - 7, 2**32])
    b = np.array([5, 2**32, 2**53, 7, -3, 2**31 + 9, -(2**31), 2**33 - 1])
    paired = ops.maximum, ops.minimum, ops.remainder, ops.fmod, ops.floor_divide, ops.less
    alone = ops.max, ops.min, ops.argmax, ops.cumsum, ops.sign, ops.sort

    def functions(a, b):
        return [
            *(f(a, b) for f in paired),
            *(f(a) for f in alone),
            (b % 4) ** 33,
            b[3:].sum(),
        ]

    Exported(graph_of(functions, a, b), tmp_path).agrees(a, b)


def test_zeros_infinities_and_tiny_values(tmp_path):
    values = np.float32([0, -0.0, 1e-12, -1e-7, 0.3, -2.5, 1, 70, -70, np.inf, -np.inf])
    a, b = (np.ascontiguousarray(grid[:, :-2]) for grid in np.meshgrid(values, values)[::-1])
    a, b = a[:-2], b[:-2]

    def functions(x, a, b):
        alone = ops.expm1, ops.log1p, ops.trunc, ops.isfinite, ops.softplus
        paired = ops.arctan2, ops.remainder, ops.fmod, ops.floor_divide
        rows = ops.stack([x, x], 1)
        return [*(f(x) for f in alone), *(f(a, b) for f in paired), ops.logsumexp(rows, 1)]

    exported = Exported(graph_of(functions, values, a, b), tmp_path).agrees(values, a, b)
    for found in exported.run(values, a, b)[:2]:
        np.testing.assert_allclose(found[2:4], values[2:4], rtol=1e-5)


BOUNDS = None, 0, 2, -2, 9, -9
SLICES = [slice(*parts) for parts in itertools.product(BOUNDS, BOUNDS, (None, 2, -1, -2))]

FUNCTIONS = {
    "slices": lambda x: [x[part] for part in SLICES],
    "slices by sizes": lambda x: (x[: x.shape[0] // 2], x[x.shape[0] - 4 :], x[x.shape[0] - 1]),
    "backwards by sizes": lambda x: (x[x.shape[0] - 6 :: -1], x[: x.shape[0] // 2 : -1]),
    "sizes as numbers": lambda x: (x / x.shape[0], x + (x.shape[0] - 7) // 3, x * (x.shape[0] % 3)),
    "ranges": lambda x: (ops.arange(x.shape[0], 0, -2), ops.arange(0.5, x.shape[0], 0.3)),
    "a computed range": lambda x: ops.arange(x.min(), x.max(), 0.25),
    "a computed shape": lambda x: x.reshape(ops.shape(x)[::-1]).sum(0) * 2,
    "a computed -1": lambda x: x.reshape(ops.shape(x) * [0, 1] - [1, 0]).flatten(),
    "a computed slice": lambda x: x[-(x[:, 0] > -9).sum() + 1 :].mean(0),
    "a computed k": lambda x: ops.top_k(x, ops.shape(x)[0] - 1, 0),
    "a computed scale": lambda x: ops.resize(x[None], scale=abs(x[0, :1]) + 1),
    "after a mask": lambda x: ops.softmax(x[x[:, 0] > 0] @ floats(4, 3)).var(),
    "rolls": lambda x: (
        ops.roll(x, 7),
        ops.roll(x, (-1, 9), (0, 1)),
        ops.roll(x, x.shape[0] - 1, 0),
    ),
    "splits": lambda x: (ops.split(x, (1, -1)), ops.split(x, 2, 1), ops.split(x, [x.shape[0] - 1])),
    "scans": lambda x: (ops.cumprod(x, 0), ops.cumprod(x), ops.cumsum(x > 0, 0)),
    "positions": lambda x: (ops.argmax(x), ops.argmin(x[None], (2, 1), keepdims=True)),
    "no axes": lambda x: (x.sum(()), x[0, 0].max(), ops.argmax(x[0, 0]), ops.norm(x, 2, ())),
    "ties": lambda x: (ops.argsort(ops.round(x), 0), ops.argsort(ops.round(x), 0, descending=True)),
    "repeated writes": lambda x: (
        ops.scatter(x, [1, -1, 1], x[:3]),
        ops.scatter(x, ([0], [1, 1]), 2.0, "add"),
    ),
    "broadcast picks": lambda x: ops.take_along_axis(x, np.array([[3, -1]]), 1),
    "einsums": lambda x: (
        ops.einsum("ii", x.T @ x),
        ops.einsum("aB,aB,->Ba", x, x[:1], x[0, 0]),
        ops.einsum("i,j->ij", x[0, :1], x[:, 0]),
    ),
    "norms": lambda x: (
        ops.local_response_norm(x, 2, 0.5),
        ops.group_norm(x, 2, eps=0.1),
        ops.layer_norm(x, x.shape),
        ops.softplus(x, 2.0, 1.0),
    ),
    "losses": lambda x: (
        ops.cross_entropy(x[0], np.array(2)),
        ops.cross_entropy(x, ops.argmax(x, 1) * 0, ignore_index=0),
        ops.nll_loss(x, ops.argmin(x, 1), floats(4), reduction="none"),
        ops.kl_div(x, x * 2, "sum", log_target=True),
    ),
    "spectra": lambda x: (
        abs(ops.fft(x, axis=0)[1:].T @ ops.exp(1j * x[1:])),
        ops.ifft(ops.fft(x, 3) / (x[:, :3] + 1j), 8).sum(0).imag,
    ),
    "constants alone": lambda x: (x, x, ml.Tensor([1.0, math.inf]), ops.stop_gradient(x)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_rows(name, tmp_path):
    Exported(graph_of(FUNCTIONS[name], ROWS), tmp_path).agrees(ROWS)
    exported = Exported(graph_of(FUNCTIONS[name], ROWS, free={5: "rows"}), tmp_path)
    for rows in 3, 5, 12:
        exported.agrees(floats(rows, 4), tolerance=1e-4)
