"""Train a classifier on a CSV file. Stop it with Ctrl-C, and run it again to go on.

    python examples/train_csv.py table.csv [--epochs 30]

The file has a header, and its last column is the class. The others may hold numbers, categories,
dates and gaps.
"""

import argparse
import csv
import sys
from pathlib import Path

import mindlayers as ml
from mindlayers import layers as L

CHECKPOINT = Path("table-run.json")


def read_table(path: str) -> tuple[list[dict[str, str]], list[str]]:
    """Each row's cells by name, and each row's class."""
    rows, labels = [], []
    with open(path, newline="", encoding="utf-8-sig") as file:
        reader = csv.reader(file, skipinitialspace=True, strict=True)
        header = next(reader, [])
        if len(header) < 2 or len(set(header)) < len(header):
            sys.exit(f"{path}: expected distinct names of columns and a class, found {header}")
        for cells in filter(any, reader):
            if len(cells) != len(header):
                sys.exit(f"{path}, line {reader.line_num}: expected a cell for each of {header}")
            # The index column that pandas and R write has no name, and is no feature.
            rows.append({name: cell for name, cell in zip(header[:-1], cells) if name})
            labels.append(cells[-1].strip())
    return rows, labels


def new_trainer(rows: list[dict[str, str]], classes: int) -> ml.training.Trainer:
    ml.seed(0)
    columns = L.Columns.fit(rows)  # It is part of the model, so the saved file takes raw rows.
    hidden = [L.Linear(columns.out_features, 32), L.ReLU(), L.Dropout(0.1)]
    model = ml.Sequential([columns, *hidden, L.Linear(32, classes)])
    adam = ml.training.Adam(lr=0.01)
    return ml.training.Trainer(model, L.CrossEntropyLoss(), adam, metrics=["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()

    try:
        rows, labels = read_table(arguments.table)
        if CHECKPOINT.exists():
            trainer = ml.training.Trainer.load(CHECKPOINT)
            print(f"Resuming after {trainer.epoch} epochs")
        else:
            trainer = new_trainer(rows, len(set(labels)))
        # The epochs count from the start of the run, and the same fifth is always held out.
        history = trainer.fit(
            rows, labels, epochs=arguments.epochs, validation=0.2, checkpoint=CHECKPOINT
        )
    except (ml.MindLayersError, csv.Error, UnicodeError) as error:
        sys.exit(f"{arguments.table}: {error}")
    except KeyboardInterrupt:
        sys.exit(f"Stopped. Run this again to go on from {CHECKPOINT}")

    print(f"Held-out accuracy: {history[-1]['val_accuracy']:.1%}")
    trainer.model.save("table.json")
    print(f"Try: mindlayers predict table.json {arguments.table} --top 1")


if __name__ == "__main__":
    main()
