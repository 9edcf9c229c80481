"""Train a classifier on a folder of pictures. Stop it with Ctrl-C, and run it again to go on.

    python examples/train_images.py photos [--epochs 20]

It needs Pillow. Each class is a folder, as in photos/cat/1.jpg and photos/dog/1.png.
"""

import argparse
import sys
from pathlib import Path

import mindlayers as ml
from mindlayers import layers as L

CHECKPOINT = Path("pictures-run.json")


def new_trainer(class_count: int) -> ml.training.Trainer:
    ml.seed(0)
    stages = [
        ml.Sequential([L.Conv2d(a, b, 3, padding=1), L.BatchNorm2d(b), L.ReLU(), L.MaxPool2d(2)])
        for a, b in [(3, 8), (8, 16)]
    ]
    augment = ml.Sequential([L.RandomHorizontalFlip(), L.RandomCrop(32, padding=2)])
    model = ml.Sequential([augment, *stages, L.GlobalAvgPool(), L.Linear(16, class_count)])
    # Training, `model.classify` and `mindlayers predict` all prepare pictures in this way.
    model.metadata["preprocessing"] = {"size": [32, 32]}
    adam = ml.training.Adam(lr=0.01)
    return ml.training.Trainer(model, L.CrossEntropyLoss(), adam, metrics=["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    try:
        pictures = ml.training.ImageFolder(arguments.folder)
    except ml.FormatError as error:
        sys.exit(str(error))

    trainer = new_trainer(len(pictures.classes))
    if CHECKPOINT.exists():
        print(f"Resuming after {ml.training.Trainer.load(CHECKPOINT).epoch} epochs")
    try:
        history = trainer.fit(
            pictures,
            epochs=arguments.epochs,  # counted from the start of the run
            batch_size=16,
            validation=0.2,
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
