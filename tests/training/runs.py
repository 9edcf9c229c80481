"""Small runs that the tests share, also with the processes that they start."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T

ROOT = Path(__file__).parents[2]


def data(rows=43, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, 5)).astype(np.float32)
    return x, (x[:, 0] > 0).astype(np.int64) + (x[:, 1] > 0)


def network(statistics=True, dropout=True, seed=0):
    ml.seed(seed)
    middle = [L.BatchNorm1d(8)] * statistics + [L.Tanh()] + [L.Dropout(0.3)] * dropout
    return ml.Sequential([L.Linear(5, 8, use_bias=not statistics), *middle, L.Linear(8, 3)])


def trainer(optimizer=None, model=None, loss=None, **settings):
    schedule = T.WarmupSchedule(3, then=T.CosineSchedule(30))
    optimizer = optimizer or T.Adam(lr=0.05, schedule=schedule)
    settings = {"seed": 7, "metrics": ["accuracy"], **settings}
    return T.Trainer(model or network(), loss or L.CrossEntropyLoss(), optimizer, **settings)


def weights(model):
    return np.concatenate([p.numpy().astype(np.float64).ravel() for p in model.parameters()])


def environment():
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def in_new_process(code, folder):
    prelude = "from tests.training.runs import *\n"
    return subprocess.run(
        [sys.executable, "-c", prelude + code],
        cwd=folder,
        env=environment(),
        capture_output=True,
        text=True,
        timeout=120,
    )


def under_mpi(arguments, folder, ranks=2):
    """Run Python on this machine under mpiexec, which ends a job that hangs."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    launcher = shutil.which("mpiexec", path=search)
    if launcher is None:
        import pytest

        pytest.skip("mpiexec is not installed")
    return subprocess.run(
        [launcher, "-n", str(ranks), sys.executable, *arguments],
        cwd=folder,
        env=environment() | {"MPIEXEC_TIMEOUT": "240"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
