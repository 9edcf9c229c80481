"""Checkpoints for a training loop that the user writes."""

from functools import partial

from mindlayers._core import random
from mindlayers._layer.layer import Layer
from mindlayers.training._checkpoints import SECTION, File, read_run, write_run
from mindlayers.training._configured import Record, checked_argument, checked_record
from mindlayers.training._lineage import Lineage, Mark
from mindlayers.training._optimizer import Optimizer
from mindlayers.training._setup import Seed
from mindlayers.training._trainer import Trainer

_RANDOM = {"seed": Seed, "weights_drawn": Seed, "step": Seed}


def save(
    path: File,
    model: Layer,
    optimizer: Optimizer,
    *,
    durable: bool = True,
    overwrite: bool = False,
) -> None:
    """Write the checkpoint of a loop of your own, atomically: model, optimiser and random state.

    A file that holds anything but an earlier state of this run is refused, unless `overwrite` is
    true. `durable=False` skips fsync.
    """
    checked_argument("model", model, Layer)
    checked_argument("optimizer", optimizer, Optimizer)
    state = {name: getattr(random.state, name) for name in _RANDOM}
    write = partial(write_run, model=model, optimizer=optimizer, run={"random": state})
    if not checked_argument("overwrite", overwrite, bool):
        now, hint = Mark(optimizer._origin, optimizer.steps, None), "continue it with training.load"
        optimizer._lineage.check(path, now, partial(write, durable=False), hint)
    write(path, durable=durable)
    optimizer._lineage.note(path)


def load(path: File, verify: bool = True) -> tuple[Layer, Optimizer]:
    """The model and the optimiser of a checkpoint. The process's random state is restored too."""

    def finish(
        model: Layer, optimizer: Optimizer, section: Record, lineage: Lineage
    ) -> tuple[Layer, Optimizer]:
        if "trainer" in section:  # `save` may not replace this file, as it would drop the history
            trainer = Trainer._from_section(model, optimizer, section, lineage)
            state = {"seed": trainer.seed, "weights_drawn": 0, "step": trainer.step}
        else:
            state = checked_record(section["random"], _RANDOM, f"{SECTION}.random")
            optimizer._lineage.headers = lineage.headers
        with random._lock:
            vars(random.state).update(state)
        return model, optimizer

    return read_run(path, verify, finish)
