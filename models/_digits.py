"""The digits network and its data, for `mindlayers demo` and for the shipped model's recipe."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindlayers import layers, training
from mindlayers._core.random import seed
from mindlayers._errors import MindLayersError
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential

Split: TypeAlias = tuple[NDArray[Any], NDArray[Any]]

_EPOCHS, _BATCH_SIZE = 12, 32


def data() -> tuple[Split, Split]:
    """Images and labels for training, and those held out, which are every fifth."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise MindLayersError(
            "the digits come with scikit-learn: pip install 'mindlayers[demo]'"
        ) from error
    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    held_out = np.arange(len(labels)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def network() -> Layer:
    return Sequential(
        [
            layers.GroupNorm(1, 1, affine=False),  # any scale of pixel values then does
            layers.Conv2d(1, 16, 3, padding=1),
            layers.ReLU(),
            layers.Conv2d(16, 32, 3, padding=1, use_bias=False),
            layers.BatchNorm2d(32),
            layers.MaxPool2d(2),
            layers.ReLU(),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Linear(32 * 4 * 4, 10),
        ]
    )


def train(images: NDArray[Any], labels: NDArray[Any], progress: bool = True) -> Layer:
    seed(0)
    model = network()
    steps = _EPOCHS * -(-len(labels) // _BATCH_SIZE)
    optimizer = training.Adam(lr=5e-3, schedule=training.CosineSchedule(steps))
    trainer = training.Trainer(model, layers.CrossEntropyLoss(), optimizer, metrics=["accuracy"])
    trainer.fit(images, labels, epochs=_EPOCHS, batch_size=_BATCH_SIZE, progress=progress)
    model.metadata.update(
        input="images of shape (batch, 1, 8, 8), ink bright, with pixel values of any scale",
        preprocessing={"size": [8, 8], "channels": 1},
        output="logits",
        classes=list("0123456789"),
        data={
            "name": "Optical Recognition of Handwritten Digits, as in scikit-learn's load_digits",
            "credit": "E. Alpaydin and C. Kaynak, UCI Machine Learning Repository",
        },
    )
    return model
