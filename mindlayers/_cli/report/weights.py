"""Tensors as rows of a table, each with its histogram."""

import math
from collections.abc import Iterable
from itertools import groupby

from mindlayers._cli.report.distribution import BINS, Distribution, distributions
from mindlayers._cli.report.markup import Markup, cells, chip, join, shape_text, table, tag
from mindlayers.serialization.reader import Document

_HEADINGS = "Tensor", "Shape", "Type", "Values", "Min", "Max", "Mean", "Std", "Zeros"
_HEIGHT = 24


class Weights:
    """A document's tensors. `earlier` gives a changed one's old document and name."""

    def __init__(
        self, document: Document, earlier: dict[str, tuple[Document, str]] | None = None
    ) -> None:
        self.records = document.tensors
        self.measured: dict[str, list[Distribution]] = {}  # its own, then any earlier one
        self.tied: set[str] = set()
        self._rows: dict[str, Markup] = {}
        for name in self.records:
            arrays = [document.read_one(name)]
            if earlier and name in earlier:
                old, old_name = earlier[name]
                arrays.append(old.read_one(old_name))
            self.measured[name] = distributions(*arrays)

    def non_finite(self, names: Iterable[str]) -> tuple[int, int]:
        found = [self.measured[name][0] for name in names if name in self.measured]
        return sum(one.nan for one in found), sum(one.infinite for one in found)

    def alarms(self, names: Iterable[str]) -> Markup:
        counts = zip(self.non_finite(names), ("NaN", "infinite"))
        return join(chip("bad", f"{count:,} {kind}") for count, kind in counts if count)

    def histogram(self, name: str) -> Markup:
        found = self.measured.get(name)
        if not found or not found[0].finite:
            return join()
        low, high = found[0].span
        zero = BINS / (1 - high / low) if low < 0 < high else None
        tallest = max(max(one.counts, default=0) for one in found)
        return tag(
            "svg.histogram",
            tag("title", f"{name}: from {low:.3g} to {high:.3g}"),
            (
                tag(f"path.{age}", d=_skyline(one.counts, tallest))
                for age, one in zip(("now", "before"), found)
            ),
            zero is not None and tag("path.zero", d=f"M{zero:.1f} 0V{_HEIGHT}"),
            viewBox=f"0 0 {BINS} {_HEIGHT}",
            preserveAspectRatio="none",
            role="img",
        )

    def table(self, names: Iterable[str]) -> Markup:
        return table(_HEADINGS, map(self._row, names), numbers=5)

    def _row(self, name: str) -> Markup:
        if name not in self._rows:
            record = self.records[name]
            flags = {"tied": name in self.tied, "frozen": record.frozen, "buffer": record.buffer}
            marks = [chip(flag, flag) for flag, holds in flags.items() if holds]
            content = cells(
                (tag("code", name), marks, self.alarms([name])),
                shape_text(record.shape),
                record.dtype + (f" as {record.quantized}" if record.quantized else ""),
                self.histogram(name),
                *_figures(self.measured.get(name, [Distribution()])[0]),
                numbers=5,
            )
            self._rows[name] = tag("tr", content)
        return self._rows[name]


def _figures(found: Distribution) -> list[str]:
    if not found.finite:
        return [""] * 5
    share = found.zeros / (found.finite + found.nan + found.infinite)
    zeros = "" if not share else "<0.1%" if share < 0.001 else f"{share:.1%}"
    return [*(f"{x:.3g}" for x in (found.least, found.most, found.mean, found.deviation)), zeros]


def _skyline(counts: tuple[int, ...], tallest: int) -> str:
    """A histogram's outline. Heights are square roots, rounded up, so that one outlier shows."""
    tops = (_HEIGHT - math.ceil(_HEIGHT * math.sqrt(count / tallest)) for count in counts)
    steps = "".join(f"V{top}h{len(list(run))}" for top, run in groupby(tops))
    return f"M0 {_HEIGHT}{steps}V{_HEIGHT}"
