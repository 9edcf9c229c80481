"""The Fashion-MNIST network and its data, for the shipped model's recipe and the benchmarks."""

import gzip
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers import layers
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential

# Where Debian's package dataset-fashion-mnist puts the four files.
DEFAULT_FOLDER = "/usr/share/datasets/fashion-mnist"


def folder() -> Path:
    return Path(os.environ.get("FASHION_MNIST", DEFAULT_FOLDER))


def data(part: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The images, from 0 to 1, and the labels of "train" or "t10k"."""

    def read(name: str, header: int) -> NDArray[np.uint8]:
        content = gzip.decompress((folder() / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28)
    return images / np.float32(255), read("labels-idx1", 8).astype(np.int64)


def network() -> Layer:
    def stage(in_channels: int, out_channels: int) -> list[Layer]:
        return [
            layers.Conv2d(in_channels, out_channels, 3, padding=1, use_bias=False),
            layers.MaxPool2d(2),  # first, so that the rest works on a quarter of the values
            layers.BatchNorm2d(out_channels),
            layers.ReLU(),
        ]

    return Sequential(
        [
            layers.GroupNorm(1, 1, affine=False),  # any scale of pixel values then does
            *stage(1, 24),
            *stage(24, 48),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Linear(48 * 7 * 7, 64, use_bias=False),
            layers.BatchNorm1d(64),
            layers.ReLU(),
            layers.Linear(64, 10),
        ]
    )
