import json
import random
import runpy
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cli.report.reading import assert_tidy, rows, tiles, wiring
from tests.hub import download
from tests.persistence import small_model, unsealed

EXAMPLES = Path(__file__).parents[3] / "examples"


class Gate(ml.Layer, type="tests.report.Gate"):
    inner: ml.Layer

    def forward(self, x):
        return x * ops.sigmoid(self.inner(x))


def test_rows_give_shapes_sharing_and_precision(show):
    model = small_model()
    model["sequential"]["1"].set_precision("float16")
    model.save("m.json", quantize="int8")
    page = show("inspect m.json")
    assert rows(page, "name", "shape", "count", "chips")[:6] == [
        ("input", "batch x 4", "", []),
        ("linear", "batch x 4", "20", ["shared: used 2 times", "tied weights"]),
        ("sequential", "batch x 4", "24", []),
        ("linear", "batch x 4", "20", ["shared: see first use", "tied weights"]),
        ("first", "batch x 4", "", []),
        ("1", "batch x 4", "20", ["tied weights"]),
    ]
    found = {row["name"]: row for row in rows(page)}
    assert found["reshape"]["shape"] == found["z"]["shape"] == "(2*batch) x 2"
    assert found["1"]["precision"] == "float16 stored float32, int8"
    assert found["sequential"]["precision"] == "mixed"
    assert "shape=[(2*batch), -1]" in page.each(".hints")
    page.click("a.shared")
    assert page.each(":target b") == ["linear"]
    assert_tidy(page)


def test_a_layer_called_twice_has_each_call_s_shape(show):
    pool = L.MaxPool2d(2)
    ml.Sequential([L.Conv2d(3, 4, 1), pool, pool]).save("m.json")
    assert rows(show("inspect m.json --shape 5,3,8,8"), "shape") == [
        ("5 x 3 x 8 x 8",),
        ("5 x 4 x 8 x 8",),
        ("5 x 4 x 4 x 4",),
        ("5 x 4 x 2 x 2",),
    ]
    assert rows(show("inspect m.json"))[2]["shape"] == "batch x 4 x (height//2) x (width//2)"


@pytest.mark.parametrize(
    ("model", "examples", "shape"),
    [
        (lambda: L.Linear(3, 2), None, "batch x 2"),
        (lambda: L.Embedding(5, 2), None, "batch x length x 2"),
        (lambda: L.Flatten(), (np.ones((2, 3, 4), "f4"),), "2 x 12"),
        (lambda: L.Flatten(), None, ""),
    ],
)
def test_inputs_come_from_the_examples_or_the_first_layer(show, model, examples, shape):
    model().save("m.json", examples=examples)
    assert rows(show("inspect m.json"))[-1]["shape"] == shape


@pytest.mark.parametrize("seed", range(3))
def test_the_drawn_wires_are_the_graph_s(show, seed):
    draw = random.Random(seed)
    values, expected = [ml.Input((2,))], [[]]
    for last in range(20):
        other = draw.randrange(len(values))
        values.append(values[last] + values[other])
        expected.append(sorted({last, other}))
    ml.Graph(values[0], values[-1]).save("m.json")
    assert wiring(show("inspect m.json")) == [*expected, [20]]


def test_wires_beyond_the_lanes_are_left_out_but_named(show):
    x = ml.Input((2,))
    ml.Graph(x, ops.concatenate([x * float(n) for n in range(2, 22)])).save("m.json")
    page = show("inspect m.json")
    arriving = wiring(page)[-2]
    assert 10 < len(arriving) < 20 and set(arriving) < set(range(1, 21))
    assert ", ".join(["multiply"] * 20) in page.each("dd")


def test_missing_classes_cost_only_the_shapes(show):
    x = ml.Input(("batch", 3))
    model = ml.Graph(x, x + Gate(L.Linear(3, 3))(x))
    for portable, shape in (False, ""), (True, "batch x 3"):
        Path("m.json").write_text(model.to_json(portable=portable).replace("tests.", "absent."))
        page = show("inspect m.json", 1)
        assert rows(page, "kind", "shape", "count")[1:3] == [
            ("absent.report.Gate", shape, "12"),
            ("Linear", shape, "12"),
        ]
        assert wiring(page) == [[], [0], [0, 1], [2]] and page.each("#weights .histogram")
        assert ("unknown classes" in page.each("#graph .note")[0]) != portable


def test_a_model_that_does_not_load_is_still_drawn(show):
    document = unsealed(ml.Sequential([L.Dropout(0.5)]))
    document["layers"][0]["settings"]["p"] = 7
    Path("m.json").write_text(json.dumps(document))
    page = show("inspect m.json")
    assert page.each(".hints") == ["p=7"] and "does not load" in page.each("#graph .note")[0]


def test_thousands_of_layers_start_folded(show):
    ml.Sequential([L.ReLU() for _ in range(2000)]).save("m.json")
    page = show("inspect m.json")
    found = rows(page)
    assert sum(row["kind"] == "ReLU" for row in found if "kind" in row) == 2000
    assert sum(row["visible"] for row in found) == 20
    assert wiring(page) == [[], *([n] for n in range(19))]


def test_the_deepest_nesting_stays_nested(show):
    model = L.ReLU()
    for _ in range(99):
        model = ml.Sequential([model])
    model.save("m.json")
    assert len(show("inspect m.json").each(".row:has(.row)", "0")) == 98


def test_resnet18(show):
    model = runpy.run_path(str(EXAMPLES / "resnet18.py"))["resnet18"]()
    model.metadata["preprocessing"] = {"size": [224, 224]}
    model.save("m.json", weights="sidecar")
    page = show("inspect m.json")
    assert tiles(page)[0] == "11,699,112 parameters, 11,689,512 trainable"
    shapes = dict(rows(page, "name", "shape"))
    assert [shapes[name] for name in ("maxpool", "layer3", "layer4", "fc")] == [
        "batch x 64 x 56 x 56",
        "batch x 256 x 14 x 14",
        "batch x 512 x 7 x 7",
        "batch x 1000",
    ]
    block = "details:has(> summary [title='layer1.0'])"
    assert wiring(page, block) == [[], [0], [1], [2], [3], [4], [0, 5], [6]]
    for visible in True, False:
        page.click("[title='layer1.0']")
        assert page.each("[title='layer1.0.conv1']", "e.checkVisibility()") == [visible]
    assert_tidy(page)


def test_minilm_folds_into_its_encoder_layers(show):
    onnx = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ml.interop.from_onnx(onnx).save("m.json", weights="sidecar")
    page = show("inspect m.json")
    found = rows(page)
    blocks = [row for row in found if row["name"].startswith("encoder") and row["count"]]
    assert [(row["name"], row["count"], row["shape"]) for row in blocks] == [
        (f"encoder.layer.{n}", "1,774,464", "batch_size x sequence_length x 384") for n in range(6)
    ]
    assert sum(row["visible"] for row in found) < 60
    # Each reads the mask, and the layer before.
    wires = wiring(page)
    assert [sources[1] for sources in wires[-7:-1]] == list(range(len(wires) - 8, len(wires) - 2))
    assert len({sources[0] for sources in wires[-7:-1]}) == 1
    assert_tidy(page)
