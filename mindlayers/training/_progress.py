"""A progress bar for each epoch, where somebody can see it."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from mindlayers._errors import printable

_RUNNING = "{desc} {bar:16} {n_fmt}/{total_fmt} [{elapsed}<{remaining}]{postfix}"
_ENDED = "{desc} [{elapsed}]{postfix}"


def describe(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{printable(name)} {value:.4g}" for name, value in scores.items())


class Progress:
    def __init__(self, wanted: bool) -> None:
        terminal = sys.stderr is not None and sys.stderr.isatty()
        self._shown = wanted and (terminal or "ipykernel" in sys.modules)
        self._bar: Any = None

    def start(self, epoch: int, epochs: int | None, done: int, total: int | None) -> None:
        if self._shown:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=f"epoch {epoch}" + ("" if epochs is None else f"/{epochs}"),
                initial=done,
                total=total,
                dynamic_ncols=True,
                bar_format=_RUNNING,
            )

    def advance(self, scores: Callable[[], Mapping[str, float]]) -> None:
        if self._bar is not None and self._bar.update():
            self._bar.set_postfix_str(describe(scores()), refresh=False)

    def close(self, scores: Mapping[str, float] | None = None) -> None:
        if self._bar is not None:
            if scores is not None:
                # The scores take the bar's place, and may wrap: they are drawn only once.
                self._bar.bar_format, self._bar.dynamic_ncols, self._bar.ncols = _ENDED, False, None
                self._bar.set_postfix_str(describe(scores), refresh=False)
            self._bar.close()
            self._bar = None
