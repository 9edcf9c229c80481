"""Train a classifier on a folder of pictures. Stop it with Ctrl-C, and run it again to go on.

    python examples/train_images.py photos [--epochs 20]

It needs Pillow. Each class is a folder, as in photos/cat/1.jpg and photos/dog/1.png.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import mindlayers as ml
from mindlayers import layers as L

CHECKPOINT = Path("pictures-run.json")
SIZE = 32, 32


class Pictures:
    """Read as each batch needs them, so the folder may be larger than memory."""

    def __init__(self, paths: np.ndarray) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> np.ndarray:
        with Image.open(self.paths[row]) as opened:
            upright = ImageOps.exif_transpose(opened).convert("RGB")
        picture = ImageOps.fit(upright, SIZE, Image.Resampling.BILINEAR)
        return np.asarray(picture, np.float32).transpose(2, 0, 1) / 255


def new_trainer(classes: list[str]) -> ml.training.Trainer:
    ml.seed(0)
    stages = [
        ml.Sequential([L.Conv2d(a, b, 3, padding=1), L.BatchNorm2d(b), L.ReLU(), L.MaxPool2d(2)])
        for a, b in [(3, 8), (8, 16)]
    ]
    model = ml.Sequential([*stages, L.GlobalAvgPool(), L.Linear(16, len(classes))])
    # With these, `mindlayers predict` prepares a picture as above, and names its class.
    model.metadata.update(classes=classes, preprocessing={"size": list(SIZE)})
    adam = ml.training.Adam(lr=0.01)
    return ml.training.Trainer(model, L.CrossEntropyLoss(), adam, metrics=["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    found = sorted(arguments.folder.glob("*/[!.]*"))
    paths = np.array([path for path in found if path.suffix.lower() in (".jpg", ".jpeg", ".png")])
    if len(paths) < 5:
        sys.exit(f"Expected at least 5 pictures such as {arguments.folder}/cat/1.jpg")
    classes, y = np.unique([path.parent.name for path in paths], return_inverse=True)
    held_out, used = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 5])

    trainer = new_trainer(classes.tolist())
    if CHECKPOINT.exists():
        print(f"Resuming after {ml.training.Trainer.load(CHECKPOINT).epoch} epochs")
    try:
        history = trainer.fit(
            Pictures(paths[used]),
            y[used],
            epochs=arguments.epochs,  # counted from the start of the run
            batch_size=16,
            validation=(Pictures(paths[held_out]), y[held_out]),
            checkpoint=CHECKPOINT,
            resume=True,
        )
    except KeyboardInterrupt:
        sys.exit(f"Stopped. Run this again to go on from {CHECKPOINT}")

    print(f"Held-out accuracy: {history[-1]['val_accuracy']:.1%}")
    trainer.model.save("pictures.json")
    print(f"Try: mindlayers predict pictures.json {arguments.folder} --top 1")


if __name__ == "__main__":
    main()
