"""Train a classifier on a CSV file. Stop it with Ctrl-C, and run it again to go on.

    python examples/train_csv.py table.csv [--epochs 30]

The file has a header. Its last column is the class, and the others are numbers.
"""

import argparse
import csv
import sys
from pathlib import Path

import numpy as np

import mindlayers as ml
from mindlayers import layers as L

CHECKPOINT = Path("table-run.json")


def read_table(path: str, columns: list[str] | None) -> tuple[list[str], np.ndarray, list[str]]:
    """The names of the columns, their numbers, and each row's class."""
    numbers, labels = [], []
    with open(path, newline="", encoding="utf-8-sig") as file:
        reader = csv.reader(file, skipinitialspace=True, strict=True)
        header = next(reader, [])
        # The index column that pandas and R write has no name, and is no feature.
        columns = columns or [name for name in header[:-1] if name]
        if not columns or any(header[:-1].count(name) != 1 for name in columns):
            sys.exit(f"{path}: expected each of {columns} once before the class, found {header}")
        try:
            for row in filter(any, reader):
                if len(row) != len(header) or not row[-1].strip():
                    raise ValueError(f"expected a cell for each of {header}, found {row}")
                numbers.append([float(row[header.index(name)]) for name in columns])
                labels.append(row[-1].strip())
        except (ValueError, csv.Error) as error:
            sys.exit(f"{path}: after reading line {reader.line_num}: {error}")
    return columns, np.array(numbers, np.float32), labels


def new_trainer(x: np.ndarray, columns: list[str], classes: list[str]) -> ml.training.Trainer:
    ml.seed(0)
    width = x.shape[1]
    network = ml.Sequential(
        [L.Linear(width, 32), L.ReLU(), L.Dropout(0.1), L.Linear(32, len(classes))]
    )
    # The scaling is part of the model, so the saved file takes the table's own numbers.
    row = ml.Input(("batch", width))
    spread = x.std(axis=0)
    model = ml.Graph(row, network((row - x.mean(axis=0)) / np.where(spread > 0, spread, 1)))
    # With these, `mindlayers predict` finds its columns by name, and names the class.
    model.metadata.update(columns=columns, classes=classes)
    adam = ml.training.Adam(lr=0.01)
    return ml.training.Trainer(model, L.CrossEntropyLoss(), adam, metrics=["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()

    # A resumed run finds its columns by name, in whatever order the file now has them.
    trainer = ml.training.Trainer.load(CHECKPOINT) if CHECKPOINT.exists() else None
    known = trainer.model.metadata if trainer else {}
    columns, x, labels = read_table(arguments.table, known.get("columns"))
    classes, y = np.unique(labels, return_inverse=True)
    held_out, used = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) // 5])

    if trainer is None:
        trainer = new_trainer(x[used], columns, classes.tolist())
    elif classes.tolist() != known["classes"]:
        sys.exit(f"{CHECKPOINT} is a run on the classes {known['classes']}; move it to start anew")
    else:
        print(f"Resuming after {len(trainer.history)} epochs")
    try:
        history = trainer.fit(
            x[used],
            y[used],
            epochs=arguments.epochs,  # counted from the start of the run
            batch_size=32,
            validation=(x[held_out], y[held_out]),
            checkpoint=CHECKPOINT,
        )
    except KeyboardInterrupt:
        sys.exit(f"Stopped. Run this again to go on from {CHECKPOINT}")

    print(f"Held-out accuracy: {history[-1]['val_accuracy']:.1%}")
    trainer.model.save("table.json")
    print(f"Try: mindlayers predict table.json {arguments.table} --top 1")


if __name__ == "__main__":
    main()
