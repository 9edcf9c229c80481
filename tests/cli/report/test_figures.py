"""Histograms and training curves."""

import json
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training
from mindlayers._cli.report.distribution import BINS, distributions
from tests.cli.report.reading import tables, tiles
from tests.persistence import holding

_POINTS = "[...e.querySelectorAll('.curve')].map(curve => curve.getAttribute('d'))"


def checkpoint(path, epochs, lr=0.1):
    ml.seed(0)
    x = np.random.default_rng(0).normal(size=(40, 3)).astype("f4")
    y = (x[:, 0] > 0).astype("int64")
    trainer = training.Trainer(
        L.Linear(3, 2), L.CrossEntropyLoss(), training.SGD(lr=lr), metrics=["accuracy"]
    )
    return trainer.fit(x, y, epochs=epochs, validation=(x[:9], y[:9]), checkpoint=path)


def test_a_distribution_agrees_with_numpy_across_chunks():
    values = np.random.default_rng(0).normal(1000, 0.5, 700_001).astype("f4")
    values[[5, 600_000]], values[7], values[[9, 10, 11]] = np.nan, -np.inf, 0
    finite = values[np.isfinite(values)].astype("f8")
    (found,) = distributions(values)
    assert (found.nan, found.infinite, found.zeros) == (2, 1, 3)
    assert (found.least, found.most) == (finite.min(), finite.max())
    assert (found.mean, found.deviation) == pytest.approx((finite.mean(), finite.std()))
    small = np.random.default_rng(1).normal(size=(2, 999))
    for one, array in zip(distributions(*small), small):
        assert one.counts == tuple(np.histogram(array, BINS, (small.min(), small.max()))[0])


def test_awkward_tensors_have_their_true_figures(show):
    arrays = [
        np.array([np.nan, np.nan, np.inf, 1, 3], "f2"),
        np.array([-1.7e308, 1.7e308]),
        np.array([5e-324, 0]),
        np.array(2.0),
        np.zeros((0, 3)),
        np.array([np.nan]),
        np.array([True, False]),
        np.array([3 + 4j]),
    ]
    holding(*arrays).save("m.json")
    page = show("inspect m.json")
    found = tables(page, "#weights")[2:]  # after the two that are listed first as faulty
    assert [row[4:7] for row in found] == [
        ["1", "3", "2"],
        ["-1.7e+308", "1.7e+308", "0"],
        ["0", "4.94e-324", "0"],
        ["2", "2", "2"],
        ["", "", ""],
        ["", "", ""],
        ["0", "1", "0.5"],
        ["5", "5", "5"],
    ]
    assert found[0][0].endswith("2 NaN1 infinite")
    assert tiles(page)[-1] == "4 not finite: 3 NaN, 1 infinite"


def test_bars_stand_where_the_values_are(show):
    holding(np.array([0.0] * 10_000 + [4.0] * 2500 + [1.01])).save("m.json")
    heights = (
        f"[...Array({BINS}).keys()].map(x => [...Array(24).keys()]"
        ".filter(y => e.isPointInFill(new DOMPoint(x + .5, y + .5))).length)"
    )
    expected = [24] + [0] * 9 + [1] + [0] * 28 + [12]
    assert show("inspect m.json").each("#weights .now", heights) == [expected]


def test_curves_read_off_their_axes_as_the_history(show):
    history = checkpoint("run.json", 6)
    page = show("inspect run.json")
    assert page.each("figcaption") == ["loss", "accuracy", "learning rate"]
    assert "6 epochs trained" in tiles(page)
    chart = "figure:first-child"
    labels = list(map(float, page.each(f"{chart} [text-anchor=end]")))
    levels = page.each(f"{chart} .grid", "e.getBBox().y")
    for name, path in zip(("loss", "val_loss"), page.each(chart, _POINTS)[0], strict=True):
        heights = [float(point.split()[1]) for point in path[1:].split("L")]
        read = np.interp(heights, levels[::-1], labels[::-1])
        assert read == pytest.approx([entry[name] for entry in history], abs=1e-3)


def test_a_curve_breaks_where_a_score_is_not_finite(show):
    checkpoint("run.json", 4)
    document = json.loads(Path("run.json").read_text())
    history = document["extras"]["training"]["trainer"]["state"]["history"]
    history[1]["loss"], history[3]["loss"] = {"$float": "nan"}, 1e-9
    Path("run.json").write_text(json.dumps(document))
    page = show("inspect run.json", 1)
    path = page.each("figure", _POINTS)[0][0]
    assert (path.count("M"), path.count("L")) == (2, 1)
    assert page.each("figure .bad") == ["1 value not finite"]
    assert page.each("figcaption")[0] == "loss log scale"


def test_a_diff_shows_where_a_run_went_on_or_both_runs(show):
    checkpoint("early.json", 1), checkpoint("late.json", 4), checkpoint("other.json", 4, lr=0.5)
    page = show("diff early.json late.json", 1)
    assert "old file" in page.each("figure text") and not page.each(".dashed")
    left = "e.textContent == 'old file' ? e.getBBox().x : null"
    assert min(filter(None, page.each("figure text", left))) > 50  # clear of the axis's numbers
    assert tiles(page)[2:4] == ["0 settings changed", "2 tensors changed"]
    page = show("diff late.json other.json", 1)
    assert len(page.each(".curve.dashed")) == len(page.each(".curve:not(.dashed)")) == 5
