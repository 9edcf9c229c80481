"""One plan serves many sizes, and still does what a plain call does at each of them."""

import gc
import tracemalloc

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._ir.dims import known
from mindlayers.testing._probe import difference, read
from tests.cases import all_cases, floats, integers
from tests.compile.plans import function_layer, latest, plans_of


def outcome(run, *inputs):
    ml.seed(0)
    try:
        return read(run(*inputs))
    except ml.MindLayersError as error:
        return f"{type(error).__name__}: {error}"


def assert_like_a_plain_call(model, *inputs):
    found, expected = outcome(model.predict, *inputs), outcome(model, *inputs)
    shapes = [np.shape(x) for x in inputs]
    if isinstance(expected, str) or isinstance(found, str):
        assert found == expected, shapes
    else:
        assert difference(expected, found, 1e-3) is None, shapes


def resized(x, sizes):
    """The array's values, repeated or cut to give each of its sizes a new one."""
    return np.resize(x, [sizes.get(n, n) for n in x.shape]) if isinstance(x, np.ndarray) else x


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_a_plan_is_right_at_other_sizes_or_is_not_used(case):
    model = case.build()
    if isinstance(model, ml.Graph):  # most declare exact shapes
        inputs = tuple(
            x._replace(shape=None) if known(*x.shape or ()) else x for x in model.program.inputs
        )
        vars(model)["program"] = model.program._replace(inputs=inputs)
    assert_like_a_plain_call(model, *case.inputs)
    sizes = sorted({n for x in case.inputs for n in getattr(x, "shape", ())})
    for old in sizes[:4]:
        for new in old + 1, 1, 0:
            assert_like_a_plain_call(model, *(resized(x, {old: new}) for x in case.inputs))


def encoder_parts():
    return L.Embedding(50, 8), L.Embedding(20, 8), L.TransformerEncoderLayer(8, 2, 16)


def encode(words, places, layer, ids, mask):
    x = words(ids) + places(ops.arange(ids.shape[1]))
    return layer(x, src_key_padding_mask=ops.equal(mask, 0))


def encoder_graph():
    inputs = [ml.Input(("batch", "length"), "int64") for _ in range(2)]
    return ml.Graph(inputs, encode(*encoder_parts(), *inputs))


def custom_encoder():
    parts = encoder_parts()
    return function_layer(lambda ids, mask: encode(*parts, ids, mask))


def test_a_graph_is_traced_once_for_all_batch_sizes_and_lengths():
    model = encoder_graph()
    for shape in (1, 7), (1, 9), (3, 3), (2, 1), (4, 20), (1, 1):
        assert_like_a_plain_call(model, integers(50, *shape), np.ones(shape, np.int64))
    assert len(plans_of(model)) == 1
    assert_like_a_plain_call(model, integers(50, 2, 21), np.ones((2, 21), np.int64))  # too long
    assert_like_a_plain_call(model, integers(50, 2, 5), np.ones((2, 6), np.int64))


def test_a_users_forward_shares_its_plan_across_sizes():
    model = custom_encoder()
    for shape in (3, 7), (5, 9), (6, 11):
        model.predict(integers(50, *shape), np.ones(shape, np.int64))
    learnt = plans_of(model)
    for shape in (1, 7), (3, 3), (2, 1), (4, 20), (2, 21):
        assert_like_a_plain_call(model, integers(50, *shape), np.ones(shape, np.int64))
    assert plans_of(model) == learnt and len(learnt) <= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[1] ** 0.5,
        lambda x: x * x.shape[1] + x[:, -x.shape[1] // 2 :].sum(),
        lambda x: x.reshape(len(x) * x.shape[1]) + np.arange(x.size),
        lambda x: x[:, x.shape[1] - 3],
        lambda x: ops.pad(x, [(0, 0), (0, 20 - x.shape[1])]),
    ],
)
def test_numbers_that_follow_a_size_need_no_plan_each(function):
    model = function_layer(function)
    for length in range(3, 19):
        assert_like_a_plain_call(model, floats(2, length))
    assert len(plans_of(model)) <= 4 and None not in plans_of(model)


def test_a_size_of_one_broadcasts_and_other_sizes_must_agree():
    a, b = ml.Input((None, 3)), ml.Input((None, 3))
    model = ml.Graph((a, b), ops.relu(L.Linear(3, 3)(a) + b))
    for rows in (4, 4), (1, 4), (4, 1), (1, 1), (2, 3), (0, 1), (0, 0), (5, 5):
        assert_like_a_plain_call(model, floats(rows[0], 3), floats(rows[1], 3, seed=1))


def test_same_padding_follows_the_size():
    model = L.Conv2d(2, 3, 3, stride=2, padding="same")
    for size in range(3, 9):
        assert_like_a_plain_call(model, floats(2, 2, size, 11 - size))
    assert len(plans_of(model)) == 1


def test_only_the_axis_that_a_weight_decides_is_fixed():
    x = ml.Input(("batch", "length", "features"))
    model = ml.Graph(x, L.Linear(4, 2)(x))
    model.predict(floats(2, 3, 4))
    assert list(map(str, latest(model).scope.sizes)) == ["#0", "#1", "4"]


def test_a_batch_that_is_reshaped_with_minus_one_runs_in_parts(small_parts):
    x = ml.Input(("batch", 1, "height", "width"))
    model = ml.Graph(x, L.Linear(18, 2)(L.Conv2d(1, 2, 3)(x).reshape(-1, 18)))
    for shape in (4, 1, 5, 5), (3, 1, 8, 5), (6, 1, 5, 4):
        assert_like_a_plain_call(model, floats(*shape))
    assert len(small_parts) == 2  # in the last, a row of the result spans two samples


def test_memory_does_not_grow_with_the_number_of_shapes():
    model = ml.Sequential([L.Linear(4, 4), L.Tanh()])
    model.predict(floats(1, 2, 4))
    inputs = [np.ones((1 + n % 7, 2 + n, 4), np.float32) for n in range(300)]
    tracemalloc.start()
    for x in inputs:
        model.predict(x)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 20_000 and len(plans_of(model)) == 1


def test_calls_that_keep_changing_are_not_all_compiled():
    model = function_layer(lambda x: sum(x[t] for t in range(len(x))))
    for length in range(1, 30):
        assert_like_a_plain_call(model, floats(length, 2))
    assert len(plans_of(model)) == 8
    for _ in range(160):
        model.predict(floats(3, 1, 2))
    assert len(plans_of(model)) == 9
