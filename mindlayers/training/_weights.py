"""What each row counts for in the loss: its `sample_weight`, times its `class_weight`."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from mindlayers._backends import to_host
from mindlayers._core.tensor import as_array
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers.training._labels import OF_AMOUNTS, YES_OR_NO, Labels


def checked_sample_weight(given: Any, size: int, name: str, is_batch: bool = False) -> Array:
    """One finite number, zero or more, for each row. Only those of a batch may all be zero."""
    try:
        weights = to_host(as_array(given))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    weights = weights[:, 0] if weights.shape[1:] == (1,) else weights
    if weights.shape[:1] != (size,) or weights.dtype.kind == "c":
        raise InputError(
            f"{name}: expected a number for each of {size:,} rows, found shape {weights.shape}"
        )
    with np.errstate(over="ignore"):
        weights = weights.astype(np.float64 if weights.dtype == np.float64 else np.float32)
    is_valid = (np.isfinite(weights) & (weights >= 0)).reshape(size, -1).all(axis=1)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise InputError(f"{name}, row {row}: expected a finite number >= 0, found {weights[row]}")
    if not is_batch and not weights.any():
        raise InputError(f"{name}: expected at least one weight above 0, found only zeros")
    return weights


def classes_in(targets: Array, loss: object) -> Array | None:
    """The class of each label, negative if it is ignored. None if the targets are no classes."""
    if isinstance(loss, OF_AMOUNTS) or targets.dtype.kind not in "biuf":
        return None
    targets = targets[:, 0] if targets.shape[1:] == (1,) else targets
    if targets.ndim > 1 and (targets.dtype.kind in "bf" or isinstance(loss, YES_OR_NO)):
        is_one_hot = (targets >= 0).all() and np.allclose(targets.sum(axis=1), 1, atol=1e-3)
        return targets.argmax(axis=1) if is_one_hot else None
    if targets.dtype.kind == "f" and not np.isin(targets, (0, 1)).all():
        return None
    classes = targets.astype(np.int64)
    return np.where(classes == getattr(loss, "ignore_index", -1), -1, classes)


class ClassWeights:
    """A weight for each class that has one. Any other class counts once, as in Keras."""

    def __init__(self, by_class: Mapping[int, float], loss: object) -> None:
        self.by_class, self._loss = dict(sorted(by_class.items())), loss

    @classmethod
    def checked(cls, given: Any, labels: Labels, loss: object) -> "ClassWeights":
        """From a dict whose keys are the names of classes, or their numbers."""
        if not isinstance(given, Mapping):
            raise SettingError(
                f'class_weight: expected a dict by label, or "balanced", found {given!r:.60}'
            )
        by_class: dict[int, float] = {}
        names = {str(name): number for number, name in enumerate(labels.classes or ())}
        for label, weight in given.items():
            is_name = isinstance(label, str) or (labels.are_names and str(label) in names)
            is_number = isinstance(label, Real | np.bool_) and label >= 0 and label % 1 == 0  # type: ignore[operator]
            number = names.get(str(label)) if is_name else int(label) if is_number else None
            if number is None or number in by_class:
                known = f"{labels.classes!r:.200}" if names else "their numbers"
                raise SettingError(
                    f"class_weight: expected each class once, by {known}, found {label!r:.60}"
                )
            if not isinstance(weight, Real | Integral) or not 0 <= float(weight) < np.inf:
                raise SettingError(
                    f"class_weight[{label!r}]: expected a finite number >= 0, found {weight!r:.60}"
                )
            by_class[number] = float(weight)
        return cls(by_class, loss)

    @classmethod
    def balanced(cls, targets: list[Array], loss: object) -> "ClassWeights":
        """Weigh each class by `rows / (classes * rows of the class)`, so that all count equally."""
        found = np.concatenate([_classes(part, loss).reshape(-1) for part in targets])
        classes, counts = np.unique(found[found >= 0], return_counts=True)
        weights = counts.sum() / (len(counts) * counts)
        return cls(dict(zip(classes.tolist(), weights.tolist())), loss)

    def check_head(self, outputs: Any) -> None:
        width = max(2, *getattr(outputs, "shape", (0, np.inf))[1:], 0)
        if (last := max(self.by_class, default=0)) >= width:
            raise SettingError(
                f"class_weight: expected classes from 0 to {width - 1}, found {last}"
            )

    def of(self, targets: Array) -> Array:
        """The weight of each label."""
        classes = _classes(targets, self._loss)
        if not self.by_class:
            return np.ones(classes.shape)
        listed, weights = np.array(list(self.by_class)), np.array(list(self.by_class.values()))
        places = np.minimum(np.searchsorted(listed, classes), len(listed) - 1)
        return np.where(listed[places] == classes, weights[places], 1.0)


def _classes(targets: Array, loss: object) -> Array:
    if (classes := classes_in(targets, loss)) is None:
        raise InputError(
            "class_weight: expected a loss over classes, and targets that are labels or one-hot "
            "rows. For others use sample_weight, or the pos_weight of BCEWithLogitsLoss"
        )
    return classes
