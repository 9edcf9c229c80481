"""Branches and loops: against NumPy and PyTorch, in graphs, in files, and with bad input."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._tree import leaves
from tests.cases import floats
from tests.cases.control import halving, recurrence, switch
from tests.persistence import load_json, record_of, unsealed


def forms(model):
    """The model, and its copies by every route."""
    texts = model.to_json(), model.to_json(portable=True)
    return [
        model,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        *map(ml.from_json, texts),
    ]


def assert_gives(model, inputs, expected):
    for form in forms(model):
        assert form.equals(model)
        for found in form(*inputs), form.predict(*inputs):
            for a, b in zip(leaves(found), leaves(expected), strict=True):
                assert_allclose(np.asarray(a), b, atol=1e-5)


def graph_of(function, *shapes, dtype="float32"):
    inputs = [ml.Input(shape, dtype) for shape in shapes]
    return ml.Graph(inputs, function(*inputs))


def as_torch(layer):
    return [torch.tensor(p.numpy(), requires_grad=True) for p in layer.parameters()]


@pytest.mark.parametrize("shift", [-1.0, 1.0])
def test_a_graph_takes_each_branch_and_trains_only_that_one(shift):
    model, x = switch(), floats(5, 3) + np.float32(shift)
    taken, other = (model["up"], model["down"])[:: int(shift)]
    assert_gives(model, [x], taken.predict(x))
    with ml.Tape() as tape:
        loss = model(x).sum()
    found = tape.gradients(loss, model)
    assert found[taken.bias].tolist() == [5, 5] and not found[other.bias].numpy().any()


@pytest.mark.parametrize("batch, steps", [(1, 1), (2, 5), (4, 3)])
def test_a_scan_equals_pytorchs_loop_to_the_second_derivative(batch, steps):
    model, x = recurrence(), floats(batch, steps, 3)
    weights, theirs = as_torch(model), torch.tensor(x, requires_grad=True)
    named = dict(zip(model.named_parameters(), weights))
    state, outputs = torch.zeros(batch, 2), []
    for t in range(steps):
        driven = theirs[:, t] @ named["drive.weight"].T + named["drive.bias"]
        outputs.append(state := torch.tanh(driven + state @ named["feedback"]))
    y = torch.stack(outputs, 1)
    assert_gives(model, [x], [state.detach(), y.detach()])
    (slope,) = torch.autograd.grad(y.sum(), theirs, create_graph=True)
    expected = torch.autograd.grad((slope**2).sum(), weights)

    loaded, ours = ml.from_json(model.to_json()), ml.Tensor(x)
    with ml.Tape() as outer:
        with ml.Tape() as inner:
            total = loaded(inner.watch(ours))[1].sum()
        penalty = (inner.gradients(total, ours)[ours] ** 2).sum()
    for a, b in zip(outer.gradients(penalty, loaded).values(), expected, strict=True):
        assert_allclose(a.numpy(), b, atol=1e-4)


def test_predict_compiles_a_loop_once_for_all_sizes():
    model = recurrence()
    for shape in (2, 5, 3), (4, 9, 3), (3, 2, 3):
        model.predict(floats(*shape))
    (plan,) = model._cache["plans"].plans
    assert "scan(" in str(plan.program)


def test_a_bad_index_inside_a_compiled_loop_is_refused():
    table = L.Embedding(4, 2)
    model = graph_of(
        lambda ids: ops.scan(lambda c, i: (c, table(i)), None, ids)[1], ("n",), dtype="int64"
    )
    assert_gives(model, [np.array([3, 0])], table.weight.numpy()[[3, 0]])
    with pytest.raises(ml.InputError, match="found 4"):
        model.predict(np.array([3, 4]))


def test_a_scan_of_no_steps_gives_empty_outputs():
    assert_gives(
        recurrence(), [np.zeros((2, 0, 3), "float32")], [np.zeros((2, 2)), np.zeros((2, 0, 2))]
    )


def test_a_scan_in_reverse_over_containers():
    def function(a, b):
        def step(carry, x):
            total = carry["total"] + x[0] * x[1]["b"]
            return {"n": carry["n"] + 1, "total": total}, {"so_far": total, "none": None}

        carry, ys = ops.scan(step, {"total": 0.0, "n": 0}, (a, {"b": b}), reverse=True)
        return carry["total"], carry["n"], ys["so_far"]

    a, b = floats(4).astype("float64"), floats(4, seed=1).astype("float64")
    so_far = np.cumsum((a * b)[::-1])[::-1]
    assert_gives(
        graph_of(function, ("n",), ("n",), dtype="float64"), [a, b], [so_far[0], 4, so_far]
    )
    assert [y.dtype for y in function(ml.Tensor(a, "float32"), ml.Tensor(b, "float32"))] == [
        *("float32", "int64", "float32")
    ]


def test_a_scan_by_length_that_uses_a_free_size():
    def function(x):
        rows = x.shape[0]
        return ops.scan(
            lambda c, _: ((c.reshape(rows * 2) * 2).reshape(rows, 2) + rows, None), x, length=2
        )[0]

    x = floats(3, 2)
    assert_gives(graph_of(function, (None, 2)), [x], (x * 2 + 3) * 2 + 3)


@pytest.mark.parametrize("scale, steps", [(0.1, 0), (1, 1), (10, 5), (1e6, 12)])
def test_a_loop_ends_by_its_condition_or_its_bound(scale, steps):
    model, x = halving(), np.float32([[1.9, -1, 0.5]]) * np.float32(scale)
    assert_gives(model, [x], [x / 2**steps, steps])
    with ml.Tape() as tape:
        given = tape.watch(ml.Tensor(x))
        total = model(given)[0].sum()
    assert_allclose(tape.gradients(total, given)[given].numpy(), np.full((1, 3), 0.5**steps))


def test_loops_and_branches_nest_and_reach_the_tensors_around_them():
    def collatz(n, limit):
        def step(state):
            value = state[0]
            return ops.cond(value % 2 == 0, lambda: value // 2, lambda: 3 * value + 1), state[1] + 1

        def count(_, start):
            return None, ops.while_loop(lambda s: s[0] > limit, step, (start, 0), max_steps=200)[1]

        return ops.scan(count, None, n)[1]

    model = graph_of(collatz, ("n",), (), dtype="int64")
    assert_gives(model, [np.array([1, 6, 27]), np.array(1)], np.array([0, 8, 111]))


@pytest.mark.parametrize("precision", [None, "float64", "float16"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * ops.cond(x.sum() > 0, lambda: 1.0, lambda: 0.1),
        lambda x: ops.scan(lambda c, row: (c, 1.5), None, x)[1] + x,
        lambda x: ops.scan(lambda c, row: (c * row, None), x, np.ones((2, 3)))[0],
    ],
)
def test_numbers_and_bare_arrays_take_the_precision_that_they_meet(function, precision):
    model, x = graph_of(function, (3,)), floats(3)
    model.set_precision(precision)
    assert model.predict(x).dtype == model(x).numpy().dtype == (precision or "float32")


def test_a_branch_with_no_weights_gives_them_zero_gradients():
    dense = L.Linear(3, 3)
    with ml.Tape() as tape:
        loss = ops.cond(False, dense, abs, floats(2, 3)).sum()
    assert not tape.gradients(loss, dense)[dense.weight].numpy().any()


def test_a_choice_by_a_weight_is_not_fixed_when_the_graph_is_built():
    gate, x = ml.Parameter(1.0, "float32"), ml.Input((2,))
    model = ml.Graph(x, ops.cond(gate > 0, lambda: x + 1, lambda: x - 1))
    assert model.predict(np.zeros(2)).tolist() == [1, 1]
    gate.assign(-1)
    assert model.predict(np.zeros(2)).tolist() == [-1, -1]
    with pytest.raises(ml.SettingError, match="before it joined the graph"):
        ml.Graph(x, x + ops.cond(gate > 0, lambda: 1.0, lambda: 2.0))


def test_branches_may_differ_in_shape_and_the_other_one_does_not_run():
    model = graph_of(lambda x, i: ops.cond(i < 3, lambda: x[i], lambda: x), (3,), (), dtype="int64")
    x = np.array([4, 5, 6])
    assert_gives(model, [x, np.array(1)], np.array(5))
    assert_gives(model, [x, np.array(9)], x)


def test_training_mode_reaches_the_layers_in_a_body():
    norm, drop = L.BatchNorm1d(3), L.Dropout(0.5)
    model = graph_of(lambda x: ops.cond(x.sum() > -99, lambda: drop(norm(x)), lambda: x), (8, 3))
    x = floats(8, 3) + np.float32(5)
    assert model.predict(x).all()
    with ml.Tape(training=True):
        assert not model(x).numpy().all()
    assert_allclose(norm.running_mean.numpy(), 0.1 * x.mean(0), rtol=1e-5)


class Ponder(ml.Layer, type="tests.Ponder"):
    cell: ml.Layer = ml.child(lambda _: L.Linear(3, 3))
    bound: int | None = 6

    def forward(self, x):
        def think(h):
            return ops.tanh(self.cell(h)) * 0.9

        return ops.while_loop(lambda h: abs(h).max() > 0.5, think, x, max_steps=self.bound)


def test_a_portable_file_runs_a_loop_without_the_class():
    model, x = Ponder(), floats(2, 3)
    document = unsealed(model, portable=True)
    record_of(document, "(model)")["type"] = "unknown.Ponder"
    assert_allclose(load_json(document).predict(x * 3), model.predict(x * 3), atol=1e-6)
    with pytest.raises(ml.FormatError, match="max_steps"):
        Ponder(bound=None).to_json(portable=True)


@pytest.mark.parametrize(
    "make, shape, output", [(switch, (16, 3), None), (recurrence, (16, 4, 3), 0)]
)
def test_the_trainer_gives_what_the_plain_loop_gives(make, shape, output):
    x, targets = floats(*shape), floats(16, 2)
    symbol = ml.Input(("batch", *shape[1:]))
    y = make()(symbol)
    model = ml.Graph(symbol, y if output is None else y[output])
    twin, descent = copy.deepcopy(model), ml.training.SGD(0.1)
    ml.training.Trainer(model, L.MSELoss(), ml.training.SGD(0.1)).fit(
        x, targets, epochs=4, batch_size=16
    )
    for _ in range(4):
        descent.minimize(lambda: ops.mse_loss(twin(x), targets), twin)
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


X = ml.Input((2, 3))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ops.cond(X > 0, abs, abs, X), r"one value, found shape \(2, 3\)"),
        (lambda: ops.cond(True, X, abs), "expected a function as if_true"),
        (lambda: ops.cond(X.sum(), lambda: X, lambda: (X, X)), "the result of if_false"),
        (lambda: ops.cond(X.sum(), lambda: X, lambda: X > 0), "float32 and bool"),
        (lambda: ops.scan(lambda c, x: c, 0.0, floats(2)), r"a pair, \(carry, y\)"),
        (lambda: ops.scan(lambda c, x: (x, None), 0.0, floats(2, 3)), "keep the carry's shape"),
        (lambda: ops.scan(lambda c, x: (x, None), 0.0, X), "keep the carry's shape"),
        (lambda: ops.scan(lambda c, x: (c, None), 0, (floats(2), floats(3))), r"found \[2, 3\]"),
        (lambda: ops.scan(lambda c, x: (c, None), 0), "or else a length"),
        (lambda: ops.while_loop(lambda c: c.sum() > 0, abs, X), "needs a bound"),
        (lambda: ops.while_loop(lambda c: c > 0, abs, 1, max_steps=-1), "max_steps: expected"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises(ml.MindLayersError, match=message):
        call()


def nested(depth, x):
    return ops.cond(x.sum() > 0, lambda: nested(depth - 1, x), lambda: -x) if depth else x


def test_nesting_has_a_limit_in_graphs_and_in_files():
    deepest = ml.Graph(X, nested(8, X))
    assert_gives(deepest, [np.ones((2, 3))], np.ones((2, 3)))
    with pytest.raises(ml.TraceError, match="at most 8 deep"):
        nested(9, X)
    with pytest.raises(ml.FormatError, match="at most 8 branches and loops"):
        ml.Graph(X, ops.cond(X.sum() > 0, deepest, abs, X)).to_json()


def control_step(document):
    steps = record_of(document, "(model)")["settings"]["program"]["$program"]["steps"]
    return next(step for step in steps if step.get("op") == "while_loop")


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda step: step["settings"].pop("max_steps"), "max_steps"),
        (lambda step: step["settings"].update(max_steps=None), "max_steps"),
        (lambda step: step["settings"].update(max_steps=2**40), "max_steps"),
        (lambda step: step["settings"].update(max_steps={"$value": 0}), "fixed settings"),
        (lambda step: step["settings"].update(carries=1), "do not fit"),
        (lambda step: step["settings"].update(body=3), "body"),
        (lambda step: step["settings"]["body"].update(outputs=[{"$value": 99}]), "earlier values"),
        (lambda step: step["settings"]["body"]["steps"][0].update(op="eval"), "known op"),
        (lambda step: step["args"].pop(), "do not fit"),
    ],
)
def test_a_damaged_loop_is_refused_when_it_loads(damage, message):
    document = json.loads(json.dumps(unsealed(halving())))
    damage(control_step(document))
    with pytest.raises(ml.FormatError, match=message):
        load_json(document)


def test_outputs_share_no_memory_with_the_input():
    model, x = (
        graph_of(lambda x: ops.cond(x.sum() > 0, lambda: x, lambda: -x), (2,)),
        np.ones(2, "f"),
    )
    model.predict(x)[:] = 0
    assert_array_equal(x, [1, 1])
