import random

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._ir.dims import Dim, evaluate, expression_of, larger, smaller
from tests.cases import floats


def test_shapes_are_inferred_with_free_axes():
    image = ml.Input(("batch", 1, 28, "width"))
    h = L.MaxPool2d(2)(L.Conv2d(1, 8, 3)(image))
    assert h.shape[:3] == ("batch", 8, 13)
    assert evaluate(h.shape[3].expression, {"width": 21}) == 9
    assert L.Flatten()(L.Conv2d(1, 8, 3)(ml.Input(("n", 1, 5, 5)))).shape == ("n", 72)


def test_a_mismatch_is_found_when_the_graph_is_built():
    with pytest.raises(ml.InputError, match=r"Linear: .*\(\.\.\., 4\), found \('batch', 3\)"):
        L.Linear(4, 2)(ml.Input(("batch", 3)))


def test_named_inputs_and_nested_outputs():
    a, b = ml.Input(("n", 2)), ml.Input(("n", 2))
    graph = ml.Graph({"a": a, "b": b}, {"z": a - b, "both": (b, [a])})
    x, y = floats(3, 2), floats(3, 2, seed=1)
    for result in graph.predict(x, y), graph.predict(b=y, a=x), graph.predict(x, b=y):
        assert list(result) == ["z", "both"] and type(result["both"][1]) is list
        np.testing.assert_array_equal(result["z"], x - y)
    with pytest.raises(ml.InputError, match=r"expected the inputs \['a', 'b'\]"):
        graph.predict(x, c=y)
    with pytest.raises(ml.InputError, match=r"input 'b' .* with n = 3, found \(2, 2\)"):
        graph.predict(x, y[:2])


def test_floats_are_refused_for_an_integer_input():
    ids = ml.Input(("n",), "int64")
    with pytest.raises(ml.InputError, match="to be int64, found float32"):
        ml.Graph(ids, L.Embedding(4, 2)(ids)).predict(floats(3))


def test_an_output_that_needs_another_input_is_refused():
    a, b = ml.Input((2,)), ml.Input((2,))
    with pytest.raises(ml.SettingError, match=r"Graph: .*not among the inputs"):
        ml.Graph(a, a + b)


def test_free_sizes_are_resolved_in_settings_and_as_numbers():
    x = ml.Input(("batch", "time", 4))
    batch, time, _ = x.shape
    inner = ml.Graph(x, x.reshape(batch * time, 4) / time)
    outer_x = ml.Input((None, 5, 4))
    outer = ml.from_json(ml.Graph(outer_x, inner(outer_x)).to_json())
    values = floats(2, 5, 4)
    np.testing.assert_allclose(outer.predict(values), values.reshape(10, 4) / 5, rtol=1e-6)


def test_a_view_of_a_weight_stays_tied_in_a_graph():
    embedding = L.Embedding(5, 3)
    ids = ml.Input(("n",), "int64")
    model = ml.Graph(ids, embedding(ids) @ embedding.weight.T)
    assert list(model.named_parameters()) == ["embedding.weight"]
    table = floats(5, 3)
    embedding.weight.assign(table)
    np.testing.assert_allclose(model.predict([1, 4]), table[[1, 4]] @ table.T, rtol=1e-5)


def test_a_graph_keeps_its_own_copy_of_a_constant():
    x, offset = ml.Input((2,)), np.ones(2)
    graph = ml.Graph(x, x + offset)
    offset[:] = 9
    result = graph.predict(np.zeros(2, np.float32))
    assert result.tolist() == [1, 1] and result.dtype == np.float32


def test_dropout_as_an_op_in_a_graph_follows_the_mode():
    x = ml.Input((1000,))
    graph = ml.Graph(x, ops.dropout(x, 0.5))
    assert graph.predict(np.ones(1000)).all()
    with ml.Tape(training=True):
        assert 400 < np.count_nonzero(graph(np.ones(1000)).numpy()) < 600


def test_a_layer_that_reads_values_still_runs_in_a_graph():
    class Flip(ml.Layer):
        def forward(self, x):
            return x if ops.sum(x).item() > 0 else -x

    x = ml.Input(("n", 2))
    h = Flip()(x)
    with pytest.raises(ml.TraceError):
        _ = h.shape
    graph = ml.Graph(x, L.ReLU()(h))
    assert (
        graph.predict([[-1.0, -2.0]]).tolist() == [[1, 2]] == graph.predict([[1.0, 2.0]]).tolist()
    )


def test_parts_take_the_given_names():
    x, fc, gain = ml.Input((2,)), L.Linear(2, 2), ml.Parameter(floats(2))
    y = L.Linear(2, 2)(L.Linear(2, 2, name="linear")(fc(x) * gain))
    graph = ml.Graph(x, y, names={"blocks.0.fc": fc, "gain": gain})
    assert list(graph.parts) == ["blocks.0.fc", "gain", "linear", "linear_1"]
    assert graph["blocks.0.fc.weight"] is fc.weight


def test_a_long_graph_meets_no_recursion_limit():
    x = h = ml.Input((1,))
    for _ in range(3000):
        h = h + 1
    graph = ml.Graph(x, h)
    assert graph.predict([0.0]).tolist() == [3000]
    with ml.Tape() as tape:
        start = tape.watch(ml.Tensor([0.0]))
        end = graph(start)
    assert tape.gradients(end, [start])[start].item() == 1


def test_arithmetic_on_free_sizes_agrees_with_integers():
    generator = random.Random(0)
    operations = [
        (lambda a, b: a + b,) * 2,
        (lambda a, b: a - b,) * 2,
        (lambda a, b: a * b,) * 2,
        (lambda a, b: a // b,) * 2,
        (lambda a, b: a % b,) * 2,
        (larger, max),
        (smaller, min),
    ]
    for _ in range(500):
        sizes = {"n": generator.randint(1, 9), "m": generator.randint(1, 9)}
        pool = [(Dim(name), size) for name, size in sizes.items()] + [(c, c) for c in (-2, 1, 2, 3)]
        for _ in range(4):
            (a, x), (b, y) = generator.choice(pool), generator.choice(pool)
            free, plain = generator.choice(operations)
            if y:
                pool.append((free(a, b), plain(x, y)))
        for size, value in pool:
            assert evaluate(expression_of(size), sizes) == value
            assert evaluate(expression_of(size)) == size


@pytest.mark.parametrize("join", [ops.add, L.Add()])
def test_a_layer_that_ran_on_real_values_is_not_lost_in_silence(join):
    x, table = ml.Input(("batch", 3, 4)), L.Embedding(5, 4)
    positions = table(np.arange(3))[None] * 2
    for lost in positions, ml.Tensor(positions), ops.stack([positions[0]]):
        with pytest.raises(ml.SettingError, match="would not be trained"):
            ml.Graph(x, join(x, lost))
    with pytest.raises(ml.SettingError, match="would not be trained"):
        ml.Graph(x, (x, positions))
    assert ml.Graph(x, join(x, ops.stop_gradient(positions))).parameters() == []
    assert ml.Graph(x, join(x, positions.numpy())).parameters() == []
    assert ml.Graph(x, join(x, table.weight[:3][None] * 2)).parameters() == [table.weight]


def test_a_weight_that_is_lost_in_a_long_computation_is_refused():
    scaled = ml.Parameter(floats(2))
    for _ in range(9):
        scaled = scaled * 2
    x = ml.Input((2,))
    with pytest.raises(ml.SettingError, match="would not be trained"):
        ml.Graph(x, x + scaled)


def test_only_a_plain_chain_can_be_sliced():
    class Skipping(ml.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    x = ml.Input(("batch", 2))
    for wired in ml.Graph(x, L.ReLU()(x + L.Linear(2, 2)(x))), Skipping([L.ReLU(), L.Tanh()]):
        with pytest.raises(ml.SettingError, match="cannot be sliced"):
            wired[:-1]


def test_a_list_of_sizes_may_hold_a_free_one():
    x = ml.Input((1, 1, 4, "width"))
    wider = L.ConvTranspose2d(1, 1, 3, 2, 1)(x, output_size=[8, 2 * x.shape[3]])
    assert ml.Graph(x, wider).predict(floats(1, 1, 4, 3)).shape == (1, 1, 8, 6)


def test_replace_cannot_swap_parts_that_the_graph_would_not_call():
    x = ml.Input(("batch", 3))
    graph = ml.Graph(x, L.Linear(3, 3)(x))
    assert graph.replace(name="copy").parameters() == graph.parameters()
    with pytest.raises(ml.SettingError, match="found parts: name a part instead"):
        graph.replace(parts={"linear": L.Linear(3, 3)})
