"""What holds for every page: text stays text, nothing is fetched, and it appears whole."""

import json
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training
from mindlayers._cli.main import main
from tests.cli.report.reading import rows, tables, wiring
from tests.persistence import Holder, small_model, unsealed
from tests.systems import symlink

MARKUP = "\"'></title></style></svg><i class=planted>&amp;$x$"
ODD = f"{MARKUP}\x1b[2J\u202e"
SHOWN = f"{MARKUP}\\x1b[2J\\u202e"


def odd_model():
    x = ml.Input((ODD, 2), name=ODD)
    model = ml.Graph(x, {ODD: Holder({ODD: ODD})(L.Linear(2, 2, name=ODD)(x))})
    model.metadata[ODD] = ODD
    return model


def test_text_from_a_file_stays_text(show, capsys):
    odd_model().save("m.json")
    trainer = training.Trainer(
        L.Linear(2, 2, name=ODD), L.MSELoss(), training.SGD(lr=0.1), metrics={ODD: "mae"}
    )
    trainer.fit(np.ones((2, 2)), np.ones((2, 2)), checkpoint="run.json")
    for line, status, places in [
        ("inspect m.json --tensors --nan", 0, [".name b", "code", "dt", "dd", "title"]),
        ("inspect run.json", 0, ["figcaption"]),
        ("diff run.json m.json", 1, ["code", ".name b", "figcaption"]),
    ]:
        page = show(line, status)
        assert not page.each("i, script")
        for place in places:
            assert any(SHOWN in text for text in page.each(place)), place
    printed = capsys.readouterr().out
    assert SHOWN in printed and printed.replace("\n", "").isprintable()


def test_the_policy_stops_fetches_and_scripts(show, tmp_path):
    L.ReLU().save("m.json")
    (tmp_path / "dot.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    outcome = show("inspect m.json").evaluate(
        """new Promise(resolve => {
            document.body.appendChild(document.createElement('script')).text = 'ran = 1';
            const done = event => resolve([event.type, typeof ran]);
            Object.assign(new Image, {onload: done, onerror: done, src: 'dot.svg'});
        })"""
    )
    assert outcome == ["error", "undefined"]


def luminance(colour):
    channels = np.array(colour[4:-1].split(","), float) / 255
    linear = np.where(channels < 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_text_is_legible_in_both_schemes(show, scheme):
    small_model().save("m.json")
    page = show("inspect m.json")
    wanted = [{"name": "prefers-color-scheme", "value": scheme}]
    page.send("Emulation.setEmulatedMedia", features=wanted)
    paper = luminance(page.each("section", "getComputedStyle(e).backgroundColor")[0])
    assert (paper < 0.1) == (scheme == "dark")
    for ink in map(luminance, set(page.each("main *", "getComputedStyle(e).color"))):
        assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5  # WCAG's level AA


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect m.json --html m.json", "would replace one of the inputs"),
        ("inspect m.json --html link.html", "would replace one of the inputs"),
        ("diff --html other.json m.json m.json", "expected a name for the page"),
        ("inspect m.json --html absent/page.html", "absent/page.html: its folder does not exist"),
        ("inspect m.json --html .", "found a folder"),
        ("inspect cut.json --html page.html", "cut.json"),
        ("inspect m.json --html page.html --shape 2,5", "--shape does not fit"),
        ("inspect m.json --html page.html --shape 2,4 --shape 2,4", "--shape does not fit"),
        ("inspect m.json --html page.html --shape 2x4", "found '2x4'"),
        ("inspect m.json --shape 2,4", "add --html"),
        ("diff --git m.json --html page.html", "found both"),
    ],
)
def test_bad_input_leaves_every_file_as_it_was(line, message, capsys):
    small_model().save("m.json")
    Path("cut.json").write_bytes(Path("m.json").read_bytes()[:-200])
    Path("page.html").write_text("the last page")
    if "link.html" in line:
        symlink("m.json", "link.html")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(line.split()) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_failed_write_keeps_the_last_page(monkeypatch):
    L.ReLU().save("m.json")
    Path("page.html").write_text("the last page")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert main(["inspect", "m.json", "--html", "page.html"]) == 2
    assert sorted(os.listdir()) == ["m.json", "page.html"]
    assert Path("page.html").read_text() == "the last page"


def test_any_mistaken_edit_gives_a_page_or_a_message():
    def members(value):
        for key in (
            value if type(value) is dict else range(len(value)) if type(value) is list else ()
        ):
            yield value, key
            yield from members(value[key])

    sound = json.dumps(unsealed(small_model()))
    Path("sound.json").write_text(sound)
    wrong = None, 3, -1.5, "x", [], [[]], {}, {"$layer": "(model)"}, {"$value": 99}, {"$layer": []}
    draw, pages = random.Random(0), 0
    for _ in range(60):
        document = json.loads(sound)
        holder, key = draw.choice(list(members(document["layers"])))
        holder[key] = draw.choice(wrong)
        Path("m.json").write_text(json.dumps(document))
        pages += main(["inspect", "m.json", "--html", os.devnull]) == 0
        assert main(["diff", "sound.json", "m.json", "--html", os.devnull]) in (0, 1, 2)
    assert pages > 30


def test_a_reformatted_file_is_drawn_alike(show):
    small_model().save("m.json")
    pages = []
    for _ in range(2):
        page = show("inspect m.json")
        drawn = sorted(rows(page, "name", "shape", "count", "chips")), wiring(page)[:-2]
        pages.append((drawn, sorted(page.each("#graph dd")), tables(page, "#weights")))
        document = json.loads(Path("m.json").read_bytes(), parse_int=float)
        text = json.dumps(document, indent=4, sort_keys=True)
        Path("m.json").write_text(text, "utf-16", newline="\r\n")
    assert pages[0] == pages[1]


def test_plain_inspect_imports_nothing_of_the_page():
    L.ReLU().save("m.json")
    script = (
        "import sys; from mindlayers._cli.main import main; main(['inspect', 'm.json'])\n"
        "print([name for name in sys.modules if '.report' in name or '_persistence' in name])"
    )
    root = str(Path(__file__).parents[3])
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, env={**os.environ, "PYTHONPATH": root}
    )
    assert done.stdout.splitlines()[-1:] == [b"[]"], done.stderr


def test_a_model_shows_its_summary_in_a_notebook(browser, tmp_path):
    model = odd_model()
    (tmp_path / "cell.html").write_text(model._repr_html_(), "utf-8")
    browser.open(tmp_path / "cell.html")
    assert tables(browser, "")[1] == [SHOWN, "Linear", f"({SHOWN}, 2)", "6", "float32"]
    assert browser.each("p") == ["6 parameters, 6 trainable, 24 bytes"] and not browser.each("i")
    assert pickle.loads(pickle.dumps(model.summary()))._repr_html_() == model._repr_html_()


def test_a_notebook_gets_only_the_start_of_a_long_summary():
    text = ml.Sequential([L.ReLU() for _ in range(600)])._repr_html_()
    assert text.count("<tr>") == 501 and "101 more layers" in text
