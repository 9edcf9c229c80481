"""The tuned kernels give what the reference kernels give, in outputs and in gradients."""

import functools
import warnings

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._backends import pinned_backend
from mindlayers._backends.numpy import NumpyBackend
from mindlayers._context.blocks import Setting
from mindlayers._dtypes import FLOATS
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import channel_norms, optimizers
from mindlayers.compat.tuned.overrides import OVERRIDES
from mindlayers.testing._probe import Inputs, difference, outputs_and_gradients
from tests.cases import all_cases, floats, integers, layer_case, op_case

TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2}
REFERENCE, TUNED = NumpyBackend({}), NumpyBackend()


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def case(kind, *settings, x, name="", **named):
    inputs = x if isinstance(x, tuple) else (x,)
    return layer_case(f"large-{kind.__name__}{name}", lambda: kind(*settings, **named), *inputs)


ROWS, CHANCES = floats(1031, 397), floats(1031, 397, seed=1, low=0.1, high=0.9)
FEW_ROWS, IMAGES = floats(37, 71), floats(3, 18, 67, 76)
LABELS = integers(397, 1031)
HEADS = tuple(floats(2, 3, 301, 9, seed=seed) for seed in range(3))

# Shapes beyond the sizes at which work is cut into chunks, tiles and blocks, and with remainders.
LARGE = [
    *(case(kind, x=ROWS) for kind in (L.ReLU, L.GELU, L.ELU, L.Sigmoid, L.Softmax)),
    *(case(kind, x=FEW_ROWS, name="-few") for kind in (L.ReLU, L.GELU, L.SELU, L.Softmax)),
    case(L.Softmax, 0, x=ROWS * 40, name="-steep"),
    case(L.LogSoftmax, 1, x=IMAGES),
    case(L.PReLU, 18, x=IMAGES),
    case(L.Linear, 397, 131, x=ROWS),
    case(L.Linear, 397, 211, x=ROWS[:97], name="-short"),
    case(L.LayerNorm, 397, x=ROWS + 3, weight=floats(397), bias=floats(397, seed=1)),
    case(L.RMSNorm, 397, x=ROWS, weight=floats(397)),
    case(L.Embedding, 211, 67, x=integers(211, 13, 101)),
    case(L.HuberLoss, x=(ROWS, CHANCES)),
    case(L.KLDivLoss, "sum", x=(ROWS, CHANCES)),
    case(L.CrossEntropyLoss, x=(ROWS, LABELS), reduction="none"),
    case(L.CrossEntropyLoss, x=(ROWS * 30, LABELS), reduction="none", name="-steep"),
    case(
        L.CrossEntropyLoss,
        *(floats(18, low=0.5), 3, "sum"),
        x=(IMAGES, integers(18, 3, 67, 76)),
        name="-pixels",
    ),
    op_case("large-attention", ops.scaled_dot_product_attention, *HEADS),
    op_case(
        "large-attention-causal",
        functools.partial(ops.scaled_dot_product_attention, dropout_p=0.2, is_causal=True),
        *HEADS,
    ),
    op_case("large-std", lambda x: (ops.std(x, 0), ops.norm(x), ops.sum(x, 0)), ROWS),
]
ON_IMAGES = [
    (L.Dropout, 0.3),
    (L.BatchNorm2d, 18),
    (L.GroupNorm, 3, 18),
    (L.MaxPool2d, 3, 2, 1),
    (L.AvgPool2d, 3, 2, 1),
    (L.GlobalAvgPool,),
    (L.ReflectionPad2d, (5, 2, 0, 7)),
    (L.Upsample, (90, 51), None, "bilinear"),
    (L.Conv2d, 18, 24, 3),
    (L.Conv2d, 18, 3, 5, 1, 2),
    (L.Conv2d, 18, 18, 3, 2, 1, 1, 18),
    (L.ConvTranspose2d, 18, 2, 3, 2),
]
LARGE += [
    case(*arguments, x=x, name=f"-{number}-{layout}")
    for number, arguments in enumerate(ON_IMAGES)
    for layout, x in (("first", IMAGES + 1), ("last", channels_last(IMAGES)))
]
SMALL = all_cases()


@pytest.fixture(autouse=True)
def two_threads():
    ml.set_threads(2)
    yield
    ml.set_threads(None)


def results(backend, case, precision, training=True):
    with Setting(pinned_backend, backend), warnings.catch_warnings():
        warnings.simplefilter("ignore", ml.MindLayersWarning)
        layer = case.build()
        inputs = Inputs.of(layer, case.inputs, {})
        if precision != "float32":
            layer.set_precision(precision, storage=precision)
            inputs = inputs.astype(precision)
        # Making a tensor packs its values, and some routes are only for other layouts.
        for tensor, given in zip(inputs.args, case.inputs):
            if isinstance(given, np.ndarray) and given.ndim == 4 and given.strides[1] == 4:
                tensor._data = channels_last(tensor._data)
        return outputs_and_gradients(layer, inputs, training)


def assert_agree(case, precision, tuned=TUNED, training=True):
    expected, found = (results(b, case, precision, training) for b in (REFERENCE, tuned))
    assert difference(expected, found, TOLERANCES[precision]) is None, case.name


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_every_layer_and_op(case):
    for precision in TOLERANCES:
        if precision in case.options.get("precisions", FLOATS):
            assert_agree(case, precision)


@pytest.mark.parametrize("case", LARGE, ids=lambda case: case.name)
def test_large_and_awkward_shapes(case):
    assert_agree(case, "float32")


def test_compact_weights(backend=TUNED):
    layer = L.Linear(397, 131)
    layer.set_precision("float32", storage="int8")
    found = []
    for each in REFERENCE, backend:
        with Setting(pinned_backend, each):
            found.append(layer(ROWS).numpy())
    np.testing.assert_allclose(*found, atol=1e-4)


RULES = {
    "sgd": (optimizers.sgd_rule, {"weight_decay": 0.1}, 0),
    "momentum": (optimizers.sgd_rule, {"momentum": 0.9, "dampening": 0.2}, 1),
    "amsgrad": (optimizers.adam_rule, {"beta1": 0.9, "beta2": 0.9, "amsgrad": True}, 3),
    "rmsprop": (optimizers.rmsprop_rule, {"beta2": 0.9, "centered": True}, 2),
    "adagrad": (optimizers.adagrad_rule, {"lr_decay": 0.1}, 1),
}
SHAPES = [(5, 3), (), (0,), (64, 64), (7,), (90, 90), (3, 3000), (70001,), (11,)]


def stepped(backend, name, groups):
    """Every weight, state and counter after three steps, with one call for each group."""
    rule, terms, count = RULES[name]
    k, settings = backend.contexts["float32", False], optimizers.Settings(0.01, eps=1e-3, **terms)
    storage = ["float32"] * (len(SHAPES) - 1) + ["float16"]
    weights = [np.array(floats(*shape), dtype) for shape, dtype in zip(SHAPES, storage)]
    states = [tuple(np.zeros(shape, np.float32) for _ in range(count)) for shape in SHAPES]
    steps = [np.array([5 * (i == 4)]) for i in range(len(SHAPES))]
    for seed in 1, 2, 3:
        gradients = [np.array(floats(*shape, seed=seed)) for shape in SHAPES]
        factor = optimizers.squared_norm(k, gradients) ** -0.125
        for group in groups:
            lists = (items[group] for items in (weights, gradients, states, steps, storage))
            optimizers.apply_updates(k, rule, settings, *lists, factor, None)
    return dict(enumerate([*weights, *(state for own in states for state in own), *steps]))


@pytest.mark.parametrize("name", RULES)
def test_updates(name, tuned=TUNED):
    expected, found = (stepped(backend, name, [slice(None)]) for backend in (REFERENCE, tuned))
    half = len(SHAPES) - 1
    np.testing.assert_allclose(found.pop(half), expected.pop(half), atol=2e-3)
    assert difference(expected, found, 1e-5) is None


@pytest.mark.parametrize("name", RULES)
def test_joining_small_tensors_changes_no_bit(name):
    one_by_one = [slice(i, i + 1) for i in range(len(SHAPES))]
    assert difference(stepped(TUNED, name, one_by_one), stepped(TUNED, name, [slice(None)])) is None


def test_a_pooled_norm_of_two_equal_parts_is_the_norm_of_the_whole(tuned=TUNED):
    x, grad, weight = floats(3, 4, 5) + 2, floats(3, 4, 5, seed=1), floats(4)
    both, grads = np.concatenate([x, x]), np.concatenate([grad, grad])
    y, *moments = channel_norms.batch_norm_training(Context(), both, weight, None, 1e-5)
    d_x, *sums = channel_norms.batch_norm_training_backward(
        Context(), grads, both, weight, *moments, 1e-5
    )
    pool = channel_norms.Pool(30, lambda arrays: [2 * array for array in arrays])
    for k in Context(), tuned.contexts["float32", True]:
        found = channel_norms.pooled_batch_norm(k, x, weight, None, 1e-5, pool)
        found += channel_norms.pooled_batch_norm_backward(k, grad, x, weight, *moments, 1e-5, pool)
        for array, wanted in zip(found, (y[:3], *moments, d_x[:3], *sums), strict=True):
            np.testing.assert_allclose(array, wanted, atol=2e-5)


def test_every_override_is_reached_by_these_tests():
    answered = set()

    def watched(name, *args, **kwargs):
        result = OVERRIDES[name](*args, **kwargs)
        if result is not NotImplemented:
            answered.add(name)
        return result

    backend = NumpyBackend({name: functools.partial(watched, name) for name in OVERRIDES})
    test_updates("sgd", backend)
    test_compact_weights(backend)
    test_a_pooled_norm_of_two_equal_parts_is_the_norm_of_the_whole(backend)
    assert_agree(next(c for c in LARGE if "BatchNorm" in c.name), "float32", backend, False)
    for case in (*SMALL, *LARGE):
        if answered != set(OVERRIDES):
            results(backend, case, "float32")
    assert answered == set(OVERRIDES)
