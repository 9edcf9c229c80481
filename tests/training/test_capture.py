"""`Trainer` captures its step, and still does all that a plain loop would."""

import gc
import logging
import re
import weakref

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers import training as T
from tests.training import runs

X, Y = runs.data(rows=43)
SEED, BATCH, EPOCHS = 7, 8, 3


class Wrapped(ml.Layer):
    """Runs `code(self, x)` as its forward."""

    body: ml.Layer

    def forward(self, x):
        return CODE[0](self, x)


CODE = [None]


def wrapped(code=lambda self, x: self.body(x), body=runs.network):
    def make():
        CODE[0] = code
        return Wrapped(body())

    return make


def adam(model):
    return T.Adam(lr=0.05)


def by_trainer(model, loss, optimizer, change):
    class Changer(T.Callback):
        def on_step(self, trainer):
            trainer.optimizer = change(trainer.step, model, trainer.optimizer) or trainer.optimizer

    trainer = T.Trainer(model, loss, optimizer, SEED)
    trainer.fit(X, Y, epochs=EPOCHS, batch_size=BATCH, callbacks=[Changer()], check_labels=False)
    return trainer


def by_plain_loop(model, loss, optimizer, change):
    ml.seed(SEED)
    for step, (x, y) in enumerate(T.batches(X, Y, batch_size=BATCH, epochs=EPOCHS, seed=SEED), 1):
        with ml.Tape(training=True) as tape:
            scaled = optimizer.scale(loss(model(x), y))
        optimizer.step(tape.gradients(scaled, [model, loss]))
        optimizer = change(step, model, optimizer) or optimizer


def compare(make_model, make_optimizer=adam, change=lambda *_: None, make_loss=L.CrossEntropyLoss):
    """Check the trainer against a plain loop, bit for bit, and give the programs that it made."""
    ours = make_model(), make_loss()
    trainer = by_trainer(*ours, make_optimizer(ours[0]), change)
    plain = make_model(), make_loss()
    by_plain_loop(*plain, make_optimizer(plain[0]), change)
    for found, expected in zip(ours, plain):
        assert found.equals(expected)
    return [step.program for step in trainer._run_state.programs.captured]


both_routes = pytest.mark.parametrize("make", [runs.network, wrapped()], ids=["built-in", "custom"])


def test_the_step_is_one_program_for_each_batch_shape(caplog):
    def make():
        ml.seed(0)
        return ml.Sequential([L.Linear(5, 8), L.ReLU(), L.Linear(8, 3)])

    with caplog.at_level(logging.DEBUG, "mindlayers.training"):
        whole, last = compare(make)
    assert [p.inputs[0].shape for p in (whole, last)] == [(8, 5), (3, 5)]
    assert caplog.text.count(str(whole)) == 1
    assert re.findall(r"(\w+)\(%", str(whole).replace("<float32[]>", "%")) == [
        "program",
        *("linear", "relu", "linear", "cross_entropy_saving"),
        *("cross_entropy_backward", "linear_backward", "relu_backward", "linear_backward"),
        "update_weights",
    ]
    assert "linear(%0, 0.weight, 0.bias)" in str(whole)


@both_routes
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda _: T.SGD(0.1),
        lambda _: T.SGD(0.1, momentum=0.9, nesterov=True, clip_norm=0.5, l1=1e-3),
        lambda _: T.AdamW(0.05, schedule=T.CosineSchedule(20), clip_value=0.1),
        lambda _: T.RMSprop(0.01, centered=True, loss_scale=T.LossScale(growth_interval=2)),
        lambda model: T.Adagrad(0.1, groups=[T.Group(model.parameters()[:2], lr=0.01, l2=0.1)]),
    ],
)
def test_optimisers_dropout_and_running_statistics(make, optimizer):
    assert len(compare(make, optimizer)) == 2


@both_routes
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float64"])
def test_precisions(make, precision):
    def converted():
        (model := make()).set_precision(precision)
        return model

    assert compare(converted, lambda _: T.Adam(0.01, loss_scale=T.LossScale(2.0**20)))


def _assign(model, optimizer):
    model.parameters()[0].assign(model.parameters()[0].numpy() / 2)


def _set(**settings):
    def change(model, optimizer):
        for name, value in settings.items():
            setattr(optimizer, name, value)

    return change


def _freeze_first(model, optimizer):
    model.parameters()[0].trainable = not model.parameters()[0].trainable


def _freeze_norm(model, optimizer):
    norm = getattr(model, "body", model)[1]
    norm.freeze() if norm.weight.trainable else norm.unfreeze()


def _narrow(model, optimizer):
    model.set_precision("bfloat16" if model.precision is None else "float64")


def _step_too(model, optimizer):
    optimizer.step({p: np.ones(p.shape) for p in model.parameters()[:1]})


CHANGES = {
    "assign": _assign,
    "freeze": _freeze_first,
    "freeze a norm": _freeze_norm,
    "precision": _narrow,
    "rate": _set(lr=0.2),
    "moments": _set(amsgrad=True, betas=(0.5, 0.9)),
    "clipping": _set(clip_norm=0.1),
    "loss scale": lambda model, optimizer: setattr(optimizer, "loss_scale", T.LossScale(8.0)),
    "groups": lambda m, optimizer: setattr(optimizer, "groups", [T.Group(m.parameters()[0], lr=0)]),
    "optimiser": lambda model, optimizer: T.SGD(0.1, momentum=0.5),
    "a step of its own": _step_too,
}


@both_routes
@pytest.mark.parametrize("name", CHANGES)
def test_a_callbacks_change_is_seen(make, name):
    assert compare(make, change=lambda n, *rest: CHANGES[name](*rest) if n in (4, 10) else None)


def test_a_view_of_a_weight_keeps_its_values():
    views = []

    def look(step, model, optimizer):
        views.append((view := model[0].weight.T, view.numpy()))

    assert compare(runs.network, change=look)
    assert all(np.array_equal(view.numpy(), values) for view, values in views)


def test_accumulation_equals_the_eager_step(monkeypatch):
    def run():
        trainer = runs.trainer(T.Adam(0.05, accumulate=4), metrics=["accuracy", "top2_accuracy"])
        return trainer.fit(X, Y, epochs=4, batch_size=BATCH), runs.weights(trainer.model).tolist()

    found = run()
    monkeypatch.setattr("mindlayers._compile.step_cache._MOST_PROGRAMS", 0)
    assert found == run()


def tied_with_unused_parts():
    ml.seed(0)
    x, first = ml.Input(("batch", 5)), L.Linear(5, 5)
    hidden = L.Linear(5, 5, weight=first.weight)(ops.tanh(first(x)))
    noisy = hidden + ops.random_normal(hidden.shape) * ops.stop_gradient(L.Linear(5, 5)(x))
    return ml.Graph(x, L.Linear(5, 3)(noisy))


def test_ties_random_ops_and_weights_with_no_gradient():
    assert compare(tied_with_unused_parts, lambda _: T.AdamW(0.05, weight_decay=0.5))


def test_noise_that_nothing_uses_is_still_drawn():
    def code(self, x):
        ops.dropout(x, 0.5)
        ops.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5)
        return self.body(x)

    assert compare(wrapped(code))


@pytest.mark.parametrize("kind", [float, np.float32, lambda v: np.full(3, v, "float32")])
def test_a_users_forward_runs_once_a_step_and_sees_its_globals(kind):
    gain, seen = [1.0], []

    def code(self, x):
        seen.append(len(x))
        return self.body(x) * kind(gain[0])

    def change(step, model, optimizer):
        gain[0] = 1.0 if step == 6 * EPOCHS else 1.0 + step // 7

    assert compare(wrapped(code), change=change)
    assert [rows for rows in seen if rows != 2] == [8, 8, 8, 8, 8, 3] * EPOCHS * 2


def test_a_users_loss_with_a_weight_of_its_own():
    class Tempered(ml.Layer):
        gain: ml.Parameter = ml.param((), init=1.0)

        def forward(self, logits, labels):
            return ops.sqrt(ops.cross_entropy(logits * self.gain, labels))

    assert compare(runs.network, make_loss=Tempered)


@ml.custom_gradient
def _in_numpy(x):
    return np.tanh(x.numpy()), lambda g: g.numpy() * 0.5


def _branches(self, x):
    y = self.body(x)
    return y * 2 if y.sum().item() > 0 else y


def _keeps_a_tensor(self, x):
    self._last = y = self.body(x)
    return y


def _takes_a_slope(self, x):
    with ml.Tape() as tape:
        y = self.body(tape.watch(x))
        total = y.sum()
    return y + (tape.gradients(total, x)[x] ** 2).sum(1, keepdims=True) * np.float32([1, 0, -1])


@pytest.mark.parametrize(
    "code",
    [
        _branches,
        _keeps_a_tensor,
        _takes_a_slope,
        lambda self, x: _in_numpy(self.body(x)),
        lambda self, x: (y := self.body(x)) + y[y > 0].sum(),
        lambda self, x: ops.cond((y := self.body(x)).sum() > 0, ops.tanh, ops.relu, y),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_and_once(code):
    calls = []

    def counted(self, x):
        calls.append(len(x))
        return code(self, x)

    ours, plain = (wrapped(counted)() for _ in range(2))
    trainer = by_trainer(ours, L.CrossEntropyLoss(), adam(ours), lambda *_: None)
    assert len([rows for rows in calls if rows != 2]) == trainer.step
    by_plain_loop(plain, L.CrossEntropyLoss(), adam(plain), lambda *_: None)
    assert ours.body.equals(plain.body) and not trainer._run_state.programs.captured


def test_a_value_carried_over_from_the_last_step_is_still_refused():
    carried = []

    def code(self, x):
        y = self.body(x)
        if len(x) == BATCH:
            carried.append(y)
        return y + carried[0] if len(carried) > 4 else y

    with pytest.raises(ml.InputError, match="did not record"):
        runs.trainer(model=wrapped(code)()).fit(X, Y, batch_size=BATCH)


class Signed(T.Optimizer):
    def step(self, gradients):
        for weight, gradient in gradients.items():
            weight.assign(weight - ops.sign(gradient, out=gradient) * self.current_lr)


@both_routes
def test_an_optimiser_with_its_own_step_gets_captured_gradients(make):
    programs = compare(make, lambda _: Signed(0.01))
    assert programs and "update_weights" not in str(programs[0])


def test_a_line_search_equals_the_eager_one(monkeypatch):
    def run():
        trainer = runs.trainer(T.LBFGS(max_iter=3))
        history = trainer.fit(X, Y, epochs=3, batch_size=64)
        return (
            history,
            runs.weights(trainer.model).tolist(),
            len(trainer._run_state.programs.captured),
        )

    *found, programs = run()
    monkeypatch.setattr("mindlayers._compile.step_cache._MOST_PROGRAMS", 0)
    assert programs == 1 and (*found, 0) == run()


@both_routes
def test_a_bad_label_names_the_layer_and_changes_nothing(make):
    labels, before, trainer = Y.copy(), runs.trainer(model=make()), runs.trainer(model=make())
    labels[4 * BATCH] = 3
    before.fit(X, Y, batch_size=BATCH, shuffle=False, max_steps=4)
    with pytest.raises(ml.InputError, match=r"CrossEntropyLoss.*from 0 to 2, found 3") as caught:
        trainer.fit(X, labels, batch_size=BATCH, shuffle=False, check_labels=False)
    with pytest.raises(ml.InputError) as plain:
        trainer.loss(np.zeros((1, 3)), [3])
    assert str(caught.value) == str(plain.value)
    assert trainer._run_state.programs.captured and trainer.model.equals(before.model)


def test_a_bad_index_that_the_model_computes_names_its_layer():
    x = ml.Input(("batch",), "int64")
    model = ml.Graph(x, L.Embedding(9, 3, name="table")(x + 1))
    rows, trainer = np.arange(12) % 9, T.Trainer(model, L.CrossEntropyLoss(), T.SGD())
    with pytest.raises(ml.InputError) as caught:
        trainer.fit(rows, rows % 3, batch_size=2, shuffle=False)
    with pytest.raises(ml.InputError) as plain:
        model(rows).numpy()
    assert str(caught.value) == str(plain.value) and trainer._run_state.programs.captured


@both_routes
def test_divergence_rolls_a_captured_step_back(make):
    rows, before, trainer = X.copy(), runs.trainer(model=make()), runs.trainer(model=make())
    rows[4 * BATCH] = np.inf
    before.fit(X, Y, batch_size=BATCH, shuffle=False, max_steps=4)
    with pytest.raises(T.DivergedError, match=r"step 5.*row 32 of x"):
        trainer.fit(rows, Y, batch_size=BATCH, shuffle=False)
    assert trainer.step == 4 and trainer.model.equals(before.model)


def test_the_number_of_programs_is_bounded():
    trainer = runs.trainer(T.SGD(0.01), ml.Sequential([L.Linear(5, 3)]), metrics=())
    for size in range(2, 42):
        trainer.fit(*runs.data(82), batch_size=size, max_steps=trainer.step + 2, new_epoch=True)
        assert 0 < len(trainer._run_state.programs.captured) <= 32


@pytest.mark.parametrize("make", [runs.network, wrapped(), wrapped(_branches)])
def test_a_dropped_trainer_frees_its_weights_at_once(make):
    gc.disable()
    try:
        trainer = runs.trainer(model=make())
        trainer.fit(X, Y, epochs=2, batch_size=BATCH)
        weight = weakref.ref(trainer.model.parameters()[0])
        del trainer
        assert weight() is None
    finally:
        gc.enable()
