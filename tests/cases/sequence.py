"""Activations, norms, noise, embedding, losses, attention and recurrent layers."""

from functools import partial

import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats, integers, layer_case, op_case

ROWS, WIDE_ROWS = floats(3, 4), floats(3, 4, low=-7, high=7)
IMAGES = floats(2, 4, 3, 2)
SEQUENCES, MEMORY = floats(2, 3, 4), floats(2, 5, 4)
CHANCES = floats(3, 4, low=0.1, high=0.9)
LABELS = integers(4, 3)
LENGTHS = np.array([3, 2])
PADDING = np.array([[False, False, False], [False, False, True]])


def case(kind, *settings, inputs=(ROWS,), name="", options=None, **named):
    make = partial(kind, *settings, **named)
    return layer_case(kind.__name__ + name, make, *inputs, **(options or {}))


def mixing(kind, *settings, **named):
    """For a layer whose outputs do not each belong to one sample."""
    return case(kind, *settings, options={"batch_independent": False}, **named)


def running(channels):
    return {
        "weight": floats(channels, low=0.5, high=1.5),
        "bias": floats(channels),
        "running_mean": floats(channels, seed=1),
        "running_var": floats(channels, seed=2, low=0.5, high=1.5),
    }


def graph_case(name, function, *inputs):
    """A graph with a free batch axis."""

    def make():
        symbols = tuple(ml.Input(("batch", *x.shape[1:]), x.dtype) for x in inputs)
        return ml.Graph(symbols, function(*symbols))

    return layer_case(name, make, *inputs)


CASES = [
    *map(case, (L.ReLU, L.SELU, L.GELU, L.SiLU, L.Mish, L.Sigmoid, L.Tanh, L.Softmax)),
    *(case(kind, inputs=[WIDE_ROWS]) for kind in (L.ReLU6, L.Hardsigmoid, L.Hardswish)),
    case(L.LeakyReLU, 0.2),
    case(L.PReLU, 4),
    case(L.ELU, 0.7),
    case(L.GELU, "tanh", name="-tanh"),
    case(L.Softplus, 2.0),
    case(L.Hardtanh, -0.5, 1.25),
    case(L.LogSoftmax, 1, inputs=[IMAGES]),
    op_case("erf", ops.erf, ROWS),
    case(L.Dropout, 0.25),
    case(L.Dropout2d, 0.25, inputs=[IMAGES]),
    case(L.GaussianNoise, 0.1),
    case(L.Embedding, 5, 3, inputs=[integers(5, 2, 4)]),
    case(L.Embedding, 5, 3, -1, inputs=[integers(4, 2, 4)], name="-padding"),
    case(L.BatchNorm1d, 4, **running(4)),
    case(L.BatchNorm1d, 4, momentum=None, affine=False, inputs=[floats(2, 4, 3)], name="-even"),
    case(L.BatchNorm2d, 4, inputs=[IMAGES], **running(4)),
    mixing(L.BatchNorm2d, 4, track_running_stats=False, inputs=[IMAGES], name="-untracked"),
    case(L.BatchNorm3d, 2, inputs=[floats(2, 2, 2, 3, 2)], **running(2)),
    case(L.InstanceNorm2d, 4, inputs=[IMAGES]),
    case(L.InstanceNorm2d, 4, 1e-5, 0.1, True, True, inputs=[IMAGES], name="-tracked"),
    case(L.GroupNorm, 2, 4, inputs=[IMAGES], weight=floats(4), bias=floats(4, seed=1)),
    case(L.LayerNorm, 4, weight=floats(4), bias=floats(4, seed=1)),
    case(L.LayerNorm, (3, 2), elementwise_affine=False, inputs=[IMAGES], name="-plain"),
    case(L.RMSNorm, 4, weight=floats(4)),
    case(L.LocalResponseNorm, 3, 0.5, inputs=[IMAGES]),
    *(mixing(kind, inputs=[ROWS, CHANCES]) for kind in (L.MSELoss, L.L1Loss, L.HuberLoss)),
    mixing(L.BCELoss, [1, 2, 0.5, 1], inputs=[CHANCES, floats(3, 4, seed=1, low=0.1, high=0.9)]),
    mixing(L.BCEWithLogitsLoss, pos_weight=floats(4, low=1, high=2), inputs=[ROWS, CHANCES]),
    mixing(L.KLDivLoss, "batchmean", inputs=[ROWS, CHANCES]),
    mixing(L.NLLLoss, inputs=[ROWS, LABELS]),
    mixing(L.CrossEntropyLoss, inputs=[ROWS, LABELS]),
    mixing(L.CrossEntropyLoss, label_smoothing=0.1, inputs=[ROWS, CHANCES], name="-soft"),
    mixing(
        L.CrossEntropyLoss,
        *([1, 2, 0.5, 1], 3, "mean", 0.1),
        inputs=[IMAGES, integers(4, 2, 3, 2)],
        name="-weighted",
    ),
    mixing(L.RNN, 4, 3, inputs=[SEQUENCES]),
    mixing(L.GRU, 4, 3, 2, dropout=0.25, inputs=[SEQUENCES, floats(2, 2, 3)]),
    mixing(L.LSTM, 4, 3, bidirectional=True, inputs=[SEQUENCES]),
    graph_case(
        "GRU-lengths",
        lambda x, n: L.GRU(4, 3, bidirectional=True, linear_before_reset=False)(x, lengths=n)[0],
        SEQUENCES,
        LENGTHS,
    ),
    graph_case("LSTM-peepholes", lambda x: L.LSTM(4, 3, use_peepholes=True)(x)[0], SEQUENCES),
    case(L.MultiheadAttention, 4, 2, inputs=[SEQUENCES, MEMORY, floats(2, 5, 4, seed=1)]),
    graph_case(
        "MultiheadAttention-masked",
        lambda x, padding: L.MultiheadAttention(4, 2, 0.25)(
            x, key_padding_mask=padding, need_weights=False, is_causal=True
        )[0],
        SEQUENCES,
        PADDING,
    ),
    case(L.TransformerEncoderLayer, 4, 2, 6, activation="gelu", inputs=[SEQUENCES]),
    case(L.TransformerDecoderLayer, 4, 2, 6, norm_first=True, inputs=[SEQUENCES, MEMORY]),
]
