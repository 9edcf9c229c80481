"""Small language models, and the plainest way to generate from them."""

import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

VOCABULARY, WIDTH = 23, 8


def language_model(mix, *parts, context=400):
    """Tokens and learned positions, then `mix(x, *parts)`, then a head."""

    class Model(ml.Layer):
        parts: list[ml.Layer]

        def forward(self, ids):
            tokens, places, head, *own = self.parts
            x = tokens(ids) + places(ops.arange(ids.shape[1]))
            return head(ops.layer_norm(x + 3 * mix(x, *own), (WIDTH,)))

    tables = L.Embedding(VOCABULARY, WIDTH), L.Embedding(context, WIDTH)
    return Model([*tables, L.Linear(WIDTH, VOCABULARY), *parts])


def transformer(context=400):
    """A graph of built-in layers, whose positions are a slice of a table."""
    ids = ml.Input(("batch", "length"), "int64")
    x = L.Embedding(VOCABULARY, WIDTH)(ids) + L.Embedding(context, WIDTH).weight[: ids.shape[1]]
    for _ in range(2):
        x = L.TransformerEncoderLayer(WIDTH, 2, 16)(x, is_causal=True)
    return ml.Graph(ids, L.Linear(WIDTH, VOCABULARY)(x))


def recomputed(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(np.array([tokens])).numpy()[0, -1].argmax()))
    return tokens[len(prompt) :]


def fixed_scores(scores, **settings):
    """A model that gives these scores after any token."""
    model = L.Embedding(len(scores), len(scores), weight=np.tile(scores, (len(scores), 1)))
    model.metadata["generation"] = settings
    return model


def counting(size=10, **settings):
    """A model that follows each token with the next one."""
    model = L.Embedding(size, size, weight=9 * np.roll(np.eye(size), 1, axis=1))
    model.metadata["generation"] = settings
    return model
