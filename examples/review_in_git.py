"""Put a checkpoint in git, train further, and let `git diff` say what changed.

    python examples/review_in_git.py

It needs git, and works in a temporary repository. In your own, repeat the two lines that set the
driver up.
"""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import mindlayers as ml
from mindlayers import layers as L


def git(*words: str) -> None:
    subprocess.run(["git", "--no-pager", *words], check=True)


def main() -> None:
    ml.seed(0)
    x = np.random.default_rng(0).normal(size=(128, 4))
    y = (x.sum(axis=1) > 0).astype(int)
    model = ml.Sequential({"body": L.Linear(4, 8), "relu": L.ReLU(), "head": L.Linear(8, 2)})
    trainer = ml.training.Trainer(model, L.CrossEntropyLoss(), ml.training.Adam(lr=0.01))

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        git("init", "--quiet")
        git("config", "diff.mindlayers.command", "mindlayers diff --git")
        Path(".gitattributes").write_text("run.json diff=mindlayers\n")

        trainer.fit(x, y, epochs=2, batch_size=32, checkpoint="run.json")
        git("add", ".")

        model["body"].freeze()
        trainer.optimizer.lr = 0.001
        trainer.fit(x, y, epochs=4, checkpoint="run.json")
        git("diff")


if __name__ == "__main__":
    main()
