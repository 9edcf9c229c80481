"""Which score a run follows, in which direction, and whether a new value beats the best."""

import math
from collections.abc import Collection
from typing import NamedTuple

from mindlayers._errors import SettingError
from mindlayers.training._scores import Scorer


class Followed(NamedTuple):
    name: str
    rises: bool
    basis: str  # two values may be compared only if this is the same for both

    def is_on_other_data(self, basis: str | None) -> bool:
        """Whether an earlier basis differs from this one in its data alone."""
        return (
            basis != self.basis and (basis or "").rsplit(" ", 1)[0] == self.basis.rsplit(" ", 1)[0]
        )


def followed(
    monitor: str | None, mode: str, scorer: Scorer, data: dict[str, str | None], maximizes: bool
) -> Followed:
    """The score that `monitor` and `mode` ask for. `data` has each set's digest, by its prefix."""
    names = [prefix + name for prefix in data for name in scorer.names]
    name = _checked_name(monitor, names)
    plain = name.removeprefix("val_")
    natural = maximizes if plain == "loss" else scorer.rises(plain)
    rises = rising(mode, natural, name)
    if monitor is None and rises != natural:
        raise SettingError(
            f"mode={mode!r} would prefer the worst {name}. Leave mode out, or name another score "
            "as monitor"
        )
    digest = data[name.removesuffix(plain)]
    return Followed(name, rises, f"{name} {'max' if rises else 'min'} {digest}")


def _checked_name(monitor: str | None, names: Collection[str]) -> str:
    if monitor is None:
        return "val_loss" if "val_loss" in names else "loss"
    if monitor not in names:
        hint = "; give fit() some validation data" if monitor.removeprefix("val_") in names else ""
        raise SettingError(f"monitor: expected one of {', '.join(names)}, found {monitor!r}{hint}")
    return monitor


def rising(mode: str, natural: bool | None, name: str | None) -> bool:
    """Whether a score should rise. `natural` is its own direction, if that is known."""
    if mode != "auto":
        return mode == "max"
    if natural is None:
        raise SettingError(
            f"monitor: cannot tell whether more or less {name!r} is better; "
            'pass mode="max" or mode="min"'
        )
    return natural


def improves(score: float, best: float | None, margin: float, rises: bool) -> bool:
    if best is None:
        return score > -math.inf if rises else score < math.inf
    return score > best + margin if rises else score < best - margin
