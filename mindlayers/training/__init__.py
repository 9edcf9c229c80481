"""Optimisers, schedules, the trainer, and checkpoints that resume bit for bit."""

import typing as _typing

from mindlayers._core import habits as _advice
from mindlayers.training._averaging import WeightAverage
from mindlayers.training._divergence import DivergedError
from mindlayers.training._dropout import keep_dropout
from mindlayers.training._lbfgs import LBFGS
from mindlayers.training._lora import add_lora, merge_lora
from mindlayers.training._mpi import rank
from mindlayers.training._optimizer import Group, Optimizer
from mindlayers.training._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop
from mindlayers.training._order import batches
from mindlayers.training._own_loops import load, save
from mindlayers.training._picture_folder import ImageFolder
from mindlayers.training._prediction import predict
from mindlayers.training._scaling import LossScale
from mindlayers.training._schedules import (
    CosineSchedule,
    PlateauSchedule,
    Schedule,
    StepSchedule,
    WarmupSchedule,
)
from mindlayers.training._trainer import Callback, Trainer

__all__ = [
    "LBFGS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Callback",
    "CosineSchedule",
    "DivergedError",
    "Group",
    "ImageFolder",
    "LossScale",
    "Optimizer",
    "PlateauSchedule",
    "RMSprop",
    "Schedule",
    "StepSchedule",
    "Trainer",
    "WarmupSchedule",
    "WeightAverage",
    "add_lora",
    "batches",
    "keep_dropout",
    "load",
    "merge_lora",
    "predict",
    "rank",
    "save",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _advice.missing(f"module {__name__!r}", name, _advice.IN_TRAINING)
