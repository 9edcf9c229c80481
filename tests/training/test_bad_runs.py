import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from mindlayers._backends import current_backend
from tests.training import runs

X, Y = runs.data()


def changed(array, **values):
    array = array.copy()
    for row, value in values.items():
        array[int(row[1:])] = value
    return array


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ((X, Y[:-1]), {}, "expected y to have 43 rows like x, found 42"),
        (((X, X[:5]), Y), {}, r"x\[1\] to have 43 rows like x\[0\], found 5"),
        ((X[:0], Y[:0]), {}, "found it empty"),
        (([],), {}, "found it empty"),
        ((X,), {}, "expected targets as y"),
        ((iter(X), Y), {}, "indexable by row"),
        ((X, 3), {}, "expected y to be an array"),
        ((X, changed(Y, r41=3)), {}, "y, row 41: .*from 0 to 2, found 3"),
        ((X, changed(Y, r7=-100, r40=-1)), {}, "y, row 40: .*found -1"),
        ((list(zip(X, changed(Y, r42=9))),), {}, "y, row 42: .*found 9"),
        ((X, Y.astype("datetime64[D]")), {}, "y: expected an array of numbers"),
        ((X, Y + 0.5), {}, "expected integer labels"),
        ((X, Y[:, None]), {}, "expected labels of shape"),
        ((X, changed(np.eye(3)[Y], r30=np.nan)), {}, "y, row 30: expected a finite target"),
        ((X[:, :4], Y), {}, "Linear.*expected an input of shape"),
        (([*zip(X, Y), (X[0, :3], 1)],), {}, r"x, row 43: expected shape \(5,\)"),
        ((X, Y), {"validation": (X, changed(Y, r9=5))}, "validation y, row 9"),
        ((X, Y), {"validation": [X, Y[:3]]}, "validation y to have 43 rows"),
        ((X, Y), {"batch_size": 0}, "batch_size: expected an integer"),
        ((X, Y), {"epochs": 1.5}, "epochs: expected an integer"),
        ((X, Y), {"batch_size": 50, "drop_last": True}, "one whole batch"),
        ((X, Y), {"callbacks": [print]}, "expected a Callback"),
        ((X, Y), {"checkpoint": "no/such/folder/run.json"}, "writable folder"),
        ((X, Y), {"checkpoint_every": 2}, "expected a path"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(data, settings, message):
    trainer = runs.trainer()
    with pytest.raises(ml.MindLayersError, match=message):
        trainer.fit(*data, **{"batch_size": 4, "shuffle": False, **settings})
    assert trainer.step == 0 and trainer.model.equals(runs.network())


def test_a_last_batch_of_one_row_is_refused_at_the_start_if_the_model_needs_two():
    trainer = runs.trainer()
    with pytest.raises(ml.InputError, match="drop_last=True"):
        trainer.fit(X, Y, batch_size=6)
    assert trainer.step == 0 and trainer.model.equals(runs.network())
    assert runs.trainer(model=runs.network(statistics=False)).fit(X, Y, batch_size=6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": ["f2"]}, "expected 'accuracy'"),
        ({"metrics": {"loss": "mae"}}, "uses the name 'loss'"),
        ({"monitor": "val_accuracy"}, "give fit.. some validation data"),
        ({"loss": L.MSELoss}, "found a class"),
        ({"loss": L.CrossEntropyLoss(reduction="none")}, "to give one float"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ml.MindLayersError, match=message):
        runs.trainer(**settings).fit(X, Y)


def test_a_run_that_cannot_be_saved_does_not_start(tmp_path):
    class Nameless(ml.Layer):
        def forward(self, x):
            return x

    trainer = runs.trainer(model=ml.Sequential([runs.network(), Nameless()]))
    with pytest.raises(ml.FormatError, match="Nameless"):
        trainer.fit(X, Y, checkpoint=tmp_path / "run.json")
    assert trainer.step == 0


def test_an_unchecked_bad_label_stops_at_its_batch_and_the_run_can_go_on():
    trainer, whole = runs.trainer(), runs.trainer()
    settings = {"batch_size": 8, "shuffle": False}
    with pytest.raises(ml.InputError, match="found 3"):
        trainer.fit(X, changed(Y, r20=3), check_labels=False, **settings)
    assert trainer.step == 2
    assert trainer.fit(X, Y, **settings) == whole.fit(X, Y, **settings)
    assert trainer.model.equals(whole.model)


class Root(ml.Layer, type="tests.Root"):
    def forward(self, x):
        return ml.ops.sqrt(x)


def test_a_nan_loss_names_step_and_layer_and_spares_the_checkpoint(tmp_path):
    def trainer():
        return runs.trainer(
            model=ml.Sequential([L.Identity(), ml.Sequential([Root(), runs.network()])])
        )

    failing, good, path = trainer(), trainer(), tmp_path / "run.json"
    settings = {"batch_size": 8, "shuffle": False}
    with pytest.raises(
        T.DivergedError, match=r"step 4: the loss is nan.* Root at '1\.0'"
    ) as caught:
        failing.fit(changed(abs(X), r25=-1), Y, checkpoint=path, checkpoint_every=2, **settings)
    assert caught.value.step == 4 and "still holds step 2" in str(caught.value)
    assert T.Trainer.load(path).step == 2
    good.fit(abs(X), Y, max_steps=3, **settings)
    assert failing.step == 3 and failing.model.equals(good.model)


def test_a_nan_in_the_data_or_in_a_weight_is_pointed_out():
    with pytest.raises(T.DivergedError, match=r"Linear.* at '0'; row 17 of x is not finite"):
        runs.trainer().fit(changed(X, r17=np.nan), Y)
    trainer = runs.trainer()
    trainer.model[4].bias.assign([0, np.nan, 0])
    with pytest.raises(T.DivergedError, match=r"step 1: .* at '4', whose 'bias' is not finite"):
        trainer.fit(X, Y)


def test_an_overflow_in_the_loss_itself_is_named():
    trainer = T.Trainer(L.Linear(5, 5), L.MSELoss(), T.SGD(1e6))
    with pytest.raises(T.DivergedError, match=r"the loss is inf.*that of the loss, MSELoss"):
        trainer.fit(X, X, epochs=50)


def test_a_nan_gradient_never_reaches_the_checkpoint(tmp_path):
    model = ml.Sequential([L.Linear(1, 1, use_bias=False, weight=[[1.0]]), Root()])
    trainer, path = T.Trainer(model, L.MSELoss(), T.SGD()), tmp_path / "run.json"
    settings = {"batch_size": 1, "shuffle": False, "checkpoint": path, "checkpoint_every": 1}
    with pytest.raises(T.DivergedError, match=r"step 2: .*not finite is '0\.weight'"):
        trainer.fit([[4.0], [0.0]], [[1.0], [1.0]], **settings)
    assert np.isfinite(runs.weights(ml.load(path))).all()


class OwnStep(T.Adam, type="tests.AdamWithOwnStep"):
    def step(self, gradients):
        super().step(gradients)


@pytest.mark.parametrize("reads_wait", [False, True])  # a GPU keeps a flag, and reads it later
@pytest.mark.parametrize("bad_row", [0, 3])  # op by op, and in a captured step
@pytest.mark.parametrize(
    "optimizer", [T.Adam, lambda: T.SGD(clip_value=1.0), lambda: T.Adam(accumulate=3), OwnStep]
)
def test_a_finite_loss_with_a_nan_gradient_changes_nothing(
    optimizer, bad_row, reads_wait, monkeypatch
):
    def trainer():
        model = ml.Sequential([L.Linear(1, 1, use_bias=False, weight=[[1.0]]), Root()])
        return T.Trainer(model, L.MSELoss(), optimizer())

    monkeypatch.setattr(current_backend(), "reads_wait", reads_wait)
    x, settings = np.arange(2, 8, dtype="float32")[:, None], {"batch_size": 1, "shuffle": False}
    spoilt, failing, whole = x.copy(), trainer(), trainer()
    spoilt[bad_row] = 0
    with pytest.raises(T.DivergedError, match=r"its gradient is not.*'0\.weight'") as caught:
        failing.fit(spoilt, x + 1, **settings)
    assert caught.value.step == bad_row + 1 and failing.step == bad_row
    assert failing.fit(x, x + 1, **settings) == whole.fit(x, x + 1, **settings)
    assert failing.model.equals(whole.model)


def test_a_huge_gradient_and_an_infinite_one_that_is_clipped_are_taken():
    for scale, optimizer in (1e25, T.SGD(0.5, clip_norm=1.0)), (0.0, T.SGD(0.5, clip_value=1.0)):
        model = ml.Sequential([L.Linear(1, 1, use_bias=False, weight=[[float(scale > 0)]]), Root()])
        T.Trainer(model, lambda y, _, k=scale or 1: y.sum() * k, optimizer).fit([[1.0]], [[0.0]])
        assert model[0].weight.item() == pytest.approx(float(scale > 0) - 0.5)


def test_nor_does_one_of_the_losss_own_weights(tmp_path):
    class Rooted(ml.Layer, type="tests.RootedLoss"):
        shift: ml.Parameter = ml.param((), init=0.0)

        def forward(self, x, y):
            return ml.ops.mse_loss(x, y) + ml.ops.sqrt(self.shift)

    trainer = T.Trainer(L.Linear(5, 5), Rooted(), T.SGD())
    with pytest.raises(T.DivergedError, match=r"step 1: .*not finite is the loss's 'shift'"):
        trainer.fit(X, X, max_steps=1, checkpoint=tmp_path / "run.json")
    assert not list(tmp_path.iterdir())
