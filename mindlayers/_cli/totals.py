"""Notices a spreadsheet's row of totals, which would otherwise be scored as a sample."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import FormatError

_STEMS = "total", "sum", "gesamt", "итог", "合计", "合計"
_LABEL = re.compile(
    r"\b((sub)?total[se]?|totaal|(zwischen)?summe|sums?|suma|somme|gesamt\w*|итого?|合计|合計)\b"
)
# A cell that holds nothing but such a label, unlike a name such as "Total Recall".
_BARE_LABEL = re.compile(rf'(^|[,;|\t"]) *(grand )?{_LABEL.pattern}:? *($|[,;|\t"]|[-\d])')
_AVERAGE = re.compile(r"\b(average|avg|mean|mittelwert|moyenne)\b")


class Totals:
    """Is shown all samples in order, and raises at one that sums up others."""

    def __init__(self, has_labels: bool) -> None:
        self._labels_tell = has_labels  # until a row with such a label proves to be a sample
        self._sum: Any = 0.0
        self._terms: Any = 0  # for each column, how many values are not zero
        self._count = 0
        self._recent: NDArray[Any] | None = None
        self._last = 0, ""

    @np.errstate(all="ignore")
    def see(self, values: NDArray[Any], lines: Sequence[int], texts: list[str]) -> None:
        """Raise at a row that is labelled as a total and is the sum of the rows just above it."""
        lowered = "\n".join(texts).lower() if self._labels_tell else ""
        if any(stem in lowered for stem in _STEMS):
            at = next((i for i, text in enumerate(texts) if _LABEL.search(text.lower())), None)
            if at is not None:
                earlier = values[:0] if self._recent is None else self._recent
                runs = np.cumsum(np.concatenate([earlier, values[:at]])[::-1], 0, np.float64)
                everything = self._sum + values[:at].sum(0, np.float64)
                if _equal(np.vstack([runs, everything]), values[at], 1e-2).any():
                    raise _refusal(lines[at])
                self._labels_tell = at == len(values) - 1
        self._sum = self._sum + values.sum(0, np.float64)
        if self._count < 1000:
            self._terms = self._terms + np.count_nonzero(values, axis=0)
        self._count += len(values)
        self._recent, self._last = values, (lines[-1], texts[-1].lower())

    @np.errstate(all="ignore")
    def finish(self) -> None:
        """Raise if the last row is labelled as a total, or is the sum or mean of the others."""
        if self._recent is None or self._count < 2:
            return
        (line, text), last = self._last, self._recent[-1]
        above = self._sum - last
        labelled = self._labels_tell and _BARE_LABEL.search(text)
        is_mean = _AVERAGE.search(text) and _equal(above / (self._count - 1), last, 1e-2)
        # 1 + 2 = 3 happens by chance, so an unlabelled sum needs three terms.
        is_sum = np.max(self._terms) > 3 and _equal(above, last, 1e-4)
        if labelled or is_mean or is_sum:
            raise _refusal(line)


def _equal(sums: NDArray[Any], row: NDArray[Any], tolerance: float) -> Any:
    """Whether each row of sums is this row, but for a spreadsheet's rounding."""
    return np.isclose(sums, row, tolerance, 0).all(-1) & row.any() & np.isfinite(row).all()


def _refusal(line: int) -> FormatError:
    return FormatError(
        f"line {line} looks like a total of the rows above; say --skip {line} to leave it out, "
        "or --no-totals if it is a sample"
    )
