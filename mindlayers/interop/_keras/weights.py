"""Finds each layer's weights. Neither container names them reliably, so both go by order."""

import re
from collections import Counter, defaultdict
from typing import TypeAlias

import numpy as np

from mindlayers._errors import SettingError, printable
from mindlayers.interop._keras.config import Spec
from mindlayers.interop._keras.files import KerasFile
from mindlayers.interop._keras.site import Rule

Slot: TypeAlias = tuple[Spec, str]  # a layer, and the name of one of its weights

_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")
_TELLING_NAMES = ("bias", "gamma", "beta", *_STATISTICS)
# What releases have called the list of a model's layers, without its leading underscore.
_LAYER_LISTS = ("layer_checkpoint_dependencies", "self_tracked_trackables")


def assign_weights(model: Spec, rules: dict[Spec, Rule], file: KerasFile) -> None:
    """Fill in each layer's `arrays`, or its `original` if another model holds the same layer."""
    first: dict[tuple[int, str], Spec] = {}
    for spec in rules:
        if spec.shared_id is not None:
            original = first.setdefault((spec.shared_id, spec.name), spec)
            if original is not spec:
                _share(spec, original)
    if file.is_zip:
        folders = _Folders(rules, file)
        folders.assign(model, "")
        folders.check_all_are_used()
    else:
        _assign_lists(model, rules, file)
        _share_namesakes(model)


def _share(spec: Spec, original: Spec) -> None:
    for twin, inner in zip(spec.walk(), original.walk(), strict=True):
        twin.original = inner.original or inner


def _roles(spec: Spec, rules: dict[Spec, Rule]) -> list[str]:
    listing = rules[spec].weights
    return listing(spec.config) if listing else []


def _miscounted(spec: Spec, expected: int, found: int) -> SettingError:
    return SettingError(
        f"expected {expected} for the {spec.class_name} {spec.name!r}, found {found}. "
        "If it is a custom layer of that name, pass a replacement for it"
    )


class _Folders:
    """A `.keras` file has a folder for each layer, named by its class and numbered in order."""

    def __init__(self, rules: dict[Spec, Rule], file: KerasFile) -> None:
        self._rules, self._file = rules, file
        self._seen: list[Spec] = []
        self._used: set[str] = set()
        # Keras 2.12 and 2.13 go through a list that has each layer with weights twice.
        self._counts_twice = file.version < (2, 14) and any(
            _LAYER_LISTS[0] in path for path in file.weights.datasets
        )
        numbered: dict[str, dict[int, str]] = defaultdict(dict)
        for path in file.weights.datasets:
            # Keras 2 on Windows wrote backslashes, and private attributes come and go.
            steps = [step.lstrip("_") for step in re.split(r"[/\\]", path)]
            steps = ["layers" if step in _LAYER_LISTS else step for step in steps]
            is_weight = steps[-2:-1] == ["vars"] and steps[-1].isdecimal()
            if is_weight and not {"seed_generator", "metrics"} & set(steps):
                numbered["".join(f"{step}/" for step in steps[:-2])][int(steps[-1])] = path
        self._paths = {key: [found[n] for n in sorted(found)] for key, found in numbered.items()}

    def assign(self, spec: Spec, folder: str) -> None:
        if spec.original is not None:
            return
        keys = [key for key in self._paths if key.startswith(folder)]
        inside = [path for key in keys for path in self._paths[key]]
        if not inside and (twin := self._earlier_twin(spec)):
            _share(spec, twin)  # Keras writes a layer's weights only where it first meets it.
            return
        self._seen.append(spec)
        if self._rules[spec].is_replacement or not spec.inner:
            self._used.update(keys)
        if self._rules[spec].is_replacement:
            spec.arrays = {path: self._file.weights.array(path) for path in inside}
            return
        roles = _roles(spec, self._rules)
        found = len(self._paths.get(folder, ())) if spec.inner else len(inside)
        if found != len(roles):
            raise _miscounted(spec, len(roles), found)
        taken: Counter[str] = Counter()
        for role in roles:
            key = folder + role[: role.rfind("/") + 1]
            spec.arrays[role] = self._file.weights.array(self._paths[key][taken[key]])
            taken[key] += 1
        if spec.is_model:
            self._assign_layers(spec, folder)
        else:
            for key, inner in spec.inner.items():
                self.assign(inner, f"{folder}{key}/")

    def _assign_layers(self, model: Spec, folder: str) -> None:
        counts: Counter[str] = Counter()
        layers = [spec for spec in model.inner.values() if not spec.kind.startswith("keras.ops.")]
        # Later releases of Keras 2 give no number to a layer that they have met before.
        skips_shared = self._file.version < (3, 0) and not self._counts_twice
        for position, spec in enumerate(layers):
            name = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W", "", spec.class_name))
            name = re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower().lstrip("_")
            if skips_shared and spec.original is None and (twin := self._earlier_twin(spec)):
                alike = [s for s in layers[position:] if s.class_name == spec.class_name]
                if sum(map(self._has_weights, alike)) > self._left(folder, name, counts[name]):
                    _share(spec, twin)
            number = f"_{counts[name]}" if counts[name] else ""
            self.assign(spec, f"{folder}layers/{name}{number}/")
            if self._counts_twice:
                counts[name] += 1 + any((s.original or s).arrays for s in spec.walk())
            else:
                counts[name] += not skips_shared or spec.original is None

    def _has_weights(self, spec: Spec) -> bool:
        rules = [(s, self._rules[s]) for s in spec.walk() if s in self._rules]
        return any(rule.weights is None or rule.weights(s.config) for s, rule in rules)

    def _left(self, folder: str, name: str, first: int) -> int:
        """How many folders of this class hold weights, from the one numbered `first`."""
        pattern = re.compile(rf"{re.escape(folder)}layers/{name}(?:_(\d+))?/")
        numbers = {int(found[1] or 0) for found in map(pattern.match, self._paths) if found}
        return sum(number >= first for number in numbers)

    def check_all_are_used(self) -> None:
        for key in self._paths:
            if key.startswith("layers/") and key not in self._used:
                raise SettingError(f"no layer has the weights in {key!r}")

    def _earlier_twin(self, spec: Spec) -> Spec | None:
        twins = (s for s in self._seen if (s.name, s.kind) == (spec.name, spec.kind))
        return next((s for s in twins if any(inner.arrays for inner in s.walk())), None)


def _assign_lists(model: Spec, rules: dict[Spec, Rule], file: KerasFile) -> None:
    """An `.h5` file has one list for each outermost layer, with the trainable weights first."""
    hdf5 = file.weights
    groups = {printable(name): name for name in hdf5.names("model_weights", "layer_names")}
    if own := hdf5.names("model_weights/top_level_model_weights", "weight_names"):
        raise _miscounted(model, 0, len(own))
    for spec in model.inner.values():
        group = f"model_weights/{groups.get(spec.name)}"
        names = hdf5.names(group, "weight_names") if spec.name in groups else []
        for inner in spec.walk():
            if inner in rules and rules[inner].is_replacement:
                is_whole = inner is spec or list(spec.inner) == ["layer"]
                owned = [n for n in names if is_whole or inner.name in n.split("/")[:-1]]
                inner.arrays = {name: hdf5.array(f"{group}/{name}") for name in owned}
                names = [name for name in names if name not in inner.arrays]
        slots = list({(s.original or s, role): None for s, role in _slots(spec, rules, file)})
        if len(slots) != len(names):
            raise _miscounted(spec, len(slots), len(names))
        for (owner, role), name in zip(slots, names):
            stated, wanted = (text.rpartition("/")[2].partition(":")[0] for text in (name, role))
            if stated != wanted and stated in _TELLING_NAMES:
                raise SettingError(f"expected the {wanted} of {owner.name!r}, found {name!r}")
            owner.arrays[role] = hdf5.array(f"{group}/{name}")


def _share_namesakes(model: Spec) -> None:
    """An `.h5` file may hold a layer that two models share twice over, with no mark.

    A layer with another's name and weights is that layer, unless there is another reason for
    them to be equal: both are new, or their models are copies of one network.
    """
    seen: dict[tuple[str, str], list[tuple[Spec, Spec]]] = defaultdict(list)
    for holder in model.walk():
        for spec in (s for s in holder.inner.values() if s.arrays and s.original is None):
            namesakes = seen[spec.name, spec.kind]
            twin = next((pair for pair in namesakes if _has_same_weights(pair[0], spec)), None)
            if twin is None:
                namesakes.append((spec, holder))
                continue
            is_new = all(np.ptp(array) == 0 for array in spec.arrays.values() if array.size)
            is_copy = holder.name != twin[1].name and _weighted(holder) == _weighted(twin[1])
            if is_new or is_copy:
                spec.may_be_shared = True
            else:
                _share(spec, twin[0])


def _has_same_weights(first: Spec, second: Spec) -> bool:
    is_alike = first.arrays.keys() == second.arrays.keys() and first.config == second.config
    return is_alike and all(map(np.array_equal, first.arrays.values(), second.arrays.values()))


def _weighted(model: Spec) -> list[str]:
    return [name for name, spec in model.inner.items() if spec.arrays]


def _slots(spec: Spec, rules: dict[Spec, Rule], file: KerasFile) -> list[Slot]:
    """A layer's `trainable_weights` and then its `non_trainable_weights`, in Keras's order."""
    if file.version < (3, 0):
        trained, fixed = _keras_2_slots(spec, rules)
        return trained + fixed
    slots = [(s, role) for s in spec.walk() if s in rules for role in _roles(s, rules)]
    if not spec.config.get("trainable", True):
        return slots
    return sorted(
        slots, key=lambda s: s[1] in _STATISTICS or not s[0].config.get("trainable", True)
    )


def _keras_2_slots(spec: Spec, rules: dict[Spec, Rule]) -> tuple[list[Slot], list[Slot]]:
    if rules[spec].is_replacement:
        return [], []
    own = [(spec, role) for role in _roles(spec, rules)]
    trained = [slot for slot in own if slot[1] not in _STATISTICS]
    fixed = [slot for slot in own if slot[1] in _STATISTICS]
    for inner in spec.inner.values():
        more_trained, more_fixed = _keras_2_slots(inner, rules)
        trained += more_trained
        fixed += more_fixed
    return (trained, fixed) if spec.config.get("trainable", True) else ([], trained + fixed)
