"""Checkpoints for a training loop that the user writes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from mindlayers._core import random
from mindlayers._errors import FormatError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._tree import leaves, map_leaves
from mindlayers.serialization.fields import Count, checked_argument
from mindlayers.training._averaging import WeightAverage
from mindlayers.training._checkpoints import SECTION, File, read_run, write_run
from mindlayers.training._configured import Configured, Record, checked_record
from mindlayers.training._lineage import Lineage, Mark
from mindlayers.training._optimizer import Optimizer
from mindlayers.training._setup import Seed
from mindlayers.training._trainer import Trainer

_Follower: TypeAlias = Optimizer | WeightAverage

_RANDOM = {"seed": Seed, "weights_drawn": Seed, "step": Seed}
# "places" is the container of the optimisers, with 0 for the first and numbers from 1 for "others".
_SEVERAL = {"models": Any, "places": Any, "others": list[Any]}


def save(
    path: File,
    model: Layer | Sequence[Layer] | Mapping[str, Layer],
    optimizer: Optimizer | Sequence[_Follower] | Mapping[str, _Follower],
    *,
    durable: bool = True,
    overwrite: bool = False,
) -> None:
    """Save the model, the optimiser and the random state of your own training loop, atomically.

    Give several models or optimisers as a list, a tuple or a dict. A `WeightAverage` may be among
    the optimisers. `mindlayers.load` reads the first model from such a file.

    A file that holds anything but an earlier state of this run is refused, unless `overwrite` is
    true. `durable=False` does not wait for the disk.
    """
    models = _checked("model", model, Layer)
    followers = _checked("optimizer", optimizer, _Follower)
    first = next((one for one in leaves(followers) if isinstance(one, Optimizer)), None)
    if first is None:
        raise SettingError("optimizer: expected at least one optimiser, found only averages")
    run: Record = {"random": {name: getattr(random.state, name) for name in _RANDOM}}
    if not isinstance(model, Layer) or optimizer is not first:
        distinct = list(dict.fromkeys([first, *leaves(followers)]))
        places, others = map_leaves(distinct.index, followers), distinct[1:]
        run["several"] = {
            "models": models,
            "places": places,
            "others": [o._record() for o in others],
        }
    write = partial(write_run, model=next(leaves(models)), optimizer=first, run=run)
    if not checked_argument("overwrite", overwrite, bool):
        now, hint = Mark(first._origin, first.steps, None), "continue it with training.load"
        first._lineage.check(path, now, partial(write, durable=False), hint)
    write(path, durable=durable)
    first._lineage.note(path)


def _checked(name: str, given: Any, kind: Any) -> Any:
    """One object of this kind, or a list, tuple or dict of at least one."""
    given = dict(given) if isinstance(given, Mapping) else given
    if not [checked_argument(name, one, kind) for one in leaves(given)]:
        raise SettingError(f"{name}: expected at least one, found none")
    return given


def load(path: File, verify: bool = True) -> tuple[Layer | Any, Optimizer | Any]:
    """Read a checkpoint, give its `(model, optimizer)`, and restore the process's random state.

    If `save` was given a list, tuple or dict of models or optimisers, they come back that way.
    """

    def finish(
        model: Layer, optimizer: Optimizer, section: Record, lineage: Lineage
    ) -> tuple[Any, Any]:
        if "trainer" in section:  # `save` may not replace this file, as it would drop the history
            trainer = Trainer._from_section(model, optimizer, section, lineage)
            state = {"seed": trainer.seed, "weights_drawn": 0, "step": trainer.step}
        else:
            state = checked_record(section["random"], _RANDOM, f"{SECTION}.random")
            optimizer._lineage.headers = lineage.headers
        found = _several(section["several"], optimizer) if "several" in section else None
        with random._lock:
            vars(random.state).update(state)
        return found or (model, optimizer)

    return read_run(path, verify, finish)


def _several(record: Any, first: Optimizer) -> tuple[Any, Any]:
    """The models and the optimisers of a record, which may come from any file."""
    place = f"{SECTION}.several"
    found = checked_record(record, _SEVERAL, place)
    followers: list[Configured] = [first]
    for number, other in enumerate(found["others"]):
        followers.append(Configured._from_record(other, f"{place}.others.{number}"))
    try:
        numbers = _checked("places", found["places"], Count)
        if max(leaves(numbers)) >= len(followers):
            raise SettingError(f"places: expected numbers below {len(followers)}")
        optimizers = _checked("others", map_leaves(followers.__getitem__, numbers), _Follower)
        return _checked("models", found["models"], Layer), optimizers
    except SettingError as error:
        raise FormatError(f"{place}.{error}") from None
