"""Small Keras models that together use every supported class. They need only Keras, 2 or 3."""

import numpy as np

MODELS = {}
PADDINGS = "same", "valid"


def model(*, needs_torch=False, is_random=False):
    """Register a function from `keras` and its `layers` to a model."""

    def register(make):
        MODELS[make.__name__] = make
        make.needs_torch, make.is_random = needs_torch, is_random
        return make

    return register


def branches(keras, shape, *chains, dtype="float32"):
    """A model with an output for each layer, or list of layers, on the same input."""
    x = keras.Input(shape, dtype=dtype)
    outputs = []
    for chain in chains:
        y = x
        for layer in chain if isinstance(chain, list) else [chain]:
            y = layer(y)
        outputs += y if isinstance(y, list | tuple) else [y]
    return keras.Model(x, outputs)


def is_3(keras):
    return hasattr(keras, "ops")


@model()
def classifier(keras, K):
    return keras.Sequential(
        [
            keras.Input((9, 8, 3)),
            K.Rescaling(0.5, -1),
            K.Conv2D(4, 3, padding="same", activation="relu", name="conv"),
            K.BatchNormalization(momentum=0.6, name="norm"),
            K.MaxPooling2D(name="pool"),
            K.Flatten(),
            K.Dense(5, activation="tanh", name="hidden", trainable=False),
            K.BatchNormalization(momentum=0.3, scale=False),
            K.Dense(3, activation="softmax", name="head"),
        ]
    )


@model()
def convolutions(keras, K):
    return branches(
        keras,
        (None, None, 4),
        K.Conv2D(6, (2, 3), 2, "same", activation="softmax"),
        K.Conv2D(2, 3, dilation_rate=2, padding="same", use_bias=False),
        K.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
        K.SeparableConv2D(3, (3, 2), depth_multiplier=2, activation="elu"),
        *(K.Conv2DTranspose(2, k, s, p) for k, s in ((3, 2), (2, 3), (4, 2)) for p in PADDINGS),
        K.Conv2DTranspose(2, 3, 2, "same", output_padding=1),
        K.Conv2DTranspose(2, 3, 3, "valid", output_padding=1),
        K.MaxPooling2D(3, 2, "same"),
        K.AveragePooling2D((3, 2), 2, "same"),
        K.AveragePooling2D(2),
        K.GlobalAveragePooling2D(keepdims=True),
        K.GlobalMaxPooling2D(),
        [K.ZeroPadding2D(((1, 2), (0, 3))), K.Cropping2D(((0, 1), (2, 0))), K.Dense(2)],
        K.UpSampling2D((2, 3)),
        K.UpSampling2D((3, 2), interpolation="bilinear"),
    )


@model(needs_torch=True)  # TensorFlow cannot train these on a CPU
def groups_and_channels_first(keras, K):
    first = {"data_format": "channels_first"}
    return branches(
        keras,
        (4, 6, 4),
        K.Conv2D(6, 3, groups=2),
        K.Conv2DTranspose(2, 3, dilation_rate=2, padding="same"),
        [K.Conv2D(3, 2, **first), K.BatchNormalization(axis=1), K.Flatten(**first)],
        [K.ZeroPadding2D(1, **first), K.MaxPooling2D(**first), K.Conv2D(2, 2)],
        [K.UpSampling2D(2, **first), K.GlobalAveragePooling2D(**first)],
        K.BatchNormalization(axis=2),
    )


@model()
def one_axis(keras, K):
    return branches(
        keras,
        (7, 3),
        K.Conv1D(2, 3, padding="causal", dilation_rate=2),
        K.Conv1D(2, 4, 2, "same"),
        K.SeparableConv1D(2, 3),
        K.DepthwiseConv1D(2, depth_multiplier=2),
        K.Conv1DTranspose(2, 3, 2, "same"),
        [K.ZeroPadding1D((1, 2)), K.MaxPooling1D(), K.UpSampling1D(3), K.Cropping1D((2, 1))],
        [K.AveragePooling1D(3, 2, "same"), K.Permute((2, 1)), K.Reshape((-1, 2))],
        [K.GlobalMaxPooling1D(), K.RepeatVector(2)],
        K.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="d", activation="relu"),
    )


@model()
def three_axes(keras, K):
    return branches(
        keras,
        (4, 5, 3, 2),
        [K.Conv3D(2, 2, padding="same"), K.BatchNormalization(momentum=0.5), K.MaxPooling3D()],
        [K.Conv3DTranspose(2, 2, 2), K.AveragePooling3D(3), K.GlobalAveragePooling3D()],
        [K.ZeroPadding3D((1, 0, 2)), K.Cropping3D(1), K.UpSampling3D((1, 2, 1))],
    )


@model()
def activations(keras, K):
    names = "linear relu elu selu gelu swish mish sigmoid tanh softplus softsign hard_sigmoid"
    names += " exponential softmax"
    if is_3(keras):
        names += " relu6 leaky_relu celu hard_silu hard_tanh log_sigmoid tanh_shrink hard_shrink"
        names += " soft_shrink squareplus sparse_sigmoid sparse_plus log_softmax glu"
    return branches(
        keras,
        (3, 2, 4),
        *map(K.Activation, names.split()),
        *(K.ReLU(), K.ReLU(6), K.ReLU(0.5), K.ReLU(negative_slope=0.1), K.ReLU(1.0, 0.2, 0.3)),
        *(K.LeakyReLU(), K.ELU(0.5), K.Softmax(1), K.Softmax((1, 2))),
        *(K.PReLU(), K.PReLU(shared_axes=(1, 2)), K.PReLU(shared_axes=(3,))),
        [K.Conv2D(3, 1), K.Softmax(2)],
    )


@model()
def norms(keras, K):
    adapted = K.Normalization()
    adapted.adapt(np.arange(96, dtype="float32").reshape(4, 3, 2, 4) % 7)
    return branches(
        keras,
        (3, 2, 4),
        *(K.LayerNormalization(), K.LayerNormalization((1, 3), scale=False)),
        *(K.LayerNormalization(center=False), K.BatchNormalization(center=False, scale=False)),
        *(K.GroupNormalization(2), K.GroupNormalization(-1, scale=False), K.UnitNormalization()),
        K.BatchNormalization(trainable=False),
        adapted,
        K.Normalization(mean=[1, 2, 3], variance=[4, 5, 6], axis=1, invert=True),
        K.Normalization(mean=1, variance=2, axis=None),
        *([K.RMSNormalization()] if is_3(keras) else []),
    )


@model()
def preprocessing(keras, K):
    return branches(
        keras,
        (7, 10, 3),
        K.Rescaling([1.0, 2.0, 3.0], 0.5),
        *(K.Resizing(4, 13), K.Resizing(5, 5, crop_to_aspect_ratio=True)),
        *(K.CenterCrop(4, 5), K.CenterCrop(9, 9)),
    )


@model()
def encodings(keras, K):
    return branches(
        keras,
        (4,),
        *(K.CategoryEncoding(5, mode) for mode in ("multi_hot", "count")),
        [K.Discretization([0.5, 2.0, 3.5]), K.Embedding(4, 2)],
        dtype="int32",
    )


@model()
def merging(keras, K):
    a, b, c = keras.Input((3, 4), name="a"), keras.Input((3, 4), name="b"), keras.Input((4,))
    moved = K.Conv1D(4, 1)(a)
    kinds = K.Add, K.Subtract, K.Multiply, K.Average, K.Maximum, K.Minimum
    outputs = [kind()(pair) for kind in kinds for pair in ([moved, b], [c, moved])]
    outputs += [K.Concatenate(axis)([moved, b]) for axis in (1, -1)]
    outputs += [K.Dot((1, 1))([a, b]), K.Dot(-1, normalize=True)([a, c]), K.Dot(1)([c, c])]
    return keras.Model([a, b, c], outputs)


@model()
def operations(keras, K):
    x = keras.Input((5, 4))
    y = K.Conv1D(4, 1)(x)
    outputs = [(y + 3) * x / 2, 1 - y, y[:, 0], y[:, :, 1:3], -(y**2), y * np.float32([1, 2, 3, 4])]
    if is_3(keras):
        o = keras.ops
        outputs += [o.mean(y, axis=1), o.concatenate([x, y], -1), o.reshape(y, (-1, 20))]
        outputs += [o.matmul(y, o.transpose(x, (0, 2, 1))), o.relu(y), o.split(y, 2, 2)[1]]
        outputs += [o.expand_dims(o.clip(y, -0.5, 0.5), 1), o.softmax(y, 1), o.gelu(y)]
        outputs += [o.einsum("btf,bsf->bts", x, y), o.where(x > 0, y, 0.0), o.stack([x, y], 1)]
    else:
        import tensorflow as tf

        outputs += [tf.reduce_mean(y, 1), tf.concat([x, y], -1), tf.reshape(y, (-1, 20))]
        outputs += [tf.matmul(y, x, transpose_b=True), tf.nn.relu(y), tf.split(y, [1, -1], 2)[1]]
        outputs += [tf.expand_dims(tf.clip_by_value(y, -0.5, 0.5), 1), tf.nn.softmax(y, 1)]
        outputs += [tf.transpose(y, (0, 2, 1)), tf.nn.gelu(y), tf.stack([x, y], 1)]
    return keras.Model(x, outputs)


@model()
def nested_and_shared(keras, K):
    x = keras.Input((4,))
    base = keras.Model(x, K.Dense(4)(K.BatchNormalization()(K.Dense(3)(x))), name="base")
    base.layers[1].trainable = False
    frozen = keras.Sequential([keras.Input((4,)), K.BatchNormalization(), K.Dense(4)], name="cold")
    frozen.trainable = False
    shared = K.Dense(4, activation="relu", name="shared")
    shared(x)  # a call that belongs to no model
    pair = keras.Model(x, [base(x), K.Dense(2)(x)], name="pair")
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    tower = keras.Sequential([K.Dense(4), K.Activation("tanh")], name="tower")
    first, second = pair(shared(shared(left)))
    outputs = {"z": K.Add()([tower(first), tower(frozen(right))]), "a": second}
    return keras.Model({"right": right, "left": left}, outputs)


@model()
def shared_between_models(keras, K):
    shared, x, y = K.Dense(3, name="shared"), keras.Input((3,)), keras.Input((3,))
    other, z = K.Dense(3, name="other"), keras.Input((3,))
    inner = keras.Model(x, other(K.Dense(3)(shared(x))))
    last = keras.Model(z, K.Dense(3)(other(K.Dense(3)(z))))
    return keras.Model(y, last(K.Dense(3)(shared(inner(y)))))


@model()
def fine_tuning(keras, K):
    x, y = keras.Input((4,)), keras.Input((4,))
    base = keras.Model(x, K.Dropout(0.5)(K.BatchNormalization()(K.Dense(3)(x))))
    return keras.Model(y, K.Dense(2)(base(y, training=False)))


@model()
def recurrent(keras, K):
    both = {"return_sequences": True, "return_state": True}
    return branches(
        keras,
        (None, 3),
        *(K.SimpleRNN(2, "relu"), K.LSTM(2, **both), K.GRU(2, **both)),
        K.GRU(2, reset_after=False, go_backwards=True, return_sequences=True),
        K.LSTM(2, "softsign", "sigmoid" if is_3(keras) else "hard_sigmoid", use_bias=False),
        K.RNN(K.GRUCell(2)),
        K.Bidirectional(K.GRU(2), "ave"),
        K.Bidirectional(K.LSTM(2, **both), None),
        K.Bidirectional(K.LSTM(2), "mul", backward_layer=K.GRU(2, go_backwards=True)),
    )


@model()
def masks(keras, K):
    ids = keras.Input((6,), name="ids")
    x = K.Dense(3)(K.Embedding(5, 3, mask_zero=True)(ids))
    steps = K.LSTM(3, return_sequences=True)(x)
    _, *state = K.LSTM(2, return_state=True, go_backwards=True)(x)
    shifted = K.Cropping1D((1, 0))(K.ZeroPadding1D((0, 1))(K.Reshape((6, 1))(ids)))
    other = K.Dense(3)(K.Masking()(shifted))
    nested = keras.Sequential([K.Embedding(5, 2, mask_zero=True), K.Activation("tanh")])
    outputs = [
        steps,
        K.LSTM(2, return_sequences=True)(steps, initial_state=state),
        K.GRU(2, go_backwards=True, return_sequences=True)(x),
        K.Bidirectional(K.GRU(2, return_sequences=True))(x),
        K.Bidirectional(K.SimpleRNN(2), "sum")(x),
        K.GlobalAveragePooling1D()(K.BatchNormalization(momentum=0.5)(x)),
        K.GlobalAveragePooling1D()(K.TimeDistributed(K.Dense(2))(steps)),
        K.GlobalAveragePooling1D()(K.Conv1D(2, 1)(x)),
        K.GlobalMaxPooling1D()(x),
        K.GRU(2)(K.Bidirectional(K.LSTM(2, return_sequences=True))(steps)),
        K.Bidirectional(K.GRU(2))(x, initial_state=state),
        *(K.GRU(2)(kind()([x, other])) for kind in (K.Add, K.Concatenate)),
        *(kind()([x, other]) for kind in (K.Multiply, K.Maximum)),
        K.GRU(2)(K.Concatenate(1)([x, other])),
        K.GRU(2)(nested(ids)),
        keras.Sequential([K.LayerNormalization(), K.GRU(2)])(x),
    ]
    return keras.Model(ids, outputs)


@model()
def unusual_cells(keras, K):
    ids, clips = keras.Input((6,), name="ids"), keras.Input((3, 4, 5, 2))
    x = K.Embedding(5, 3, mask_zero=True)(ids)
    both = {"return_sequences": True, "return_state": True}
    outputs = [
        *K.LSTM(2, "selu", "hard_sigmoid", **both)(x),
        K.GRU(2, "gelu", go_backwards=True)(x),
        K.GRU(2, "swish", reset_after=False)(x),
        K.Bidirectional(K.SimpleRNN(2, "mish", return_sequences=True))(x),
        *K.ConvLSTM2D(2, (3, 2), strides=2, padding="same", **both)(clips),
        K.Bidirectional(K.ConvLSTM2D(2, 2))(clips),
        K.ConvLSTM1D(2, 2, use_bias=False)(K.Reshape((3, 4, 10))(clips)),
    ]
    return keras.Model([ids, clips], outputs)


@model()
def time_distributed(keras, K):
    inner = keras.Sequential([K.Conv1D(2, 2), K.Flatten(), K.Dense(2)])
    chains = K.TimeDistributed(inner), K.TimeDistributed(K.Dense(2, "relu"))
    return branches(keras, (3, 4, 2), *chains, K.TimeDistributed(K.LSTM(2)))


@model()
def attention(keras, K):
    x, y, grid = keras.Input((5, 4)), keras.Input((3, 6)), keras.Input((2, 3, 4))
    z = K.Dense(4)(y)
    outputs = [
        K.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
        *K.MultiHeadAttention(2, 3, 2, output_shape=(2, 3))(x, y, z, return_attention_scores=True),
        K.MultiHeadAttention(2, 2, use_bias=False)(query=x, value=y),
        K.MultiHeadAttention(2, 2)(grid, grid),
        *K.MultiHeadAttention(2, 2, attention_axes=1)(grid, grid, return_attention_scores=True),
        K.Attention(use_scale=True)([x, y, z]),
        K.Attention(use_scale=True, score_mode="concat")([x, x], use_causal_mask=True),
        *K.AdditiveAttention()([x, z], return_attention_scores=True),
    ]
    if is_3(keras):
        outputs.append(K.GroupQueryAttention(2, 4, 2, use_gate=True, sliding_window=2)(x, x))
    return keras.Model([x, y, grid], outputs)


@model()
def masked_attention(keras, K):
    ids = keras.Input((6,), name="ids", dtype="int32")
    x, y, z, w = (K.Embedding(5, 4, mask_zero=True)(ids) for _ in range(4))
    outputs = [
        K.GlobalAveragePooling1D()(K.MultiHeadAttention(2, 3)(x, x)),
        *K.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True, return_attention_scores=True),
        *K.MultiHeadAttention(2, 3)(y, y, use_causal_mask=True, return_attention_scores=True),
        K.Attention()([z, z]),
        K.GRU(2)(
            K.LayerNormalization()(K.Add()([w, K.MultiHeadAttention(1, 2)(K.Conv1D(4, 1)(z), w)]))
        ),
    ]
    return keras.Model(ids, outputs)


@model(is_random=True)
def noise(keras, K):
    return branches(
        keras,
        (3, 4),
        *(K.Dropout(0.3), K.GaussianNoise(0.5), K.GaussianDropout(0.2), K.AlphaDropout(0.2)),
        [K.Dropout(0.4, noise_shape=(None, 1, 4)), K.GlobalAveragePooling1D()],
        [K.SpatialDropout1D(0.4), K.GlobalAveragePooling1D()],
        *(kind(3, dropout=0.4) for kind in (K.SimpleRNN, K.LSTM, K.GRU)),
        *(kind(3, dropout=0.2, recurrent_dropout=0.5) for kind in (K.SimpleRNN, K.LSTM, K.GRU)),
    )


@model(is_random=True)
def augmentation(keras, K):
    return branches(
        keras,
        (4, 6, 1),
        *map(K.RandomFlip, ("horizontal", "vertical", "horizontal_and_vertical")),
        K.RandomRotation((0.05, 0.2)),
        K.RandomZoom((-0.4, 0.1), fill_mode="nearest"),
        K.RandomZoom(0.3, (0.2, 0.6), fill_mode="constant", fill_value=1.0),
        K.RandomTranslation((0.1, 0.4), 0.2, interpolation="nearest"),
        K.RandomBrightness(0.002),
        K.RandomContrast(0.5),
    )
