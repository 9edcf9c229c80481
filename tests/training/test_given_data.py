"""What `fit` and `evaluate` are given: labels, weights, fractions, raw input and batches."""

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from tests.training import runs

X, Y = runs.data()
NAMES = np.array(["ant", "bee", "cat"])
SEQUENCES = [np.random.default_rng(n).integers(0, 7, 1 + n % 11).tolist() for n in range(24)]
TAGS = [[token % 3 for token in row] for row in SEQUENCES]


def plain(outputs=3, loss=None, optimizer=None, **settings):
    ml.seed(0)
    loss, optimizer = loss or L.CrossEntropyLoss(), optimizer or T.SGD(0.5)
    return T.Trainer(L.Linear(5, outputs), loss, optimizer, **settings)


def fitted(trainer, *data, **settings):
    trainer.fit(*data, **settings)
    return runs.weights(trainer.model)


class Rows:
    def __init__(self, items):
        self.items, self.seen = list(items), []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        self.seen.append(row)
        return self.items[row]


def columns_of(cells):
    pandas, polars, arrow = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
    yield from (cells, np.array(cells, object), Rows(cells), pandas.Series(cells))
    yield from (pandas.Series(cells, dtype="category"), pandas.DataFrame({"y": cells}))
    yield from (polars.Series(cells), polars.DataFrame({"y": cells}), arrow.table({"y": cells}))
    yield from (arrow.array(cells), arrow.chunked_array([arrow.array(cells).dictionary_encode()]))
    if isinstance(cells[0], str):
        yield polars.Series(cells, dtype=polars.Categorical)


def test_names_in_any_column_train_as_their_numbers_do():
    expected = fitted(plain(), X, Y)
    for data in [*((X, y) for y in columns_of(NAMES[Y].tolist())), (list(zip(X, NAMES[Y])),)]:
        trainer = plain()
        np.testing.assert_array_equal(fitted(trainer, *data), expected)
        assert trainer.model.metadata["classes"] == ["ant", "bee", "cat"]
        assert trainer.evaluate(*data) == trainer.evaluate(X, Y)


def test_a_missing_label_in_any_column_is_refused():
    cells = NAMES[Y].tolist()
    for column in columns_of([*cells[:9], None, *cells[10:]]):
        with pytest.raises(ml.InputError, match=r"y, row 9: .*missing label"):
            plain().fit(X, column)


@pytest.mark.parametrize("names", [["no", "yes"], [False, True]])
def test_two_classes_take_one_output_or_two(names):
    flags = X[:, 0] > 0
    for outputs, loss in (1, L.BCEWithLogitsLoss), (2, L.CrossEntropyLoss):
        for labels in list(columns_of([names[flag] for flag in flags.tolist()]))[::2]:
            trainer = plain(outputs, loss(), metrics=["accuracy"])
            trainer.fit(X, labels, epochs=12, class_weight={names[1]: 1.1})
            assert trainer.model.metadata["classes"] == names
            assert (trainer.model.classify(X) == np.where(flags, *names[::-1])).mean() > 0.85


def test_a_models_order_of_classes_is_kept_also_inside_another():
    trainer = plain()
    trainer.model.metadata["classes"] = ["cat", "bee", "ant"]
    wrapped = T.Trainer(ml.Sequential([trainer.model]), L.CrossEntropyLoss(), T.SGD(0.5))
    np.testing.assert_array_equal(fitted(wrapped, X, NAMES[Y]), fitted(plain(), X, 2 - Y))
    with pytest.raises(ml.InputError, match="y, row 1: the label 'dog' is not among"):
        trainer.fit(X[:2], ["ant", "dog"])


@pytest.mark.parametrize(
    ("make", "labels", "settings", "message"),
    [
        (lambda: plain(4), NAMES[Y], {}, "each of the 3 classes.*gives 4"),
        (lambda: plain(1, L.BCEWithLogitsLoss()), NAMES[Y], {}, "one output for two classes"),
        (lambda: plain(1, L.MSELoss()), NAMES[Y], {}, "takes numbers, found '"),
        (plain, NAMES[Y], {"validation": (X[:1], ["dog"])}, "validation y, row 0: .*'dog'"),
        (plain, NAMES[Y], {"class_weight": {"dog": 2}}, "class_weight: .*'dog'"),
        (plain, Y, {"class_weight": {3: 2}}, "from 0 to 2, found 3"),
        (plain, Y, {"class_weight": {0: -1}}, "finite number"),
        (plain, Y, {"class_weight": "auto"}, "balanced"),
        (lambda: plain(1, L.MSELoss()), Y, {"class_weight": "balanced"}, "loss over classes"),
        (plain, Y, {"sample_weight": np.ones(3)}, "each of 43 rows"),
        (plain, Y, {"sample_weight": np.where(np.arange(43) == 5, np.nan, 1)}, "row 5"),
        (plain, Y, {"validation": 1.0}, "between 0 and 1"),
        (plain, Y, {"validation": 0.99}, "smaller fraction"),
        (plain, Y, {"validation_data": (X, Y)}, r"write validation=\(x, y\)"),
        (plain, Y, {"validation_split": 0.2}, "write validation=0.2"),
        (plain, Y, {"verbose": 0}, "progress=False"),
        (plain, Y, {"sample_weights": Y}, "write sample_weight="),
    ],
)
def test_bad_labels_weights_and_spellings_are_refused(make, labels, settings, message):
    trainer = make()
    with pytest.raises(ml.MindLayersError, match=message):
        trainer.fit(X, labels, **settings)
    assert trainer.step == 0 and "classes" not in trainer.model.metadata


def test_other_libraries_ways_of_making_a_trainer_are_answered():
    with pytest.raises(ml.SettingError, match=r"write mindlayers.training.RMSprop\("):
        plain(optimizer="rmsprop")
    with pytest.raises(ml.SettingError, match=r"write mindlayers.layers.MSELoss\(\)"):
        plain(loss="mean_squared_error")
    with pytest.raises(AttributeError, match=r"Trainer\(model, loss, optimizer\)"):
        plain().compile()


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("class_weight", [None, {"bee": 3.0, "cat": 0.5}, "balanced"])
def test_weights_give_the_step_of_their_formula(class_weight, accumulate):
    own = np.random.default_rng(1).uniform(0, 2, len(X))
    by_class = {None: np.ones(3), "balanced": len(Y) / (3 * np.bincount(Y))}
    weights = (
        own
        * (np.array([1, 3, 0.5]) if isinstance(class_weight, dict) else by_class[class_weight])[Y]
    )
    trainer = plain(optimizer=T.SGD(0.5, accumulate=accumulate))
    before, logits = trainer.model.weight.numpy(), trainer.model.predict(X)
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    losses = -np.log(chances[np.arange(len(Y)), Y])
    assert trainer.evaluate(X, Y, sample_weight=own, batch_size=9)["loss"] == pytest.approx(
        (own * losses).mean()
    )
    size = -(-len(X) // accumulate)
    history = trainer.fit(
        X, NAMES[Y], sample_weight=own, class_weight=class_weight, batch_size=size
    )
    gradient = (weights[:, None] * (chances - np.eye(3)[Y])).T @ X / len(X)
    np.testing.assert_allclose(trainer.model.weight.numpy(), before - 0.5 * gradient, atol=1e-6)
    assert history[0]["loss"] == pytest.approx((weights * losses).mean())


def split_of(labels, fraction, **settings):
    """The rows that an epoch trains on, and those that it validates on."""
    rows, trainer = Rows(np.zeros((len(labels), 5), "float32")), plain(**settings)

    class Marks(T.Callback):
        def on_step(self, trainer):
            found.append(rows.seen[:])
            rows.seen.clear()

    found = []
    trainer.fit(rows, labels, epochs=2, batch_size=999, validation=fraction, callbacks=[Marks()])
    return set(found[1]) - set(rows.seen), set(rows.seen), len(found[1])


def test_a_fraction_is_seeded_stratified_and_apart():
    labels = np.repeat([0, 1, 2], [79, 20, 1])
    used, held, reads = split_of(labels, 0.2)
    assert (len(used), len(held), reads) == (80, 20, 100)
    assert np.bincount(labels[list(held)], minlength=3).tolist() == [16, 4, 0]
    assert held == split_of(labels, 0.2)[1] != split_of(labels, 0.2, seed=1)[1]
    trainer = plain()
    trainer.fit(X, Y, validation=0.2)
    trainer.seed = 5
    with pytest.raises(ml.InputError, match="rows that this run has trained on"):
        trainer.fit(X, Y, epochs=2, validation=0.2)


def sequence_trainer(*head, loss=None, outputs=3, optimizer=None, **settings):
    ml.seed(0)
    body = [L.Embedding(7, 4), L.LSTM(4, 3, bidirectional=True), *head, L.Linear(6, outputs)]
    loss, optimizer = loss or L.CrossEntropyLoss(), optimizer or T.SGD(0.5)
    return T.Trainer(ml.Sequential(body), loss, optimizer, **settings)


def raw_case(kind, folder):
    """A function that makes a model, its inputs, and those with the first row changed."""
    if kind == "table":
        table = {"a": X[:24, 0].tolist(), "city": NAMES[Y[:24]].tolist()}
        columns = L.Columns.fit(table)
        other = table | {"a": [9.0, *table["a"][1:]]}
        return lambda: [columns, L.Linear(columns.out_features, 3)], table, other
    if kind == "text":
        pytest.importorskip("tokenizers")
        texts = [" ".join(NAMES[row]) for row in TAGS]
        tokenizer = L.Tokenizer.fit(texts, vocab_size=300)
        return (
            lambda: [tokenizer, L.Embedding(300, 4), L.GRU(4, 4), L.LastStep(), L.Linear(4, 3)],
            texts,
            ["cat cat", *texts[1:]],
        )
    if kind == "sequences":
        return lambda: list(sequence_trainer(L.LastStep()).model), SEQUENCES, [[6], *SEQUENCES[1:]]
    image = pytest.importorskip("PIL.Image")
    paths = [str(folder / f"{n}.png") for n in range(25)]
    for n, path in enumerate(paths):
        image.new("RGB", (4, 4), (10 * n, 0, 99)).save(path)
    return lambda: [L.Conv2d(3, 3, 3), L.GlobalAvgPool()], paths[:24], [paths[24], *paths[1:24]]


@pytest.mark.parametrize("kind", ["table", "text", "pictures", "sequences"])
def test_raw_input_is_captured_and_resumes_exactly_on_its_own_data(kind, tmp_path):
    layers, x, other = raw_case(kind, tmp_path)
    y, path = NAMES[Y[:24]], tmp_path / "run.json"
    settings = {"batch_size": 6, "validation": 0.25, "class_weight": "balanced"}

    def trainer():
        ml.seed(0)
        return T.Trainer(ml.Sequential(layers()), L.CrossEntropyLoss(), T.Adam(0.05))

    whole, broken = trainer(), trainer()
    expected = fitted(whole, x, y, epochs=4, **settings)
    assert whole._run_state.programs.captured
    trainer().fit(x, y, max_steps=4, checkpoint=path, **settings)
    for inputs, changes in (other, {}), (x, {"class_weight": None}):
        with pytest.raises(ml.InputError, match="rows that this run has trained on"):
            T.Trainer.load(path).fit(inputs, y, epochs=4, **settings | changes)
    found = fitted(broken, x, y, epochs=4, checkpoint=path, resume=True, **settings)
    np.testing.assert_array_equal(found, expected)
    assert broken.history == whole.history and broken.model.metadata["classes"] == NAMES.tolist()
    logits = whole.model.predict(x)
    np.testing.assert_allclose(T.predict(whole.model, x, batch_size=5), logits, atol=1e-5)
    loss = pytest.approx(L.CrossEntropyLoss()(logits, Y[:24]).item(), 1e-5)
    rows = [dict(zip(x, row)) for row in zip(*x.values())] if kind == "table" else x
    batches = [(rows[n : n + 8], y[n : n + 8]) for n in (0, 8, 16)]
    for data in (x, y), (rows, y), (list(zip(rows, y)),), (iter(batches),):
        assert whole.evaluate(*data, batch_size=7)["loss"] == loss


@pytest.mark.parametrize("form", ["lists", "names", "items", "batches", "amounts", "one length"])
def test_targets_for_steps_give_the_step_of_the_rows_alone(form):
    x = [row[:2] for row in SEQUENCES if len(row) > 1] if form == "one length" else SEQUENCES
    y = [np.float32(row) if form == "amounts" else np.array(row) % 3 for row in x]
    made = {"loss": L.MSELoss(), "outputs": 1} if form == "amounts" else {"metrics": ["accuracy"]}
    trainer, model = sequence_trainer(**made), sequence_trainer(**made).model
    with ml.Tape(training=True) as tape:
        outputs = ml.ops.concatenate([model(np.array([row]))[0] for row in x])
        loss = trainer.loss(outputs.squeeze(), np.concatenate(y))
    T.SGD(0.5).step(tape.gradients(loss, model.parameters()))
    data = {
        "names": (x, [NAMES[row].tolist() for row in TAGS]),
        "items": (Rows(zip(x, y)),),
        "batches": (lambda: [(x, y)],),
        "one length": (np.array(x), np.array(y)) if form == "one length" else None,
    }.get(form, (x, y))
    np.testing.assert_allclose(fitted(trainer, *data), runs.weights(model), atol=1e-5)
    assert trainer.history[0]["loss"] == pytest.approx(loss.item(), 1e-5)
    assert trainer.evaluate(*data, batch_size=1) == pytest.approx(trainer.evaluate(x, y), 1e-5)
    np.testing.assert_allclose(T.predict(model, x, batch_size=5), model.predict(x), atol=1e-5)


def test_sequences_that_do_not_fit_are_refused():
    with pytest.raises(ml.InputError, match=r"y, row 3: .*each of its 4 steps, found 1"):
        sequence_trainer().fit(SEQUENCES, [*TAGS[:3], [0], *TAGS[4:]])
    with pytest.raises(ml.InputError, match="leave out the layer that pools"):
        sequence_trainer(L.LastStep()).fit(SEQUENCES, TAGS)
    for x in SEQUENCES, np.ones((24, 3), int):
        with pytest.raises(ml.InputError, match="put LastStep"):
            sequence_trainer().fit(x, Y[:24])
    with pytest.raises(ml.InputError, match="Softmax could mix the padding"):
        sequence_trainer(L.Softmax(1), L.LastStep()).fit(SEQUENCES, Y[:24])


def test_a_model_of_the_users_own_is_given_the_lengths():
    class Own(ml.Layer):
        parts: ml.Sequential

        def forward(self, ids, lengths):
            embedding, lstm, last, head = self.parts
            return head(last(lstm(embedding(ids), lengths=lengths)))

    own = T.Trainer(Own(sequence_trainer(L.LastStep()).model), L.CrossEntropyLoss(), T.SGD(0.5))
    expected = fitted(sequence_trainer(L.LastStep()), SEQUENCES, Y[:24], batch_size=5)
    np.testing.assert_allclose(fitted(own, SEQUENCES, Y[:24], batch_size=5), expected, atol=1e-6)
    np.testing.assert_allclose(
        own.model.predict([[1, 2]]), own.model.predict([[1, 2], [3]])[:1], 1e-4
    )


def in_order(labels=Y):
    return ((X[n : n + 8], labels[n : n + 8]) for n in range(0, len(X), 8))


def test_batches_train_as_the_rows_in_their_order_do():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(list(zip(X, NAMES[Y].tolist())), batch_size=8)
    settings = {"epochs": 3, "class_weight": "balanced"}
    rows = runs.trainer()
    expected = fitted(rows, X, Y, batch_size=8, shuffle=False, validation=(X, Y), **settings)
    for data in loader, in_order:
        trainer = runs.trainer()
        np.testing.assert_array_equal(fitted(trainer, data, validation=data, **settings), expected)
        assert trainer.history == rows.history
    np.testing.assert_array_equal(fitted(plain(), in_order()), fitted(plain(), in_order))


def test_batches_that_cannot_serve_are_refused():
    used_up = in_order()
    for data, settings, message in (
        (in_order(), {"epochs": 2}, "x: an iterator can be read only once"),
        (in_order, {"epochs": 2, "validation": in_order()}, "validation: an iterator"),
        (lambda: used_up, {"epochs": 2}, "found none"),
        (in_order(NAMES[Y]), {}, "cannot all be read before training"),
        (in_order, {"validation": 0.2}, "a fraction needs"),
        (in_order, {"batch_size": 4}, "where they are made"),
        (in_order, {"sample_weight": Y}, "indexed by row"),
        (iter(X), {}, r"batch 0: expected \(inputs, targets\)"),
    ):
        with pytest.raises(ml.MindLayersError, match=message):
            plain().fit(data, **settings)


@pytest.mark.parametrize("steps", [4, 6, 9])
def test_batches_resume_exactly_if_they_come_again_and_are_refused_if_not(steps, tmp_path):
    def shuffled(generator):
        return ((X[rows], Y[rows]) for rows in np.array_split(generator.permutation(43), 6))

    def by_epoch(epoch):
        return shuffled(np.random.default_rng(epoch))

    def at_random():
        generator = np.random.default_rng(0)
        return lambda: shuffled(generator)

    exact, inexact = ({"checkpoint": tmp_path / name, "resume": True} for name in "ab")
    runs.trainer().fit(by_epoch, max_steps=steps, **exact)
    expected = fitted(runs.trainer(), by_epoch, epochs=3)
    np.testing.assert_array_equal(fitted(runs.trainer(), by_epoch, epochs=3, **exact), expected)
    assert len(runs.trainer().fit(by_epoch, epochs=3, **exact)) == 3
    runs.trainer().fit(at_random(), max_steps=steps, **inexact)
    with pytest.raises(ml.InputError, match="cannot be resumed exactly"):
        runs.trainer().fit(at_random(), epochs=3, **inexact)
    assert len(runs.trainer().fit(at_random(), epochs=3, new_epoch=True, **inexact)) == 3


def test_a_graph_trains_on_a_table_beside_texts(tmp_path):
    (tabular, table, _), (textual, texts, _) = (raw_case(k, tmp_path) for k in ("table", "text"))
    left, right = ml.Sequential(tabular()), ml.Sequential(textual())
    inputs = left[0].input(), right[0].input()
    model = ml.Graph(inputs, left(inputs[0]) + right(inputs[1]))
    trainer = T.Trainer(model, L.CrossEntropyLoss(), T.Adam(0.05))
    history = trainer.fit((table, texts), NAMES[Y[:24]], epochs=3)
    assert history[-1]["loss"] < history[0]["loss"]
    assert trainer.evaluate({"table": table, "text": texts}, Y[:24])["loss"] == pytest.approx(
        L.CrossEntropyLoss()(model.predict(table, texts), Y[:24]).item(), 1e-5
    )


def test_first_rows_that_take_a_branch_without_weights_do_not_stop_a_run():
    x = ml.Input(("batch", 5))
    model = ml.Graph(x, ml.ops.cond(x.sum() > 0, L.Linear(5, 5), lambda same: same, x))
    before, rows = runs.weights(model), np.repeat([-abs(X[0]), abs(X[0])], 4, axis=0)
    trainer = T.Trainer(model, L.MSELoss(), T.SGD(0.1))
    assert (fitted(trainer, rows, rows, batch_size=4, shuffle=False) != before).any()


def test_predict_takes_batches_with_or_without_targets():
    torch = pytest.importorskip("torch")
    data, (x, y), model = torch.utils.data, runs.data(), runs.network()
    for given in (
        data.DataLoader(data.TensorDataset(torch.tensor(x), torch.tensor(y)), 8),
        data.DataLoader(data.TensorDataset(torch.tensor(x)), 8),
        data.DataLoader(x, 8),
        iter([x[:2].tolist(), x[2:]]),
        lambda: [(x[:9], y[:9]), (x[9:], y[9:])],
    ):
        np.testing.assert_allclose(T.predict(model, given), model.predict(x), atol=1e-5)
    tagger, rows = ml.Sequential([L.Embedding(5, 2), L.GRU(2, 2), L.Tanh()]), [[1], [2], [3, 4]]
    found = T.predict(tagger, iter([rows[:2], rows[2:]]))
    np.testing.assert_allclose(found, tagger.predict(rows), atol=1e-6)


def test_class_numbers_may_be_whole_floats():
    x, y = runs.data()
    settings = {"validation": 0.2, "class_weight": "balanced"}
    assert runs.trainer().fit(x, y * 1.0, **settings) == runs.trainer().fit(x, y, **settings)
    assert runs.trainer().fit(list(zip(x, y * 1.0))) == runs.trainer().fit(x, y)


def test_a_table_holds_the_targets_of_several_losses():
    pandas = pytest.importorskip("pandas")
    x, y = runs.data()

    def history(targets):
        ml.seed(0)
        z = L.Linear(5, 4)(given := ml.Input(("batch", 5)))
        model = ml.Graph(given, {"kind": z[:, :3], "size": z[:, 3]})
        losses = {"kind": L.CrossEntropyLoss(), "size": L.MSELoss()}
        return T.Trainer(model, losses, T.Adam()).fit(x, targets)

    targets = {"size": x[:, 0], "kind": np.array(["a", "b", "c"])[y]}
    assert history(pandas.DataFrame(targets)) == history(targets)
