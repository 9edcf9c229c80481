"""The derived cache gives what the whole sequence gives, and is dropped wherever it would not."""

import logging

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._generation import incremental
from mindlayers._generation.cached import Scorer
from mindlayers._generation.network import Network
from tests.cases import integers
from tests.generation.causal import VOCABULARY, WIDTH, language_model, recomputed, transformer

attend = ops.scaled_dot_product_attention


def distances(x):
    places = ops.arange(x.shape[1])
    return places[:, None] - places[None]


def by_hand(x):
    length = x.shape[1]
    scores = ops.where(ops.tril(ops.ones((length, length))) > 0, x @ x.mT / 3, -1e9)
    return ops.softmax(scores, -1) @ x


def with_einsum(x):
    scores = ops.einsum("bqd,bkd->bqk", x, x) / 3 + ops.where(distances(x) < 0, -np.inf, 0.0)
    return ops.einsum("bqk,bkd->bqd", ops.softmax(scores, -1), x)


def grouped(x, slopes=None):
    batch, length, _ = x.shape
    heads = ops.transpose(ops.reshape(x, (batch, length, 4, 2)), (0, 2, 1, 3))
    shared = ops.repeat(heads[:, 1:3] * 2, 2, axis=1)
    bias = None if slopes is None else -distances(x).astype("float32") * slopes[:, None, None]
    mixed = attend(heads, shared, shared, bias, is_causal=True)
    return ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), x.shape)


def flattened(x, dense):
    return ops.reshape(dense(ops.reshape(by_hand(x), (-1, WIDTH))), x.shape)


def blind_at_first(x):
    """Causal for 20 positions, which is more than are tried at the start, and not after them."""
    return attend(x, x, x, (distances(x) >= 0) | (ops.arange(x.shape[1])[:, None] >= 20))


def stretched(x):
    """Beyond 20 tokens every position is scaled by the length."""
    scale = ops.maximum(ops.max(ops.arange(x.shape[1])), 20).astype("float32")
    return by_hand(x * ops.cos(ops.arange(x.shape[1]).astype("float32") * 20 / scale)[:, None])


def convolved(x, convolution):
    return convolution(ops.pad(x.mT, ((0, 0), (0, 0), (2, 0)))).mT


CACHED = {
    "layers": transformer,
    "by hand": lambda: language_model(by_hand),
    "einsum": lambda: language_model(with_einsum),
    "no softmax": lambda: language_model(lambda x: ops.tril(x @ x.mT / 99) @ x),
    "window": lambda: language_model(lambda x: attend(x, x, x, distances(x) < 9, is_causal=True)),
    "grouped": lambda: language_model(grouped),
    "grouped with slopes": lambda: language_model(lambda x: grouped(x, np.arange(4.0) / 9)),
    "strided": lambda: language_model(lambda x: by_hand(ops.tile(x[..., ::2], 2))),
    "flattened": lambda: language_model(flattened, L.Linear(WIDTH, WIDTH)),
    "weights": lambda: language_model(
        lambda x, attention: attention(x, is_causal=True)[0], L.MultiheadAttention(WIDTH, 2)
    ),
    "lstm": lambda: language_model(lambda x, rnn: rnn(x)[0], L.LSTM(WIDTH, WIDTH, 2)),
    "gru": lambda: ml.Sequential(
        [L.Embedding(VOCABULARY, WIDTH), L.GRU(WIDTH, WIDTH), L.Linear(WIDTH, VOCABULARY)]
    ),
}
RECOMPUTED = {
    "both ways": lambda: language_model(lambda x: attend(x, x, x)),
    "both ways by hand": lambda: language_model(lambda x: ops.softmax(x @ x.mT, -1) @ x),
    "both ways later": lambda: language_model(blind_at_first),
    "masked too late": lambda: language_model(lambda x: ops.tril(ops.softmax(x @ x.mT, -1)) @ x),
    "mean": lambda: language_model(lambda x: ops.mean(x, 1, keepdims=True)),
    "reversed": lambda: language_model(lambda x: x[:, ::-1]),
    "scrambled": lambda: language_model(
        lambda x: ops.reshape(ops.reshape(x, (-1, WIDTH)), (-1, len(x), WIDTH)).transpose((1, 0, 2))
    ),
    "by length": lambda: language_model(lambda x: by_hand(x) * x.shape[1]),
    "stretched": lambda: language_model(stretched),
    "reads values": lambda: language_model(lambda x: x * float(ops.max(x))),
    "convolution": lambda: language_model(convolved, L.Conv1d(WIDTH, WIDTH, 3)),
}


def compare(model, lengths, batch=2, tolerance=2e-4):
    """Whether the scores came from a cache to the end."""
    tokens = integers(VOCABULARY, batch, max(lengths)).astype(np.int64)
    scorer = Scorer(Network(model), batch, {})
    for length in lengths:
        expected = model(tokens[:, :length]).numpy()[:, -1]
        np.testing.assert_allclose(scorer(tokens[:, :length]), expected, atol=tolerance)
    return scorer._cache is not None and scorer._cache._read == lengths[-1]


@pytest.mark.parametrize("name", CACHED)
def test_a_causal_model_is_cached_across_buckets(name, caplog):
    caplog.set_level(logging.INFO, "mindlayers")
    assert compare(CACHED[name](), [1, 2, 9, 10, 127, 128, 129, 399, 400]), caplog.text


@pytest.mark.parametrize("name", RECOMPUTED)
def test_any_other_model_is_recomputed(name):
    assert not compare(RECOMPUTED[name](), range(3, 26))


def test_a_branch_on_the_length_is_followed():
    model = language_model(lambda x: by_hand(x) if 1 < x.shape[1] < 12 else -by_hand(x))
    assert compare(model, range(1, 12)) and not compare(model, range(1, 15))


def test_a_wrong_derivation_is_found_out(monkeypatch):
    ordered = incremental.Incremental._ordered
    monkeypatch.setattr(
        incremental.Incremental, "_ordered", lambda self, how, keys: ordered(self, how, keys, -1)
    )
    assert not compare(transformer(), range(3, 6))


@pytest.mark.parametrize(("compute", "storage"), [("float16", None), ("float64", "int8")])
def test_other_precisions_are_cached(compute, storage):
    model = transformer()
    model.set_precision(compute, storage)
    assert compare(model, [4, 5, 6], tolerance=2e-2)


def test_a_decoder_is_compiled_once_and_follows_the_weights():
    model = transformer()
    first = Scorer(Network(model), 1, {})._decoder
    assert Scorer(Network(model), 1, {})._decoder is first
    for weight in model.parameters():
        weight.assign(weight.numpy()[::-1])
    assert ml.generate(model, [1, 2], 9).tolist() == recomputed(model, [1, 2], 9)


def test_the_step_scores_one_position_and_repeats_no_head():
    decoder = Scorer(Network(language_model(grouped)), 1, {})._decoder
    assert [buffer.value.spec.shape for buffer in decoder.buffers] == [(1, 2, "length", 2)]
    assert decoder.stages.step.program.outputs[0].spec.shape == (1, 1, VOCABULARY)


class Translator(ml.Layer):
    table: ml.Layer = ml.child(lambda _: L.Embedding(VOCABULARY, WIDTH))
    encoder: ml.Layer = ml.child(lambda _: L.TransformerEncoderLayer(WIDTH, 2, 16))
    decoder: ml.Layer = ml.child(lambda _: L.TransformerDecoderLayer(WIDTH, 2, 16))
    head: ml.Layer = ml.child(lambda _: L.Linear(WIDTH, VOCABULARY))

    def forward(self, input_ids, attention_mask, decoder_input_ids):
        padding = ops.equal(attention_mask, 0)
        memory = self.encoder(self.table(input_ids), src_key_padding_mask=padding)
        x = self.table(decoder_input_ids)
        return self.head(
            self.decoder(x, memory, memory_key_padding_mask=padding, tgt_is_causal=True)
        )


def test_an_encoder_is_not_run_for_each_token(monkeypatch):
    model, sources = Translator(), [[3, 4, 5, 6, 7, 8, 9], [10, 11]]
    model.metadata["generation"] = {"start_tokens": [0]}
    expected = [
        recomputed(lambda ids, s=s: model(np.array([s]), np.ones((1, len(s)), int), ids), [0], 8)
        for s in sources
    ]
    monkeypatch.delattr(Network, "last_logits")
    assert ml.generate(model, sources, 8).tolist() == expected
