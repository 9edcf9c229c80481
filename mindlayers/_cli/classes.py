"""The likeliest classes of each sample, with probabilities where the model's ops give them."""

import json
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._cli._output import say, say_table
from mindlayers._cli.spool import blocks
from mindlayers._errors import InputError, SettingError
from mindlayers._layer.scores import probabilities


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")


class Ranking:
    """The classes of each sample in order. Scores of an unknown kind are shown as they are."""

    def __init__(
        self,
        scores: Any,
        kind: str | None,
        classes: Any,
        samples: Sequence[str] | None,
        is_multilabel: bool,
    ) -> None:
        self._scores, self._kind, self._samples = scores, kind, samples
        listed = list(classes) if isinstance(classes, list | tuple) else []
        # One score is that of class 1 against class 0, unless the model names only one class.
        self._width = math.prod(scores.shape[1:])
        self._binary = self._width == 1 and len(listed) != 1
        count = self._width + self._binary
        self.has_names = len(listed) == count
        self._labels = listed if self.has_names else range(count)
        self._is_multilabel = is_multilabel and kind is not None and not self._binary
        if self._binary and kind is None:
            raise SettingError(
                "--top: the model gives one score, and its last layers do not show whether that is "
                "a logit or a probability; say which with --scores"
            )
        for start, shown, _ in self._blocks():
            wrong = ~np.isfinite(shown) if kind is None else ~((shown >= 0) & (shown <= 1 + 1e-3))
            if wrong.any():
                row = int(wrong.any(axis=1).argmax())
                found = scores[start + row : start + row + 1][0].tolist()
                raise InputError(
                    f"{self._sample(start + row)}: expected {kind or 'finite scores'} from the "
                    f"model, found {found!r:.100}, so no class is the likeliest"
                )

    def _blocks(self) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
        """The first row of each block, the values to show, and those to sort by."""
        start = 0
        for block in blocks(self._scores):
            scores = block.astype(np.float64).reshape(-1, self._width)
            shown = scores if self._kind is None else probabilities(scores, self._kind)
            if self._binary:
                scores = shown = np.hstack([1 - shown, shown])
            yield start, shown, scores
            start += len(block)

    def _sample(self, row: int) -> str:
        return self._samples[row] if self._samples else f"sample {row + 1}"

    def _name(self, number: int) -> str | None:
        return str(self._labels[number]) if self.has_names else None

    def headings(self, top: int | None) -> list[str]:
        """The heading of each cell that `rows` gives."""
        key = "probability" if self._kind else "score"
        if self._is_multilabel and not top:
            return ["classes", *(f"{key}_{label}" for label in self._labels)]
        ranks = ["", *(f"_{n + 1}" for n in range(1, min(top or 1, len(self._labels))))]
        return [heading + rank for rank in ranks for heading in ("class", key)]

    def rows(self, top: int | None) -> Iterator[list[Any]]:
        """For each sample its likeliest classes, or else all that apply, with their scores."""
        for _, shown, scores in self._blocks():
            order = np.argsort(-scores, axis=1, kind="stable")[:, : top or 1].tolist()
            for best, values in zip(order, shown.tolist()):
                if self._is_multilabel and not top:
                    names = [str(label) for label, p in zip(self._labels, values) if p > 0.5]
                    yield ["|".join(names), *map(_rounded, values)]
                else:
                    yield [cell for c in best for cell in (self._labels[c], _rounded(values[c]))]

    def _best(self, top: int) -> Iterator[tuple[str, list[tuple[int, str | None, float]]]]:
        for start, shown, scores in self._blocks():
            order = np.argsort(-scores, axis=1, kind="stable")[:, :top].tolist()
            for row, best in enumerate(order):
                found = [(c, self._name(c), float(shown[row, c])) for c in best]
                yield self._sample(start + row), found

    def show(self, top: int) -> None:
        style = "{:.1%}" if self._kind else "score {:.4g}"
        for sample, best in self._best(top):
            say(sample)
            say_table([("", style.format(p), f"class {c}", name or "") for c, name, p in best], [1])

    def show_json(self, top: int) -> None:
        key, separator = "probability" if self._kind else "score", "\n"
        print("[", end="")
        for sample, best in self._best(top):
            found = [{"class": c, "name": name, key: p} for c, name, p in best]
            entry = json.dumps({"input": sample, "top": found}, indent=2)
            print(separator + textwrap.indent(entry, "  "), end="")
            separator = ",\n"
        print("\n]")
