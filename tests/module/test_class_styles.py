"""Layer classes in the many ways that people write them."""

from __future__ import annotations

import abc
import copy
import dataclasses
from typing import Generic, TypeVar

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L

T = TypeVar("T")


class Outer(ml.Layer, type="tests.styles.Outer"):
    inner: DefinedBelow


class DefinedBelow(ml.Layer, type="tests.styles.DefinedBelow"):
    gain: float = 1.0

    def forward(self, x):
        return x * self.gain


class Nest(ml.Layer, type="tests.styles.Nest"):
    parts: dict[str, list[ml.Layer]]


def test_an_annotation_may_name_a_class_that_is_defined_later():
    assert ml.from_json(Outer(DefinedBelow(2.0)).to_json()).inner.gain == 2.0
    with pytest.raises(ml.SettingError, match="expected a DefinedBelow"):
        Outer(L.ReLU())

    class Misspelt(ml.Layer):
        inner: Nowhere  # noqa: F821

    with pytest.raises(ml.SettingError, match=r"Misspelt\.inner: name 'Nowhere'"):
        Misspelt(1)


def test_local_classes_are_found_through_abstract_and_generic_bases():
    class Local(ml.Layer):
        pass

    class Base(ml.Layer, abc.ABC, Generic[T]):
        inner: Local

    assert type(Base[int](Local()).inner) is Local


def test_a_subclass_changes_a_default_without_repeating_its_annotation():
    class Doubled(DefinedBelow, type="tests.styles.Doubled"):
        gain = 2
        precision = "float64"

    result = Doubled().predict(np.ones(1, "float32"))
    assert (result.tolist(), result.dtype) == ([2.0], np.float64)
    assert Doubled(3.0).gain == 3.0 and DefinedBelow().gain == 1.0


@pytest.mark.parametrize("annotations", [{}, {"part": object}])
@pytest.mark.parametrize("part", [L.Linear(2, 2), [L.Linear(2, 2)], ml.Parameter([1.0])])
def test_weights_in_the_class_body_are_refused(annotations, part):
    with pytest.raises(ml.SettingError, match=r"Net\.part: every Net would share .* child\("):
        type("Net", (ml.Layer,), {"part": part, "__annotations__": annotations, "__module__": "a"})


def test_each_layer_gets_its_own_copy_of_a_default_child():
    class Block(ml.Layer):
        activation: ml.Layer = L.ReLU()

    Block().free_ref()
    assert Block().activation.predict([-1.0]).tolist() == [0.0]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (ml.param(("size",)), r"shape of whole numbers from 0, found \('size',\)"),
        (ml.param(lambda layer: (4 / 2,)), r"found \(2.0,\)"),
        (ml.param((-1, 2)), r"found \(-1, 2\)"),
        (ml.param(2, init="zeros"), "a function such as init.zeros, found 'zeros'"),
        (ml.param(2, init=ml.init.normal), r"write init=f\(...\)"),
        (ml.param(2, init=np.ones(3)), r"expected shape \(2,\), found \(3,\)"),
    ],
)
def test_a_bad_weight_rule_is_named(rule, message):
    with pytest.raises(ml.SettingError, match=f"Net: weight: .*{message}"):
        type("Net", (ml.Layer,), {"weight": rule, "__module__": "a"})()


def test_initial_values_given_as_an_array_are_copied():
    class Net(ml.Layer):
        weight = ml.param(2, init=np.float32([1, 2]))

    first = Net()
    ml.training.SGD(lr=1).step({first.weight: [1.0, 1.0]})
    assert (first.weight.tolist(), Net().weight.tolist()) == ([0, 1], [1, 2])


def test_habits_from_other_libraries_are_explained():
    class Hidden(ml.Layer):
        def __init__(self):
            super().__init__()
            self._blocks = [L.Linear(2, 2)]

    class Unbuilt(ml.Layer):
        def __init__(self):
            pass

    @dataclasses.dataclass
    class Decorated(ml.Layer):
        size: int = 1

    for attempt, message in [
        (Hidden, r"declare it as a field, .* child\(\)"),
        (lambda: Unbuilt()([1.0]), r"super\(\).__init__\(\)"),
        (Decorated, "@dataclass is not needed"),
        (lambda: ml.child(L.ReLU()), "expected a function"),
    ]:
        with pytest.raises(ml.MindLayersError, match=message):
            attempt()
    with pytest.raises(AttributeError, match=r"Tape\(training=True\)"):
        L.ReLU().eval()


@pytest.mark.parametrize("name", ["_cache", "_values", "_version"])
def test_a_private_name_cannot_displace_one_that_layers_run_on(name):
    with pytest.raises(ml.SettingError, match=f"Net.{name}: every layer has this name"):
        type("Net", (ml.Layer,), {name: lambda self, x: x, "__module__": "a"})
    with pytest.raises(ml.SettingError, match=f"{name} cannot be assigned: every layer has"):
        setattr(DefinedBelow(), name, None)


def test_a_dotted_name_cannot_hide_another_part():
    inner = ml.Sequential({"b": L.Linear(1, 1)})
    assert len(ml.Sequential({"a": inner, "a.c": L.Linear(1, 1)}).parameters()) == 4
    with pytest.raises(ml.SettingError, match=r"two parts named 'a\.b'"):
        ml.Sequential({"a": inner, "a.b": L.Linear(1, 1)})


@pytest.mark.parametrize(
    "obtain", [lambda a: a, copy.deepcopy, lambda a: ml.from_json(a.to_json())]
)
def test_lists_and_dicts_in_fields_are_frozen(obtain):
    nest = obtain(Nest({"a": [L.ReLU()]}))
    for change in (
        lambda: nest.parts["a"].append(L.Tanh()),
        lambda: nest.parts.update(b=[]),
        lambda: nest.parts["a"].__setitem__(0, L.Tanh()),
        lambda: delattr(nest, "parts"),
    ):
        with pytest.raises(ml.SettingError, match="cannot be"):
            change()
    longer = nest.replace(parts={"a": nest.parts["a"] + [L.Tanh()]})
    assert longer["parts.a.0"] is nest["parts.a.0"] and len(nest.parts["a"]) == 1


def test_replace_does_not_keep_a_part_that_the_change_outdates():
    block = L.TransformerEncoderLayer(8, 2, 16)
    with pytest.raises(ml.SettingError, match="self_attn is built from nhead: pass self_attn="):
        block.replace(nhead=4)
    changed = block.replace(nhead=4, self_attn=block.self_attn.replace(num_heads=4))
    assert changed.parameters() == block.parameters()
    ml.seed(0)
    assert block.replace(norm_first=True).self_attn is block.self_attn
    later = L.Linear(2, 2)
    ml.seed(0)
    assert later.equals(L.Linear(2, 2))


def test_a_chain_can_be_sliced_and_searched():
    model = ml.Sequential({"a": L.Linear(1, 1), "b": L.ReLU(), "c": L.Linear(1, 2)})
    front = model[:2]
    assert list(front.named_parameters()) == ["a.weight", "a.bias"] and front[0] is model[0]
    assert np.allclose(model[2:].predict(front.predict([1.0])), model.predict([1.0]))
    assert "c.weight" in model and model["c.weight"] in model
    assert "c" not in front and model not in model
