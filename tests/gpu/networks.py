"""Small networks that between them use every hand-written kernel, and a step to train them."""

import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._backends import current_backend

CLASSES = 5
TOKENS = 7


def convolutional():
    ml.seed(0)
    features = [L.ImgPadding(10, 10), L.Conv2d(2, 4, 3, use_bias=False), L.BatchNorm2d(4), L.ReLU()]
    pools = [L.MaxPool2d(2), L.AvgPool2d(2)]
    return ml.Sequential([*features, *pools, L.Dropout(0.25), L.Flatten(), L.Linear(16, CLASSES)])


def attending():
    ml.seed(0)
    ids = ml.Input(("batch", 6), "int64")
    x = L.LayerNorm(8)(L.Embedding(TOKENS, 8)(ids))
    x = L.GELU()(ops.scaled_dot_product_attention(x, x, x, is_causal=True))
    return ml.Graph(ids, L.Linear(48, CLASSES)(L.Flatten()(x)))


def resnet18():
    def conv_norm(x, channels, size, stride=1):
        conv = L.Conv2d(x.shape[1], channels, size, stride, size // 2, use_bias=False)
        return L.BatchNorm2d(channels)(conv(x))

    image = ml.Input(("batch", 3, 224, 224))
    x = L.MaxPool2d(3, 2, 1)(L.ReLU()(conv_norm(image, 64, 7, 2)))
    for channels in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = channels // x.shape[1]
        body = conv_norm(L.ReLU()(conv_norm(x, channels, 3, stride)), channels, 3)
        x = L.ReLU()(L.Add()(body, x if stride == 1 else conv_norm(x, channels, 1, stride)))
    return ml.Graph(image, L.Linear(512, 1000)(L.Flatten()(L.AdaptiveAvgPool2d(1)(x))))


def batch_for(network, seed=0, size=4):
    random = np.random.default_rng(seed)
    labels = random.integers(CLASSES, size=size)
    if network is attending:
        return random.integers(TOKENS, size=(size, 6)), labels
    return random.standard_normal((size, 2, 7, 6), np.float32), labels


def step(model, optimizer, x, y):
    with ml.Tape(training=True) as tape:
        loss = ops.cross_entropy(model(x), y)
    optimizer.step(tape.gradients(loss, model.parameters()))
    return loss


def weights(model):
    return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters()])


def assert_devices_agree():
    """A few steps and a prediction give the same on the card as on NumPy."""
    for network in convolutional, attending:
        results = []
        for device in "cpu", "cuda":
            with ml.use_device(device):
                model, optimizer = network(), ml.training.Adam(lr=0.01)
                for x, y in current_backend().prefetch(batch_for(network, n) for n in range(3)):
                    step(model, optimizer, x, y)
                predicted = model.predict(batch_for(network, 9)[0])
                results.append(np.concatenate([weights(model), predicted.ravel()]))
        np.testing.assert_allclose(*results, atol=2e-5)
