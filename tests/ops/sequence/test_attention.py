import tracemalloc

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers.compat.reference import attention
from mindlayers.compat.tuned.overrides import attention as tuned_attention
from tests.ops.sequence.oracle import (
    assert_close,
    assert_slopes_match_differences,
    compare,
    compare_layers,
    flip,
    pick,
    scattered,
    seeds,
    sizes,
    twins,
)

attend = ops.scaled_dot_product_attention


def use_blocks_of(monkeypatch, scores):
    monkeypatch.setattr(tuned_attention, "BLOCK", scores)
    monkeypatch.setattr(attention, "BLOCK", scores)
    monkeypatch.setattr(attention, "FEWEST_ROWS", 1)


def future(queries, keys):
    return torch.ones(queries, keys, dtype=bool).triu(1)


def hiding(rng, *shape):
    """A mask for the layers that leaves the first key in sight, as PyTorch would give NaN."""
    mask = rng.random(shape) < 0.4
    mask[..., 0] = False
    return mask


@seeds(60)
def test_attention_matches_pytorch(rng, monkeypatch):
    use_blocks_of(monkeypatch, pick(rng, 1, 12, 60, 10**6))
    leading, (queries, keys, features, values) = (
        sizes(rng, pick(rng, 0, 1, 2, 2, 3), high=3),
        sizes(rng, 4),
    )
    shapes = (queries, features), (keys, features), (keys, values)
    spread, causal, scale = pick(rng, 1, 1, 12), flip(rng), pick(rng, None, 0.7)
    arrays = [scattered(rng, rng.normal(0, spread, leading + shape)) for shape in shapes]
    shape = [pick(rng, 1, n, n) for n in (*leading, queries, keys)][pick(rng, 0, 1, -2) :]
    masks = pick(rng, [], [rng.random(shape) < 0.6], [rng.standard_normal(shape)])

    def theirs(query, key, value, mask=None):
        total = torch.zeros(*leading, queries, keys).double()
        if mask is not None:
            total = total + (torch.where(mask, 0, -np.inf) if mask.dtype == torch.bool else mask)
        total = total.masked_fill(future(queries, keys) & causal, -np.inf)
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, total, scale=scale
        )

    compare(lambda *a: attend(*a, is_causal=causal, scale=scale), theirs, *arrays, *masks)


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_is_the_same_for_any_blocks_and_has_the_right_gradient(causal, monkeypatch):
    arrays = np.random.default_rng(0).standard_normal((3, 2, 3, 5, 4))
    layer = L.MultiheadAttention(4, 2, 0.5, precision="float64")

    def run(**options):
        ml.seed(0)
        with ml.Tape(training=True):
            return layer(arrays[0, 0], is_causal=causal, **options)[0]

    whole = run(need_weights=True)
    assert np.abs((whole - layer(arrays[0, 0], is_causal=causal)[0]).numpy()).max() > 0.01
    for scores in (10**6, 60, 30, 10):
        use_blocks_of(monkeypatch, scores)
        assert_close(run(need_weights=False), whole)
        assert_slopes_match_differences(
            lambda *a: attend(*a, dropout_p=0.5, is_causal=causal), *arrays, training=True
        )


def test_long_sequences_need_no_square_of_memory():
    length = 3000
    with ml.Tape() as tape:
        x = tape.watch(ml.Tensor(np.ones((1, length, 4)), "float32"))
        tracemalloc.start()
        total = ops.sum(L.TransformerEncoderLayer(4, 1, 4)(x, is_causal=True))
    tape.gradients(total, [x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * length**2 / 3


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_a_fully_masked_row_gives_no_nan(dtype, need_weights):
    layer = L.MultiheadAttention(4, 2, precision=dtype)
    padding = np.array([[True] * 3, [False] * 3])
    with ml.Tape() as tape:
        y = layer(np.ones((2, 3, 4)), key_padding_mask=padding, need_weights=need_weights)[0]
        total = ops.sum(y)
    assert not y.numpy()[0].any() and y.numpy()[1].all()
    gradients = tape.gradients(total, layer.parameters())
    assert all(np.isfinite(g.numpy()).all() for g in gradients.values())


def test_a_nan_stays_in_its_sample():
    x = np.random.default_rng(0).standard_normal((3, 2, 4, 5)).astype(np.float32)
    x[0, 0, 0, 0] = np.nan
    assert_close(attend(x, x, x).numpy()[1:], attend(x[1:], x[1:], x[1:]), 1e-6)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
@pytest.mark.parametrize("need_weights", [False, True])
def test_empty_axes(batch, queries, keys, need_weights):
    layer = L.MultiheadAttention(4, 2)
    with ml.Tape() as tape:
        y, _ = layer(
            np.ones((batch, queries, 4)), np.ones((batch, keys, 4)), need_weights=need_weights
        )
        total = ops.sum(y)
    np.testing.assert_array_equal(y.numpy(), np.zeros((batch, queries, 4)))
    assert not tape.gradients(total, layer.parameters())[layer.in_proj_weight].numpy().any()


@seeds(30)
def test_multihead_attention_matches_pytorch(rng):
    batch, queries, keys, heads, features = sizes(rng, 5, high=4)
    width, itself = heads * features, flip(rng)
    kdim, vdim = (None, None) if itself else (pick(rng, None, 3), pick(rng, None, 5))
    extras = {name: rng.random() < 0.3 for name in ("add_bias_kv", "add_zero_attn")}
    layer, module = twins(
        rng, "MultiheadAttention", width, heads, use_bias=flip(rng), kdim=kdim, vdim=vdim, **extras
    )
    keys = queries if itself else keys
    shapes = [(queries, width), (keys, kdim or width), (keys, vdim or width)][: 1 if itself else 3]
    make = pick(rng, lambda *shape: hiding(rng, *shape), lambda *shape: rng.standard_normal(shape))
    masks = {
        "key_padding_mask": make(batch, keys),
        "attn_mask": pick(rng, make(queries, keys), make(batch * heads, queries, keys)),
    }
    masks = {name: mask for name, mask in masks.items() if flip(rng)}
    options = {"need_weights": flip(rng), "average_attn_weights": flip(rng)}

    def calling(function):
        def call(*arrays):
            inputs = (arrays[: len(shapes)] * 3)[:3]
            return function(*inputs, **dict(zip(masks, arrays[len(shapes) :])), **options)

        return call

    inputs = (rng.standard_normal((batch, *shape)) for shape in shapes)
    compare(calling(layer), calling(module), *inputs, *masks.values(), layer=layer, module=module)


def transformer_twins(rng, name, **named):
    settings = 6, pick(rng, 1, 2, 3), 5, 0.0, pick(rng, "relu", "gelu"), pick(rng, 1e-5, 1e-2)
    return twins(rng, name, *settings, norm_first=flip(rng), use_bias=flip(rng), **named)


@seeds(10)
def test_encoder_layer_matches_pytorch(rng):
    layer, module = transformer_twins(rng, "TransformerEncoderLayer")
    (batch, length), causal = sizes(rng, 2), flip(rng)
    compare(
        lambda x, mask, padding: layer(x, mask, padding, causal),
        lambda x, mask, padding: module(x, mask | future(length, length) & causal, padding),
        rng.standard_normal((batch, length, 6)),
        hiding(rng, length, length),
        hiding(rng, batch, length),
        layer=layer,
        module=module,
    )


@seeds(10)
def test_decoder_layer_matches_pytorch(rng):
    layer, module = transformer_twins(rng, "TransformerDecoderLayer")
    batch, length, source = sizes(rng, 3)
    compare(
        lambda x, memory, *masks: layer(x, memory, None, *masks, tgt_is_causal=True),
        lambda x, memory, *masks: module(x, memory, future(length, length), *masks),
        *(rng.standard_normal((batch, n, 6)) for n in (length, source)),
        *(hiding(rng, *shape) for shape in ((length, source), (batch, length), (batch, source))),
        layer=layer,
        module=module,
    )


def test_float32_encoder_matches_pytorch():
    rng = np.random.default_rng(0)
    pair = transformer_twins(rng, "TransformerEncoderLayer", dtype="float32")
    compare_layers(*pair, rng.standard_normal((3, 200, 6)), dtype="float32")


def test_the_activation_may_be_a_layer():
    layer = L.TransformerEncoderLayer(4, 2, 8, activation=L.PReLU(init=0))
    x = np.random.default_rng(0).standard_normal((2, 3, 4))
    assert "activation.weight" in layer.named_parameters()
    assert_close(layer(x), layer.replace(activation="relu")(x), 1e-6)


def test_free_sizes():
    x, padding = ml.Input(("batch", "length", 4)), ml.Input(("batch", "length"), "bool")
    layer = L.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True)
    y, weights = layer(x, key_padding_mask=padding)
    assert (y.shape, weights.shape) == (("batch", "length", 4), ("batch", "length", "length + 2"))
    arrays = np.random.default_rng(0).standard_normal((2, 3, 4)), np.eye(2, 3, dtype=bool)
    found = ml.Graph((x, padding), y).predict(*arrays)
    assert_close(found, layer(arrays[0], key_padding_mask=arrays[1])[0], 1e-6)


X = np.ones((2, 3, 4))


def attention_with(**inputs):
    return lambda: L.MultiheadAttention(4, 2)(X, **inputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.MultiheadAttention(6, 4), r"MultiheadAttention.*4 heads, found 6"),
        (lambda: L.TransformerEncoderLayer(6, 4), r"EncoderLayer.*d_model.*4 heads, found 6"),
        (lambda: L.TransformerEncoderLayer(4, 2, activation="up"), r"activation.*'up'"),
        (lambda: L.TransformerDecoderLayer(4, 2)(X, X[0]), r"DecoderLayer.*memory.*\(3, 4\)"),
        (attention_with(key=X[:1]), r"MultiheadAttention.*\(2, 3, 4\), \(1, 3, 4\)"),
        (attention_with(key_padding_mask=np.ones((2, 3), int)), r"booleans or floats, found int64"),
        (attention_with(key_padding_mask=X[0]), r"key_padding_mask of shape \(2, 3\).*\(3, 4\)"),
        (attention_with(attn_mask=X[:, :, :3]), r"\(3, 3\) or \(4, 3, 3\), found \(2, 3, 3\)"),
        (lambda: attend(X, X[..., :3], X), r"attention.*\(2, 3, 4\), \(2, 3, 3\)"),
        (lambda: attend(X, X, X, X), r"broadcasts to shape \(2, 3, 3\), found \(2, 3, 4\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ml.MindLayersError, match=message):
        call()
