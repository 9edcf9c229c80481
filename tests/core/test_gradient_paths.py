"""No path from a weight or a watched tensor to the loss is cut without being asked for."""

import copy
import json
import math
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats

X = floats(3, 2)

LOSSY = {
    "numpy function": lambda y: np.abs(y),
    "asarray": np.asarray,
    "float": lambda y: float(y.sum()),
    "math": lambda y: math.exp(y.sum()),
    "tolist": lambda y: y.tolist(),
    "dlpack": torch.from_dlpack,
    "pickle": pickle.dumps,
    "json": lambda y: y.to_json(),
    "list": lambda y: ops.sum([y, y]),
    "setting": lambda y: ops.leaky_relu(X, y.sum()),
    "parameter": ml.Parameter,
    "assign": lambda y: ml.Parameter(X).assign(y),
    "predict": lambda y: L.ReLU().predict(y),
    "batches": lambda y: list(ml.training.batches(y, y, batch_size=2)),
    "into an array": lambda y: np.zeros((3, 2)).__setitem__(..., y),
}


@pytest.mark.parametrize(
    ("route", "source"),
    [
        (route, source)
        for route in LOSSY
        for source in ("output", "weight", "watched")
        if (route, source) != ("pickle", "weight")  # a model may be copied at any time
    ],
)
def test_a_route_to_a_plain_value_is_refused(route, source):
    with ml.Tape() as tape:
        followed = {
            "output": lambda: L.Linear(2, 2)(X),
            "weight": lambda: L.Linear(2, 3).weight,
            "watched": lambda: tape.watch(ml.Tensor(X)),
        }[source]()
        with pytest.raises(ml.MindLayersError, match="gradient"):
            LOSSY[route](followed)


def test_values_can_be_read_on_purpose_and_after_the_block():
    with ml.Tape():
        y = L.Linear(2, 2)(X).sum()
        read = [y.item(), y.numpy(), float(ops.stop_gradient(y)), float(f"{y:.9g}")]
    np.testing.assert_allclose(read, float(y), rtol=1e-6)


@pytest.mark.parametrize(
    "clone", [ml.Tensor, lambda y: ml.Tensor(y, "float64"), copy.copy, copy.deepcopy]
)
def test_a_copy_keeps_the_gradient(clone):
    with ml.Tape() as tape:
        x = tape.watch(ml.Tensor(X))
        loss = (clone(x * 2) * clone(x)).sum()
    np.testing.assert_allclose(tape.gradients(loss, [x])[x], 4 * X, rtol=1e-6)


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def on_earlier_tape(function):
    with ml.Tape():
        return function()


def gradient_of(layer):
    with ml.Tape() as tape:
        loss = (layer(X) ** 2).sum()
    return tape.gradients(loss, layer)[layer.weight]


@pytest.mark.parametrize(
    "earlier",
    [
        lambda layer: layer(X),
        lambda layer: layer.weight.T,
        lambda layer: ml.Tensor(layer.weight),
        lambda layer: ops.sum([layer.bias, layer.bias], axis=0),
        lambda layer: ops.abs(ops.fft(layer.weight)),
        lambda layer: on_earlier_tape(lambda: layer(X)),
        gradient_of,
    ],
)
def test_a_value_from_before_the_tape_must_be_declared_constant(earlier):
    layer, other = L.Linear(2, 2), ml.Parameter([2.0], "float32")
    value = earlier(layer)

    def gradients(term, sources):
        with ml.Tape() as tape:
            loss = layer(X).sum() + (ops.tanh(term) * other).sum()
        return tape.gradients(loss, sources)

    with pytest.raises(ml.InputError, match="stop_gradient"):
        gradients(value, layer)
    found = gradients(ops.stop_gradient(value), layer)[layer.weight]
    np.testing.assert_allclose(found, [X.sum(axis=0)] * 2, rtol=1e-5)
    expected = np.tanh(value.numpy()).sum()
    np.testing.assert_allclose(gradients(value, other)[other], [expected], rtol=1e-5, atol=1e-6)


def test_a_value_that_does_not_reach_the_loss_or_passes_no_gradient_is_harmless():
    layer = L.Linear(2, 2)
    before = layer(X)
    blank, signs = ops.zeros_like(before), ops.sign(before)
    with ml.Tape() as tape:
        y = layer(X)
        (y - before).sum().item()
        loss = (y * signs + blank).sum()
    np.testing.assert_allclose(tape.gradients(loss, layer)[layer.bias], signs.numpy().sum(axis=0))


def test_work_in_another_thread_and_a_late_unfreeze_are_refused():
    first, second = L.Linear(2, 2), L.Linear(2, 1)
    with ml.Tape() as tape:
        loss = second(in_thread(lambda: first(X))).sum()
    with pytest.raises(ml.InputError, match="did not record"):
        tape.gradients(loss, [first, second])
    with ml.Tape() as tape:
        loss = second(first.freeze()(X)).sum()
    with pytest.raises(ml.InputError, match="did not record"):
        tape.gradients(loss, first.unfreeze())


def test_a_second_derivative_and_a_late_watch_are_refused():
    x = ml.Tensor(X)
    with ml.Tape() as tape:
        loss = (tape.watch(x) ** 3).sum()
    slope = tape.gradients(loss, x)[x]
    with ml.Tape() as tape:
        loss = (slope * tape.watch(x)).sum()
    with pytest.raises(ml.InputError, match="open the inner tape inside"):
        tape.gradients(loss, x)
    with ml.Tape() as tape:
        loss = (x * 2 * tape.watch(x)).sum()
    with pytest.raises(ml.InputError, match="inside the with block"):
        tape.gradients(loss, x)


def test_work_on_a_watched_tensor_before_the_tape_is_refused():
    image = ml.Tensor(X) / 2
    scaled = image * 4
    with ml.Tape() as tape:
        loss = (scaled + tape.watch(image)).sum()
    with pytest.raises(ml.InputError, match="watched tensor"):
        tape.gradients(loss, image)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_input_may_be_moved_by_its_own_gradient(in_place):
    x = ml.Tensor([1.0])
    for _ in range(3):
        with ml.Tape() as tape:
            loss = (tape.watch(x) ** 2).sum()
        x = ops.subtract(x, tape.gradients(loss, x)[x] / 4, out=x if in_place else None)
    assert x.item() == 0.125


def test_a_recurrent_state_can_be_carried_into_the_next_tape():
    lstm, x = L.LSTM(2, 2), floats(1, 3, 2)
    state = ops.stop_gradient(lstm(x)[1])
    with ml.Tape() as tape:
        loss = lstm(x, state)[0].sum()
    assert all(g.numpy().any() for g in tape.gradients(loss, lstm).values())


def test_an_update_that_would_only_rebind_a_variable_is_refused():
    weight = ml.Parameter([1.0])
    with pytest.raises(ml.InputError, match="assign"):
        weight -= 1
    with ml.Tape():
        weight -= 1
    assert weight.item() == 0


def test_weights_that_only_predict_used_are_refused():
    body, head = L.Linear(2, 2), L.Linear(2, 2)

    def gradients(sources):
        with ml.Tape() as tape:
            loss = (head(body.predict(X)) - head.predict(X)).sum()
        return tape.gradients(loss, sources)

    with pytest.raises(ml.InputError, match=r"predict\(\)"):
        gradients([body, head])
    assert gradients(head)[head.bias].tolist() == [3, 3]


@pytest.mark.parametrize(
    "prepare", [lambda a: a, lambda a: ops.reshape(a, (3, 2)), L.Identity(), L.Flatten()]
)
@pytest.mark.parametrize("early", [False, True])
def test_refilling_an_array_changes_no_gradient(prepare, early):
    layer, rows, labels = L.Linear(2, 2), X.copy(), np.array([0, 1, 1])
    x = prepare(rows) if early else None
    with ml.Tape() as tape:
        loss = ops.cross_entropy(layer(x if early else prepare(rows)), labels)
        rows[...], labels[...] = 9, 0
    weight = torch.tensor(layer.weight.numpy(), requires_grad=True)
    logits = torch.tensor(X) @ weight.T + torch.tensor(layer.bias.numpy())
    torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1, 1])).backward()
    np.testing.assert_allclose(tape.gradients(loss, layer)[layer.weight], weight.grad, atol=1e-6)


@pytest.mark.parametrize("target", ["input", "row of the input", "row of the weight", "result"])
def test_writing_to_what_a_tape_has_kept_is_refused(target):
    layer, x = L.Linear(2, 2), ml.Tensor(X)
    with ml.Tape() as tape:
        y = ops.exp(layer(x))
        loss = y.sum()
    out = {"input": x, "row of the input": x[0], "row of the weight": layer.weight[0], "result": y}
    ops.multiply(out[target], 2, out=out[target])
    with pytest.raises(ml.InputError, match="was updated after this tape used it"):
        tape.gradients(loss, layer)


def test_a_value_that_only_looks_tied_is_refused():
    encoder = L.Linear(2, 3)
    with pytest.raises(ml.SettingError, match="would not stay tied"):
        L.Linear(3, 2, weight=encoder.weight.T)
    with pytest.raises(ml.SettingError, match="would not stay tied"):
        L.CrossEntropyLoss(weight=encoder.bias * 2)
    start = encoder.weight.T.numpy()
    assert np.array_equal(L.Linear(3, 2, weight=start).weight.numpy(), start)


def test_the_statistics_of_a_batch_have_gradients():
    x, theirs = ml.Tensor(X), torch.tensor(X, requires_grad=True)
    with ml.Tape() as tape:
        _, mean, variance = ops.batch_norm_training(tape.watch(x))
        loss = (mean * variance).sum()
    (theirs.mean(0) * theirs.var(0, correction=0)).sum().backward()
    np.testing.assert_allclose(tape.gradients(loss, x)[x], theirs.grad, atol=1e-6)


def test_a_long_loop_holds_no_history():
    first, second, state = ml.Parameter([0.5]), ml.Parameter([1.0]), ml.Tensor([0.0])
    tracemalloc.start()
    for _ in range(3000):
        state = state * first + second
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 200_000
    with ml.Tape() as tape:
        loss = (state * second).sum()
    with pytest.raises(ml.InputError, match="did not record"):
        tape.gradients(loss, first)


@pytest.mark.parametrize("loss", [ops.cross_entropy, ops.nll_loss])
def test_trainable_class_weights_are_refused(loss):
    layer, weights = L.Linear(2, 2), ml.Parameter([1.0, 2.0], "float32")

    def gradients(sources):
        with ml.Tape() as tape:
            value = loss(layer(X), [0, 1, 1], weight=weights)
        return tape.gradients(value, sources)

    assert gradients(layer)[layer.bias].numpy().any()
    with pytest.raises(ml.InputError, match="class weights have no gradient"):
        gradients([layer, weights])


THROUGH_NUMPY = {
    "ufunc": np.exp,
    "arithmetic after it": lambda w: 1 / (1 + np.exp(-w)).astype("float64")[::-1],
    "second operand": lambda w: np.maximum(np.zeros(2), w),
    "other function": lambda w: np.concatenate([np.tril(w.reshape(1, 2))[0], []]),
    "tensor again": lambda w: ml.Tensor(np.exp(w)) * 2,
    "no axes": lambda w: np.exp(w[0]),
    "arithmetic on a number": lambda w: np.sqrt(1 / (1 + np.exp(-w[0]))),
}


@pytest.mark.parametrize("route", THROUGH_NUMPY)
def test_a_weight_that_is_used_only_through_numpy_is_refused(route):
    weight = ml.Parameter([0.5, 1.0], "float32")
    scale, x = THROUGH_NUMPY[route](weight), ml.Input((None, 2))
    with ml.Tape() as tape:
        loss = (tape.watch(ml.Tensor(X)) * scale).sum()
    with pytest.raises(ml.InputError, match="only through a NumPy function"):
        tape.gradients(loss, weight)
    with pytest.raises(ml.SettingError, match="computed from weights"):
        ml.Graph(x, x * scale)


def test_numpy_can_make_constants_from_weights():
    weight, x = ml.Parameter([0.5, -1.0], "float32"), ml.Input((None, 2))
    anchor = np.copy(weight) + 1
    with ml.Tape() as tape:
        loss = ((weight - anchor) ** 2).sum()
    assert tape.gradients(loss, weight)[weight].tolist() == [-2, -2]
    constants = [
        np.exp(weight.numpy()),
        np.asarray(np.exp(weight)),
        (np.abs(weight) > 0.7).astype("float32"),
        np.ones_like(np.exp(weight)),
        np.copy(weight),
        np.sign(weight),
        np.exp(ml.Parameter([0.5, -1.0], trainable=False)),
        np.tanh(L.Linear(2, 2)(X)),
        pickle.loads(pickle.dumps(np.exp(weight))),
    ]
    for constant in constants:
        assert type(constant) is np.ndarray
        np.testing.assert_allclose(ml.Graph(x, x * constant).predict(X), X * constant, rtol=1e-6)
    assert repr(np.abs(weight)) == "array([0.5, 1. ], dtype=float32)"
    assert type(np.abs(weight).max()) is type(np.linalg.norm(weight)) is np.float32
    started = L.Linear(2, 1, use_bias=False, weight=np.exp(weight)[None])
    np.testing.assert_allclose(started.predict(np.exp(weight)), np.exp([1, -2]).sum(), rtol=1e-6)


def _pruned(weight):
    values = np.array(weight)
    values[values < 1] = 0
    return values


AS_ON_ARRAYS = {
    "nonzero": lambda w: np.array([10, 20, 30])[np.nonzero(w)],
    "masked array": lambda w: np.add(w, np.ma.masked_less([-9.0, 1, 2], 0)).sum(),
    "matrix": lambda w: np.abs(w) * np.asarray(np.eye(3)).view(np.matrix),
    "round": lambda w: round(np.exp(w[0]), 2),
    "json": lambda w: json.dumps([np.exp(w[0]) * 2, np.take(w, 0)]),
    "set": lambda w: {np.abs(w[0]), np.round(w[2])},
    "repr": lambda w: repr(np.exp(w[0])),
    "pickle": lambda w: pickle.dumps(np.exp(w[0])),
    "setting": lambda w: L.Dropout(np.abs(w[0])).p,
    "searchsorted": lambda w: np.searchsorted(w, 1),
    "out": lambda w: np.concatenate([w, w], out=(out := np.empty(6))) is out,
    "changed copy": _pruned,
    "nan_to_num": lambda w: np.nan_to_num(w).tolist(),
}


@pytest.mark.parametrize("use", AS_ON_ARRAYS.values(), ids=AS_ON_ARRAYS)
def test_numpy_gives_for_a_weight_what_it_gives_for_an_array(use):
    values = np.array([0.5, 0, 2])
    found, expected = use(ml.Parameter(values, "float64")), use(values)
    assert isinstance(found, type(expected))
    np.testing.assert_array_equal(found, expected, strict=True)
