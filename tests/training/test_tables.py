"""Data frames as inputs and targets."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from tests.training import runs

X, Y = runs.data()
COLUMNS = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2] > 0, "d": Y, "e": X[:, 4]}
NUMBERS = np.stack(list(COLUMNS.values()), axis=1)
REVERSED = dict(reversed(COLUMNS.items()))
YES = X[:, 0] > 0
LIBRARIES = {
    "pandas": (pd.DataFrame, pd.Series),
    "nullable": (lambda c: pd.DataFrame(c).convert_dtypes(), lambda v: pd.Series(v, dtype=object)),
    "polars": (pl.DataFrame, pl.Series),
    "arrow": (pa.table, lambda values: pa.chunked_array([values[:9], values[9:]])),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_frames_train_as_their_numbers_do_and_are_matched_by_name(library):
    table, series = LIBRARIES[library]
    plain, trainer, labels = runs.trainer(), runs.trainer(), YES.astype(int)
    other = table({**REVERSED, "note": ["text"] * 43})
    expected = plain.fit(NUMBERS, labels, epochs=2, validation=(NUMBERS, labels))
    trainer.fit(table(COLUMNS), series(YES), validation=(other, series(YES)))
    assert trainer.model.metadata == {"columns": list("abcde")}
    assert trainer.fit(other, series(YES), validation=(other, YES)) == expected
    assert trainer.evaluate(other, series(YES)) == plain.evaluate(NUMBERS, labels)
    np.testing.assert_array_equal(T.predict(trainer.model, other), T.predict(plain.model, NUMBERS))
    for given, model in (table(COLUMNS), None), (other, trainer.model):
        batch = next(T.batches(given, series(YES), batch_size=43, shuffle=False, model=model))
        np.testing.assert_array_equal(batch[0], NUMBERS)
    with pytest.raises(ml.InputError, match=r"x: the table lacks the columns \['c', 'd', 'e'\]"):
        trainer.fit(table({"a": X[:, 0], "b": X[:, 1]}), labels)


def test_rows_of_a_frame_in_a_data_set_are_matched_by_name():
    trainer, frame = runs.trainer(), pd.DataFrame(REVERSED)
    trainer.fit(pd.DataFrame(COLUMNS), Y)
    items = [(frame.iloc[row], Y[row]) for row in range(43)]
    assert trainer.evaluate(items) == trainer.evaluate(NUMBERS, Y)


def test_a_restart_reads_a_frame_by_the_checkpoints_names(tmp_path):
    for columns, epochs in (COLUMNS, 1), (REVERSED, 2):
        trainer = runs.trainer()
        trainer.fit(pl.DataFrame(columns), Y, epochs=epochs, checkpoint=tmp_path / "a", resume=True)
    assert trainer.history == runs.trainer().fit(NUMBERS, Y, epochs=2)
    assert trainer.model.metadata["columns"] == list("abcde")


def test_several_targets_are_matched_by_name():
    frame, trainer = pd.DataFrame(COLUMNS), T.Trainer(L.Linear(5, 2), L.MSELoss(), T.SGD())
    entry = trainer.fit(frame, frame[["a", "b"]], validation=(frame, frame[["b", "a"]]))[0]
    expected = pytest.approx(trainer.evaluate(NUMBERS, X[:, :2])["loss"])
    later = T.Trainer(ml.from_json(trainer.model.to_json()), L.MSELoss(), T.SGD())
    assert entry["val_loss"] == expected
    assert later.evaluate(frame, frame[["b", "a"]])["loss"] == expected
    with pytest.raises(ml.InputError, match=r"y: the table lacks the columns \['b'\]"):
        later.fit(frame, frame[["a", "e"]])
    later.fit(frame, frame[["d", "e"]])  # a new task
    assert later.model.metadata["target_columns"] == ["d", "e"]


def test_an_autoencoders_targets_follow_its_inputs():
    model, frame = L.Linear(5, 5, weight=np.eye(5), use_bias=False), pd.DataFrame(REVERSED)
    model.metadata["columns"] = list("abcde")
    assert T.Trainer(model, L.MSELoss(), T.SGD()).fit(frame, frame)[0]["loss"] == 0


def test_each_of_several_inputs_has_names_of_its_own():
    inputs = {"left": ml.Input(("n", 2)), "right": ml.Input(("n", 3))}
    model = ml.Graph(inputs, L.Linear(2, 3)(inputs["left"]) + inputs["right"])
    frame, trainer = pd.DataFrame(COLUMNS), runs.trainer(model=model)
    trainer.fit((frame[["a", "b"]], frame[["c", "d", "e"]]), Y)
    assert model.metadata["columns"] == {"left": ["a", "b"], "right": ["c", "d", "e"]}
    expected = trainer.evaluate((NUMBERS[:, :2], NUMBERS[:, 2:]), Y)
    assert trainer.evaluate({"right": frame, "left": frame}, Y) == expected


def test_boolean_labels_and_one_hot_frames_are_weighted_like_integers():
    model, loss = L.Linear(5, 2), L.CrossEntropyLoss(weight=(1.0, 5.0))
    trainer = runs.trainer(model=model, loss=loss)
    assert trainer.evaluate(X, YES, batch_size=4) == trainer.evaluate(X, YES * 1, batch_size=4)
    expected = pytest.approx(trainer.evaluate(X, np.eye(2)[YES * 1]))
    assert trainer.evaluate(X, pd.get_dummies(YES), batch_size=4) == expected


def test_a_refused_fit_records_no_names():
    trainer, frame = runs.trainer(), pd.DataFrame(COLUMNS)
    for data, message in [
        ((frame[["a", "b"]], Y), "expected an input of shape"),
        ((frame.assign(e="text"), Y), "x: column 'e'"),
        ((frame, pd.Series([None, *YES[1:]], dtype="boolean")), "row 0"),
        ((frame,), "expected targets as y"),
    ]:
        with pytest.raises(ml.InputError, match=message):
            trainer.fit(*data)
    assert not trainer.model.metadata


def test_a_list_of_labelled_rows_is_matched_by_name():
    frame = pd.DataFrame(NUMBERS, columns=list(COLUMNS))
    rows = [row for _, row in frame.iloc[:, ::-1].iterrows()]
    by_rows, plain = runs.trainer(), runs.trainer()
    by_rows.fit([row for _, row in frame.iterrows()], Y)
    assert by_rows.fit(rows, Y, epochs=2) == plain.fit(NUMBERS, Y, epochs=2)
    np.testing.assert_array_equal(T.predict(by_rows.model, rows), T.predict(plain.model, NUMBERS))
