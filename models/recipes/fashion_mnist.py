"""Train the shipped Fashion-MNIST model, in a few minutes on one core.

    apt-get install dataset-fashion-mnist    # or set FASHION_MNIST to a folder with the four files
    python models/recipes/fashion_mnist.py models/fashion_mnist.json --checkpoint run.json

The test images are looked at once, after the last epoch.
"""

import argparse
from pathlib import Path

import mindlayers as ml
from mindlayers import layers, training
from mindlayers.models import _fashion_mnist

EPOCHS, BATCH_SIZE, WARMUP = 6, 128, 100
CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]


def new_trainer(rows: int) -> training.Trainer:
    ml.seed(0)
    steps = EPOCHS * -(-rows // BATCH_SIZE)
    schedule = training.WarmupSchedule(WARMUP, then=training.CosineSchedule(steps - WARMUP))
    optimizer = training.AdamW(lr=4e-3, weight_decay=0.05, schedule=schedule)
    loss = layers.CrossEntropyLoss(label_smoothing=0.05)
    return training.Trainer(_fashion_mnist.network(), loss, optimizer, metrics=["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", help="the model file to write")
    parser.add_argument("--checkpoint", type=Path, help="where to keep the run, and resume it from")
    arguments = parser.parse_args()
    images, labels = _fashion_mnist.data("train")
    trainer = new_trainer(len(labels))
    trainer.fit(
        images,
        labels,
        epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        checkpoint=arguments.checkpoint,
        resume=arguments.checkpoint is not None,
    )

    images, labels = _fashion_mnist.data("t10k")
    accuracy = trainer.evaluate(images, labels)["accuracy"]
    trainer.model.metadata.update(
        input="images of shape (batch, 1, 28, 28), background dark, with pixel values of any scale",
        preprocessing={"size": [28, 28], "channels": 1},
        output="logits",
        classes=CLASSES,
        accuracy=round(accuracy, 4),
        measured_on=f"the {len(labels):,} test images",
        recipe="models/recipes/fashion_mnist.py",
        data={
            "name": "Fashion-MNIST",
            "credit": "Han Xiao, Kashif Rasul and Roland Vollgraf; copyright 2017 Zalando SE",
            "license": "MIT",
            "source": "https://github.com/zalandoresearch/fashion-mnist",
        },
    )
    trainer.model.save(arguments.output, examples=(images[:2],))
    print(f"test accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
