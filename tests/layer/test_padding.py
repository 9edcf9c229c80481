"""Padding never changes an answer or a gradient."""

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

IDS = [[3, 1, 4, 1, 5], [2], [6, 5, 3], [0, 0]]


class Positions(ml.Layer):
    def forward(self, x, attention_mask=None):
        return x + ops.expand_dims(ops.arange(x.shape[1]), 1) / 10


class Total(ml.Layer):
    def forward(self, x, lengths):
        is_real = ops.arange(x.shape[1]) < ops.expand_dims(lengths, 1)
        return (x * ops.expand_dims(is_real, 2)).sum(axis=1)


class Mean(ml.Layer):
    def forward(self, x):
        return x.mean(axis=1)


class Tokens(ml.Layer):
    def forward(self, ids):
        return {"input_ids": ids - 1 + (ids == 0), "attention_mask": (ids > 0).astype("int64")}


def encoder():
    return L.TransformerEncoderLayer(4, 2, 8, dropout=0.0)


BODIES = {
    "lstm": lambda: [L.LSTM(4, 4), L.LastStep()],
    "gru": lambda: [L.GRU(4, 2, 2, bidirectional=True), L.LastStep()],
    "stacked": lambda: [L.RNN(4, 4), L.LayerNorm(4), L.GRU(4, 4), L.Tanh(), L.LastStep()],
    "max": lambda: [L.LSTM(4, 2, bidirectional=True), L.MaskedMax()],
    "encoder": lambda: [Positions(), encoder(), encoder(), L.MaskedMean()],
    "nested": lambda: [ml.Sequential([L.GRU(4, 4)]), ml.Sequential([L.LastStep(), L.Tanh()])],
    "residual": lambda: [L.Residual(ml.Sequential([L.GRU(4, 4), L.Tanh()])), L.MaskedMean()],
    "own": lambda: [Total()],
    "steps": lambda: [L.LSTM(4, 2, bidirectional=True)],
}


def model_of(*body):
    return ml.Sequential([L.Embedding(7, 4), *body, L.Linear(4, 3)])


def gradients(model, rows):
    with ml.Tape(training=True) as tape:
        total = (model(rows) ** 2).sum()
    found = tape.gradients(total, model.parameters())
    return np.concatenate([found[p].numpy().ravel() for p in model.parameters()])


@pytest.mark.parametrize("name", BODIES)
def test_each_row_gets_what_it_would_get_alone(name):
    ml.seed(0)
    model = model_of(*BODIES[name]())
    alone = [model(np.array([row])).numpy()[0] for row in IDS]
    for given in IDS, [np.array(row) for row in IDS]:
        for found in model.predict(given), model(given).numpy():
            for together, single in zip(found, alone, strict=True):
                np.testing.assert_allclose(together[: len(single)], single, atol=1e-5)
                assert not together[len(single) :].any()
    summed = sum(gradients(model, [row]) for row in IDS)
    np.testing.assert_allclose(gradients(model, IDS), summed, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_the_last_step_and_its_gradients_are_those_of_packed_sequences(kind):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(3, 4, 2, bidirectional=True)
    ours = getattr(L, kind)(3, 4, 2, bidirectional=True)
    for name, weight in theirs.named_parameters():
        ours[name].assign(weight.detach().numpy())
    rows = [torch.randn(length, 3) for length in (2, 6, 1, 4)]
    state = theirs(torch.nn.utils.rnn.pack_sequence(rows, enforce_sorted=False))[1]
    hidden = state[0] if kind == "LSTM" else state
    expected = torch.cat([hidden[-2], hidden[-1]], 1)
    expected.square().sum().backward()
    model = ml.Sequential([ours, L.LastStep()])
    np.testing.assert_allclose(model.predict(rows), expected.detach(), atol=1e-5)
    wanted = [dict(theirs.named_parameters())[n].grad.ravel() for n in ours.named_parameters()]
    np.testing.assert_allclose(gradients(model, rows), np.concatenate(wanted), atol=1e-4)


def test_a_mask_may_be_given_in_any_form_and_is_found_in_a_layers_dict():
    model = model_of(L.GRU(4, 4), L.MaskedMean())
    lengths = np.array(list(map(len, IDS)))
    mask = np.arange(5) < lengths[:, None]
    ids = np.full((4, 5), 6)
    ids[mask] = np.concatenate(IDS)
    inner = ml.Sequential([ml.Sequential([Tokens(), *model[:2]]), *model[2:]])
    for found in (
        model.predict(ids, lengths=lengths),
        model.predict(ids, attention_mask=mask),
        model.predict(input_ids=ids, attention_mask=mask),
        ml.Sequential([Tokens(), model]).predict((ids + 1) * mask),
        inner.predict((ids + 1) * mask),
        ml.from_json(model.to_json()).predict(IDS),
    ):
        np.testing.assert_allclose(found, model.predict(IDS), atol=1e-6)
    with pytest.raises(ml.InputError, match="length"):
        model.predict(ids, attention_mask=mask[:, ::-1])


@pytest.mark.parametrize("pooling", [L.LastStep, L.MaskedMean, L.MaskedMax])
def test_an_empty_sequence_pools_to_zeros(pooling):
    model = ml.Sequential([L.Embedding(7, 4), pooling()])
    assert not model.predict([[], [1, 2]])[0].any() and not model.predict([[]]).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: model_of(Mean()), "Mean could mix.*attention_mask=None"),
        (lambda: model_of(L.Flatten()), "Flatten could mix.*LastStep"),
        (lambda: model_of(L.Softmax(1), L.LastStep()), "Softmax could mix"),
        (lambda: model_of(L.BatchNorm1d(5), L.LastStep()), "BatchNorm1d could mix"),
        (lambda: model_of(L.GRU(4, 2, bidirectional=True), L.Tanh(), L.LastStep()), "move Tanh"),
        (lambda: ml.Sequential([L.Linear(5, 2)]), "rows of one length"),
        (Mean, "Mean could mix"),
    ],
)
def test_a_model_that_would_use_the_padding_is_refused(make, message):
    with pytest.raises(ml.InputError, match=message):
        make().predict(IDS)


def test_a_list_of_arrays_is_still_several_inputs_to_a_layer_that_merges():
    parts = [np.ones((2, 3)), np.zeros((1, 3))]
    model = ml.Sequential([L.Identity(), L.Concatenate(0)])
    np.testing.assert_array_equal(model.predict(parts), np.concatenate(parts))
    with pytest.raises(ml.InputError, match="Conv1d could mix"):
        ml.Sequential([L.Conv1d(2, 1, 1)]).predict(parts)


class Forgets(ml.Layer):
    """Runs `use(parts, vectors, mask)` on the embedded ids."""

    table: ml.Layer
    parts: list[ml.Layer]

    def forward(self, ids, attention_mask):
        return USE[0](self.parts, ops.tanh(self.table(ids)) * 2, attention_mask)


USE = [None]
FORGOTTEN = {
    "mean": lambda: ([L.MaskedMean()], lambda p, x, m: p[0](x)),
    "max": lambda: (
        [L.MaskedMax()],
        lambda p, x, m: p[0](x.transpose(0, 2, 1).transpose(0, 2, 1), None),
    ),
    "last": lambda: ([L.LastStep()], lambda p, x, m: p[0](x)),
    "state": lambda: ([L.GRU(4, 4)], lambda p, x, m: p[0](x)[1][-1]),
    "lstm": lambda: ([L.LSTM(4, 4), L.LastStep()], lambda p, x, m: p[1](p[0](x), m)),
    "both ways": lambda: (
        [L.GRU(4, 2, bidirectional=True), L.MaskedMean()],
        lambda p, x, m: p[1](p[0](x), m),
    ),
    "encoder": lambda: ([encoder(), L.MaskedMean()], lambda p, x, m: p[1](p[0](x), m)),
    "chain": lambda: ([ml.Sequential([L.GRU(4, 4), L.MaskedMean()])], lambda p, x, m: p[0](x)),
}
PASSED = {
    "mean": lambda: ([L.MaskedMean()], lambda p, x, m: p[0](x, m)),
    "one way": lambda: ([L.LSTM(4, 4), L.MaskedMax()], lambda p, x, m: p[1](p[0](x), m)),
    "lengths": lambda: (
        [L.GRU(4, 2, bidirectional=True), L.LastStep()],
        lambda p, x, m: p[1](p[0](x, lengths=m.sum(axis=1))),
    ),
    "causal": lambda: ([encoder(), L.LastStep()], lambda p, x, m: p[1](p[0](x, is_causal=True), m)),
    "chain": lambda: (
        [ml.Sequential([L.GRU(4, 4), L.LastStep()])],
        lambda p, x, m: p[0](x, attention_mask=m),
    ),
    # These five steps are as many as the padded ones, but all are real.
    "decoder": lambda: (
        [L.MaskedMean(), L.GRU(4, 4)],
        lambda p, x, m: p[1](ops.stack([p[0](x, m)] * 5, axis=1))[1][-1],
    ),
}


def own_model(kind, parts, use):
    table, USE[0] = L.Embedding(7, 4), use
    if kind == "forward":
        return Forgets(table, parts)
    ids, mask = (ml.Input(("batch", "steps"), "int64", name) for name in ("ids", "attention_mask"))
    return ml.Graph((ids, mask), use(parts, ops.tanh(table(ids)), mask))


def one_epoch(model):
    trainer = ml.training.Trainer(model, L.CrossEntropyLoss(), ml.training.SGD())
    return trainer.fit(IDS * 3, [0, 1, 2, 3] * 3, batch_size=4, shuffle=False)


@pytest.mark.parametrize("kind", ["forward", "graph"])
@pytest.mark.parametrize("name", FORGOTTEN)
def test_a_mask_that_is_not_passed_on_is_refused(name, kind):
    inner = own_model(kind, *FORGOTTEN[name]())
    for model in inner, ml.Sequential([inner, L.Linear(4, 4)]):
        for call in model, model.predict, lambda _, model=model: one_epoch(model):
            with pytest.raises(ml.InputError, match="padded sequences but not their mask"):
                call(IDS)


@pytest.mark.parametrize("kind", ["forward", "graph"])
@pytest.mark.parametrize("name", PASSED)
def test_a_mask_is_asked_for_only_where_padding_would_matter(name, kind):
    model = own_model(kind, *PASSED[name]())
    one_epoch(model)
    alone = np.concatenate([model.predict([row]) for row in IDS])
    np.testing.assert_allclose(model.predict(IDS), alone, atol=1e-5)
    model.set_precision("float16")
    np.testing.assert_allclose(model.predict(IDS), alone, atol=2e-2)


def test_a_tokenizers_mask_may_not_be_dropped():
    pytest.importorskip("tokenizers")
    texts = ["a cat sat on the mat", "a cat"]
    tokenizer = L.Tokenizer.fit(texts, vocab_size=30)
    table, pool = L.Embedding(tokenizer.vocab_size, 4), L.MaskedMean()

    class Whole(ml.Layer):
        parts: list[ml.Layer]

        def forward(self, texts):
            return self.parts[2](self.parts[1](self.parts[0](texts)["input_ids"]))

    class Rest(ml.Layer):
        parts: list[ml.Layer]

        def forward(self, tokens):
            return self.parts[1](self.parts[0](tokens["input_ids"]))

    tokens = tokenizer(given := tokenizer.input())
    for model in (
        Whole([tokenizer, table, pool]),
        ml.Sequential([tokenizer, Rest([table, pool])]),
        ml.Graph(given, pool(table(tokens["input_ids"]))),
        ml.Sequential([ml.Graph(given, table(tokens["input_ids"])), pool]),
    ):
        with pytest.raises(ml.InputError, match=r"MaskedMean gets padded.*attention_mask=mask"):
            model.predict(texts)
    right = ml.Graph(given, pool(table(tokens["input_ids"]), tokens["attention_mask"]))
    np.testing.assert_allclose(right.predict(texts)[1:], right.predict(texts[1:]), atol=1e-6)


def test_a_converted_model_uses_padding_as_its_original_does():
    torch = pytest.importorskip("torch")

    class Unpacked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(3, 2, batch_first=True, bidirectional=True)

        def forward(self, x, attention_mask):
            return (self.lstm(x)[0] * attention_mask[..., None]).sum(1)

    theirs, given = Unpacked(), (torch.randn(2, 4, 3), torch.ones(2, 4).tril(2))
    ours = ml.from_json(ml.interop.from_torch(theirs, given).to_json())
    np.testing.assert_allclose(ours.predict(*given), theirs(*given).detach(), atol=1e-5)
