"""`predict` equals a plain call, whatever a user's `forward` reads, keeps or changes."""

import dataclasses
import random
import signal
import sys
import tracemalloc

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._compile import deferral
from tests.cases import floats
from tests.compile.plans import plans_of

X = floats(4, 2)


def custom(function):
    class Custom(ml.Layer, type="forward.Custom"):
        dense: L.Linear = ml.child(lambda _: L.Linear(2, 2))
        _state = 0

        def forward(self, x):
            return function(self, x)

    ml.seed(0)
    np.random.seed(0)
    return Custom()


def counting(self, x):
    self._state += 1
    return self.dense(x) * self._state


def streaming(self, x):
    self._state = self.dense(x) + self._state
    return self._state * 2


def branching(self, x):
    y = counting(self, x) + np.random.normal(size=2)
    return y * 2 if y.sum() > 0 else self.dense(y)


def assigning(self, x):
    y = self.dense(x)
    self.dense.bias.assign(np.random.normal(size=2))
    return y + self.dense(x)


def refilling(self, x):
    row, total = np.zeros(2), self.dense(x)
    for value in range(3):
        row[:] = value
        total = total + x * row
    return total


def differentiating(self, x):
    h = self.dense(x)
    with ml.Tape() as tape:
        loss = (tape.watch(h) ** 2).sum()
    return tape.gradients(loss, h)[h]


def boxing(self, x):
    box = dataclasses.make_dataclass("Box", ["y"])(self.dense(x))
    self._state, earlier = box, self._state
    return earlier.y if earlier else box.y


FORWARDS = [
    counting,
    streaming,
    branching,
    assigning,
    refilling,
    differentiating,
    boxing,
    lambda self, x: self.dense(x) + np.random.normal(size=2),
    lambda self, x: self.dense(x) * self.metadata.setdefault("t", [1]).__iadd__([1]).count(1),
    lambda self, x: self.dense(x)[x[:, 0] > 0],
    lambda self, x: ops.multiply(y := self.dense(x), 2, out=y) + y,
    lambda self, x: self.dense.predict(self.dense(x)) + self.dense(x),
    lambda self, x: {"y": self.dense(x), "x": x, "w": self.dense.weight.T}["w"],
]


@pytest.mark.parametrize("few_ops", [-1, 8])
@pytest.mark.parametrize("forward", FORWARDS)
def test_repeated_calls_agree(forward, few_ops, monkeypatch):
    monkeypatch.setattr(deferral, "_FEW_OPS", few_ops)

    def in_graph(layer):
        return ml.Sequential([L.Tanh(), layer])

    model = in_graph(custom(forward))
    expected = [model(X).numpy() for _ in range(3)]
    model = in_graph(custom(forward))
    np.testing.assert_allclose([model.predict(X) for _ in range(3)], expected, atol=1e-5)


def test_a_trifling_call_is_not_compiled_but_a_large_one_is(monkeypatch):
    monkeypatch.undo()
    model = custom(lambda self, x: self.dense(x) * 2)
    for _ in range(4):
        np.testing.assert_array_equal(model.predict(X), model(X))
    assert not plans_of(model)
    model.predict(floats(5000, 2))
    assert len(plans_of(model)) == 1


def test_a_forward_that_stops_reading_values_gets_a_plan_again():
    def forward(self, x):
        self._state += 1
        y = self.dense(x)
        return y * float(y.sum()) if self._state < 4 else y

    model = custom(forward)
    for _ in range(40):
        model.predict(X)
    assert len(plans_of(model)) == 1


def test_changes_outside_the_layer_are_seen():
    settings, table, large = {"scale": 1}, np.ones(2), np.ones((50_000, 2))
    stale = L.Linear(2, 2)
    transposed = stale.weight.T * 1
    model = custom(lambda _, x: x @ transposed * settings["scale"] * table + ops.mean(large))
    for change in (
        lambda: settings.update(scale=3),
        lambda: table.fill(2),
        lambda: large.fill(7),
        lambda: stale.weight.assign(np.eye(2)),
    ):
        model.predict(X)
        change()
        np.testing.assert_allclose(model.predict(X), model(X), atol=1e-5)


def test_a_weight_changed_through_a_view_is_seen():
    model = ml.Sequential([L.Linear(2, 2), L.BatchNorm1d(2)])
    model.predict(X)
    ops.multiply(X[0], 5, out=model[0].weight.T[0])
    np.testing.assert_allclose(model[0].weight.numpy()[:, 0], X[0] * 5)
    np.testing.assert_allclose(model.predict(X), model(X), atol=1e-5)


def test_calls_that_do_the_same_share_a_plan_and_run_in_parts(small_parts):
    model = custom(lambda self, x: self.dense(x.reshape(len(x), -1)) + np.random.normal(size=2))
    for _ in range(3):
        model.predict(X)
    assert len(plans_of(model)) == 1 and len(small_parts) == 3


@pytest.mark.parametrize("read", [lambda y: y, lambda y: y.numpy()])
def test_a_bad_index_names_its_layer(read):
    class Words(ml.Layer):
        table: ml.Layer = ml.child(lambda _: L.Embedding(3, 2))

        def forward(self, ids):
            return read(self.table(ids))

    with pytest.raises(ml.InputError, match=r"Embedding at 'words.table': .*found 3"):
        ml.Sequential({"words": Words()}).predict([1, 3])


def catching(_, x):
    try:
        return x / int(x.shape[0])
    except Exception:
        return x


@pytest.mark.parametrize(
    "forward",
    [
        catching,
        lambda _, x: x if isinstance(x.shape[0], int) else -x,
        lambda _, x: x if x.shape[0] == 1 else x - x.mean(0),
        lambda _, x: x if x.shape != (1, 2) else -x,
        lambda _, x: x if x.shape[0] in {1, 2} else -x,
        lambda _, x: x + np.random.normal(size=2),
    ],
)
def test_a_trace_that_would_not_hold_for_every_call_is_not_saved(forward):
    x = ml.Input(("batch", 2))
    model = ml.Graph(x, custom(forward)(x))
    with pytest.raises(ml.FormatError, match="cannot be made portable"):
        model.to_json(portable=True)


def test_sizes_that_are_certainly_equal_may_be_compared():
    def forward(self, x):
        assert self.dense(x).shape == x.shape and x.shape[0] + 1 != x.shape[0]
        return x

    x = ml.Input(("batch", 2))
    assert custom(forward)(x).shape == ("batch", 2)


@pytest.mark.parametrize("wrap", [lambda graph: graph, lambda graph: custom(lambda _, x: graph(x))])
def test_plans_for_many_shapes_share_what_follows_from_a_constant(wrap):
    x, table = ml.Input(("batch", 256)), np.ones((256, 256), np.int8)
    model = wrap(ml.Graph(x, x @ table))
    model.predict(np.ones((1, 256), np.float32))
    tracemalloc.start()
    for rows in range(2, 20):
        model.predict(np.ones((rows, 256), np.float32))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 8 * table.nbytes


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_ctrl_c_at_any_moment_leaves_nothing_behind():
    narrow = custom(lambda self, x: self.dense(x))
    narrow.set_precision("float16")
    wide, x = ml.Sequential([L.Linear(40, 40), L.Dropout()]), floats(20, 40)

    def work():
        narrow.predict(X)
        wide[0].bias.assign(np.full(40, random.random()))
        wide.predict(x)
        with ml.Tape(training=True):
            narrow(X)

    work()
    threads = [library["num_threads"] for library in threadpool_info()]
    handler, moments = signal.signal(signal.SIGALRM, signal.default_int_handler), random.Random(0)
    ml.set_threads(1)
    try:
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 3e-3))
                for _ in range(50):
                    work()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            assert not ml.is_training() and wide(x).dtype == "float32"
            np.testing.assert_allclose(wide.predict(x), wide(x), atol=1e-5)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        ml.set_threads(None)
    assert [library["num_threads"] for library in threadpool_info()] == threads


def test_a_forward_can_catch_a_bad_index():
    class Forgiving(ml.Layer):
        places: ml.Layer = ml.child(lambda _: L.Embedding(4, 3))

        def forward(self, x):
            try:
                return x + self.places(np.arange(len(x)))
            except ml.InputError:
                return x

    x = np.ones((5, 3), "float32")
    np.testing.assert_array_equal(Forgiving().predict(x), x)


def test_a_seed_inside_forward_acts_on_the_draws_after_it():
    class Seeding(ml.Layer):
        def forward(self, x):
            draws = []
            for seed in 0, 0, 1:
                ml.seed(seed)
                draws.append(ml.ops.random_normal(x.shape))
            return ml.ops.stack(draws)

    model, x = Seeding(), np.ones(2)
    np.testing.assert_array_equal(model.predict(x), model(x).numpy())
