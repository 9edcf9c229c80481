"""A checkpoint's history, as a chart for each score."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mindlayers._cli.report.markup import Markup, counted, join, tag
from mindlayers._errors import FormatError
from mindlayers.serialization.reader import Document
from mindlayers.serialization.values import decode
from mindlayers.training._history import unpacked

Scores = dict[str, list[tuple[int, float]]]  # each score's epochs and values

_WIDTH, _HEIGHT = 360, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 350, 10, 164
_MOST_DOTS = 30
_LARGEST = 1e300  # beyond it, the arithmetic of an axis overflows


class _Series(NamedTuple):
    label: str
    classes: str
    points: list[tuple[int, float]]


def history(document: Document) -> Scores:
    scores: Scores = {}
    match document.content.get("extras"):
        case {"training": {"trainer": {"state": {"history": list(entries)}}}}:
            with suppress(FormatError, OverflowError):
                for epoch, entry in enumerate(unpacked(decode(entries, {})), 1):
                    for name, value in entry.items() if type(entry) is dict else ():
                        if name not in ("epoch", "step") and type(value) in (int, float):
                            scores.setdefault(str(name), []).append((epoch, float(value)))
    return scores


def charts(scores: Scores, before: Scores) -> Markup:
    """A chart for each score. The run `before` is drawn dashed, unless this one continues it."""
    if all(repr(scores.get(name, [])[: len(old)]) == repr(old) for name, old in before.items()):
        resumed, before = max((old[-1][0] for old in before.values()), default=0), {}
    else:
        resumed = 0
    names = dict.fromkeys(name.removeprefix("val_") for name in [*scores, *before])
    figures = []
    for name in sorted(names, key=lambda name: (name == "lr", name != "loss")):
        series = [
            _Series(age + label, f"{kind}{dashed}", run[key])
            for run, age, dashed in ((scores, "", ""), (before, "old ", ".dashed"))
            for key, label, kind in (
                (name, "training", "lane0"),
                (f"val_{name}", "validation", "lane1"),
            )
            if key in run
        ]
        figures.append(_chart("learning rate" if name == "lr" else name, series, resumed))
    return join(figures and tag("div.charts", figures))


def _chart(name: str, series: list[_Series], resumed: int) -> Markup:
    values = [value for one in series for _, value in one.points if abs(value) < _LARGEST]
    missing = sum(len(one.points) for one in series) - len(values)
    epochs = max(one.points[-1][0] for one in series)
    least, most = min(values, default=0.0), max(values, default=1.0)
    logarithmic = least > 0 and most > 200 * least
    scale = math.log10 if logarithmic else float
    ticks = _ticks(scale(least), scale(most), whole=logarithmic)

    def x(epoch: float) -> float:
        return round(
            _LEFT + (_RIGHT - _LEFT) * ((epoch - 1) / (epochs - 1) if epochs > 1 else 0.5), 1
        )

    def y(level: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * ((level - ticks[0]) / (ticks[-1] - ticks[0])), 1)

    def axes() -> Iterator[Markup]:
        for tick in ticks:
            label = f"1e{tick:.0f}" if logarithmic else f"{tick:.5g}"
            yield tag("path.grid", d=f"M{_LEFT} {y(tick)}H{_RIGHT}")
            yield tag("text", label, x=_LEFT - 6, y=y(tick) + 4, text_anchor="end")
        for epoch in sorted({1, *_ticks(1, epochs, whole=True)}):
            if 1 <= epoch <= epochs:
                yield tag("text", f"{epoch:,.0f}", x=x(epoch), y=_BOTTOM + 16, text_anchor="middle")
        yield tag("text", "epoch", x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 4, text_anchor="middle")
        if 0 < resumed < epochs:
            yield tag("path.zero", d=f"M{x(resumed)} {_TOP}V{_BOTTOM}")
            gap, anchor = (-4, "end") if 2 * resumed > epochs else (4, "start")
            yield tag("text", "old file", x=x(resumed) + gap, y=_TOP + 12, text_anchor=anchor)

    def line(one: _Series) -> Iterator[Markup]:
        path, pen = [], "M"
        for epoch, value in one.points:
            if not abs(value) < _LARGEST:
                pen = "M"
                continue
            across, down = x(epoch), y(scale(value))
            path.append(f"{pen}{across} {down}")
            if epochs <= _MOST_DOTS or pen == "M":
                hint = tag("title", f"epoch {epoch}: {value:.5g}")
                yield tag(f"circle.{one.classes}", hint, cx=across, cy=down, r=2.5)
            pen = "L"
        yield tag(f"path.curve.{one.classes}", d="".join(path))

    legend = [
        tag(f"span.key.{one.classes}", f"{one.label} ", tag("b", f"{one.points[-1][1]:.4g}"))
        for one in series
    ]
    return tag(
        "figure",
        tag("figcaption", name, logarithmic and tag("small", " log scale")),
        tag(
            "svg",
            axes(),
            map(line, series),
            viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
            role="img",
            aria_label=f"{name} by epoch",
        ),
        tag(
            "p", legend, missing and tag("span.chip.bad", f"{counted(missing, 'value')} not finite")
        ),
    )


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    """A few round numbers, the first at most `low` and the last at least `high`."""
    if high - low <= max(abs(low) * 1e-4, 1 / _LARGEST):
        margin = abs(low) / 2 if abs(low) > 1 / _LARGEST else 1
        low, high = low - margin, high + margin
    rough = max((high - low) / 5, 1 if whole else 0)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
