"""Give the pretrained ResNet-18 a new head, and train that alone to tell three textures apart.

It needs huggingface_hub and scikit-image, whose three photographs are in the public domain (CC0).
Training patches come from the left half of each, and the held-out ones from the right.
"""

import numpy as np
from resnet18 import pretrained
from skimage import data

import mindlayers as ml
from mindlayers import layers as L

CLASSES = ["brick", "grass", "gravel"]
SIDE = 64


def patches(half: int, preprocessing: dict) -> tuple[np.ndarray, np.ndarray]:
    photos = np.stack([np.hsplit(getattr(data, name)(), 2)[half] for name in CLASSES])
    tiles = photos.reshape(len(CLASSES), photos.shape[1] // SIDE, SIDE, -1, SIDE).swapaxes(2, 3)
    grey = tiles.reshape(-1, 1, SIDE, SIDE) / 255
    mean, std = (np.reshape(preprocessing[key], (3, 1, 1)) for key in ("mean", "std"))
    return (grey - mean) / std, np.arange(len(CLASSES)).repeat(len(grey) // len(CLASSES))


def main() -> None:
    ml.seed(0)
    # Frozen batch norms keep their statistics in training.
    base = pretrained().freeze()
    model = base.replace(fc=L.Linear(512, len(CLASSES)))
    model.metadata["classes"] = CLASSES
    preprocessing = model.metadata["preprocessing"]
    preprocessing.update(size=[SIDE, SIDE], resize=SIDE)

    trainer = ml.training.Trainer(model, L.CrossEntropyLoss(), ml.training.Adam(lr=0.01))
    trainer.fit(*patches(0, preprocessing), epochs=5, batch_size=16)

    x, labels = patches(1, preprocessing)
    print(f"held-out accuracy: {np.mean(model.predict(x).argmax(1) == labels):.0%}")
    model.save("textures.json")
    print("saved textures.json")


if __name__ == "__main__":
    main()
