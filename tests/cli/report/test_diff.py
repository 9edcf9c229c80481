import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from tests.cli.report.reading import assert_tidy, rows, tables, tiles, wiring


def test_what_changed_is_listed_and_marked(show):
    first, last = L.Linear(2, 2), L.Linear(2, 1, weight=[[1, 2]], bias=[0])
    moved = L.Linear(2, 1, weight=[[1, 7]], bias=[0])
    block = ml.Sequential([L.Dropout(0.1), L.Tanh(), first])
    ml.Sequential([block, last]).save("old.json")
    block = ml.Sequential([L.Dropout(0.2), first])
    ml.Sequential([block, L.GELU(), moved]).save("new.json")
    page = show("diff old.json new.json", 1)
    assert rows(page, "kind", "chips") == [
        ("Sequential", ["changed", "2 changes inside"]),
        ("Dropout", ["changed"]),
        ("Tanh", ["removed"]),
        ("Linear", []),
        ("GELU", ["added"]),
        ("Linear", ["weights changed"]),
    ]
    assert wiring(page, ".block > details") == [[], [], [0]]
    listed = tables(page, "#changes")
    assert ["0.0", "p", "0.1", "0.2"] in listed
    assert listed[-1] == ["2.weight", "2.weight: from 1 to 7", "1 of 2", "5", f"{5 / 5**0.5:.3g}"]
    # The old outline is that of the same weight under its old name, 1.weight.
    inside = "[0.5, 6.5, 39.5].map(x => e.isPointInFill(new DOMPoint(x, 12)))"
    assert page.each("#changes .before", inside) == [[True, True, False]]
    assert tiles(page)[:2] == ["1 layer added", "1 layer removed"]
    assert_tidy(page)


def test_a_weight_that_became_nan_comes_first(show):
    L.Linear(1, 1, weight=[[1]], bias=[1]).save("old.json")
    L.Linear(1, 1, weight=[[100]], bias=[np.nan]).save("new.json")
    listed = tables(show("diff old.json new.json", 1), "#changes")
    assert [(row[0], row[3]) for row in listed] == [("bias1 NaN", "not finite"), ("weight", "99")]


def test_equal_models_and_bare_tensors(show, tmp_path):
    L.Linear(2, 2).save("m.json")
    page = show("diff m.json m.json")
    assert page.each("#changes p") == ["The models are the same."] and not page.each(".chip")
    (tmp_path / "t.json").write_text(ml.Tensor([1.0, 2.0]).to_json())
    assert len(tables(show("inspect t.json"), "#weights")) == 1
    assert tiles(show("diff t.json m.json", 1))[0] == "1 layer added"
