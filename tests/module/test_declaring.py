import copy
import dataclasses
import inspect
import pickle
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops


class Gate(ml.Layer, type="tests.Gate"):
    size: Annotated[int, ml.Min(1)]
    mode: Literal["soft", "hard"] = "soft"
    taps: list[int] = dataclasses.field(default_factory=list)
    gain: ml.Parameter = ml.param(lambda s: (s.size,), init=0.5)
    inner: L.Linear = ml.child(lambda s: L.Linear(s.size, s.size))

    def validate(self):
        if len(self.taps) > self.size:
            raise ml.SettingError("expected no more taps than the size")

    def forward(self, x):
        return self.inner(x) * ops.sigmoid(self.gain)


def test_fields_give_the_constructor_the_repr_and_the_signature():
    gate = Gate(np.int64(3), "hard", name="g")
    assert type(gate.size) is int
    assert repr(gate) == "Gate(size=3, mode='hard', name='g')"
    assert list(inspect.signature(Gate).parameters)[:3] == ["size", "mode", "taps"]
    assert list(gate.named_parameters()) == ["gain", "inner.weight", "inner.bias"]
    assert gate.gain.numpy().tolist() == [0.5] * 3
    assert gate.taps is not Gate(3).taps


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Gate(0), r"Gate: size: expected .*1.* found 0"),
        (lambda: Gate(2.0), r"Gate: size: expected .* found 2.0"),
        (lambda: Gate(True), r"size: expected"),
        (lambda: Gate(2, "firm"), r"mode: expected .*'soft'.* found 'firm'"),
        (lambda: Gate(), "expected a value for size"),
        (lambda: Gate(2, size=2), "size was given twice"),
        (lambda: Gate(2, sise=2), "unknown setting 'sise'"),
        (lambda: Gate(2, "soft", [], 4), "at most 3 positional"),
        (lambda: Gate(1, taps=[1, 2]), "Gate: expected no more taps"),
        (lambda: Gate(2, gain=np.ones(3)), r"gain: expected shape \(2,\), found \(3,\)"),
        (lambda: Gate(2, precision="float8"), "expected a precision"),
        (lambda: L.Linear(2, 2, bias=False), "use_bias=False"),
        (lambda: L.Linear(2, 2, use_bias=False, bias=np.ones(2)), "bias: expected None"),
        (lambda: L.Linear(2**40, 2**40), "Linear: weight: expected a shape that some memory"),
        (lambda: L.Linear(2, 2, device="cuda"), "use_device"),
        (lambda: ml.Sequential([L.ReLU]), "layers: expected"),
        (lambda: ml.Sequential([L.ReLU(name="a"), L.ReLU(name="a")]), "two layers named 'a'"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises(ml.SettingError, match=message):
        make()


def test_what_could_not_be_saved_is_refused_when_the_class_is_defined():
    with pytest.raises(ml.SettingError, match=r"Hook\.function: expected a type that can be saved"):

        class Hook(ml.Layer):
            function: Callable

    with pytest.raises(ml.SettingError, match="every layer has this name"):

        class Clash(ml.Layer):
            metadata: dict

    with pytest.raises(ml.SettingError, match="dotted type"):

        class Plain(ml.Layer, type="Linear"):
            pass


def test_a_subclass_is_not_saved_as_its_parent():
    class Doubled(L.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(ml.MindLayersError, match="Doubled"):
        Doubled(2, 2).to_json()


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("size", "replace"), ("gain", "assign"), ("precision", "set_precision"), ("extra", "declare")],
)
def test_fields_are_frozen(name, remedy):
    with pytest.raises(ml.MindLayersError, match=remedy):
        setattr(Gate(2), name, 1)


def test_replace_shares_what_it_does_not_change():
    gate = Gate(2)
    hard = gate.replace(mode="hard")
    assert (gate.mode, hard.mode) == ("soft", "hard")
    assert hard.gain is gate.gain and hard.inner is gate.inner


def test_parts_are_found_by_position_and_dotted_name():
    gate = Gate(2)
    model = ml.Sequential({"encoder": gate, "out.put": L.ReLU()})
    assert model[0] is gate and model[-1] is model["out.put"]
    assert model["encoder.inner"] is gate.inner and model["encoder.gain"] is gate.gain
    with pytest.raises(ml.MindLayersError, match=r"no part 'decoder'.*'encoder'"):
        model["decoder"]
    with pytest.raises(IndexError):
        model[2]


def test_an_error_names_the_layer_its_place_and_both_shapes():
    model = ml.Sequential({"encoder": ml.Sequential([L.ReLU(), Gate(3)])})
    for run in model, model.predict:
        with pytest.raises(ml.InputError) as error:
            run(np.ones((2, 5)))
        assert str(error.value) == (
            "Linear at 'encoder.1.inner': expected an input of shape (..., 3), found (2, 5)"
        )


@pytest.mark.parametrize("bad", ["text", np.array(["a"]), [[1, 2], [3]], None, {"a": 1}])
def test_an_input_that_is_no_array_of_numbers_is_refused(bad):
    with pytest.raises(ml.InputError, match="Linear"):
        L.Linear(2, 2).predict(bad)


def test_too_many_inputs_are_refused():
    with pytest.raises(ml.InputError, match=r"Linear: expected the inputs \(x\), found 2"):
        L.Linear(2, 2)(np.ones(2), np.ones(2))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_keep_ties_and_share_nothing(clone):
    first = L.Linear(2, 2).freeze()
    model = ml.Sequential([first, L.Linear(2, 2, weight=first.weight), L.BatchNorm1d(2), first])
    model.metadata["classes"] = ["a"]
    twin = clone(model)
    assert twin.equals(model) and twin.metadata == model.metadata
    assert twin[0] is twin[3] and twin[0].weight is twin[1].weight
    twin[0].weight.assign(np.zeros((2, 2)))
    assert not twin.equals(model)


def test_equals_sees_settings_bits_freezing_and_sharing():
    layer = L.Linear(2, 2, weight=np.zeros((2, 2)), bias=[np.nan, 0])
    assert layer.equals(copy.deepcopy(layer)) and layer != copy.deepcopy(layer)
    assert not layer.equals(layer.replace(weight=-np.zeros((2, 2))))
    assert not layer.equals(layer.replace(name="other"))
    assert not layer.equals(copy.deepcopy(layer).freeze())
    assert not layer.equals("Linear")
    shared, apart = ml.Sequential([layer, layer]), ml.Sequential([layer, copy.deepcopy(layer)])
    assert not shared.equals(apart) and not apart.equals(shared)


def test_a_parameter_is_read_only_and_assign_copies():
    weight = L.Linear(2, 1).weight
    values = np.array([[1.0, 2.0]])
    weight.assign(values)
    values[:] = 0
    assert weight.dtype == "float32" and weight.numpy().tolist() == [[1, 2]]
    assert not weight.numpy().flags.writeable
    with pytest.raises(ml.InputError, match=r"shape \(1, 2\), found \(2,\)"):
        weight.assign([1, 2])


def test_a_seed_fixes_the_initial_weights():
    ml.seed(7)
    first, second = L.Linear(64, 200), L.Linear(64, 200)
    ml.seed(7)
    assert first.equals(L.Linear(64, 200)) and not first.equals(second)
    values = first.weight.numpy()
    assert abs(values).max() <= 1 / 8 and values.std() == pytest.approx(1 / 8 / 3**0.5, rel=0.02)


def test_summary_counts_shared_weights_once_and_escapes_names():
    layer = L.Linear(3, 3, name="fc\x1b[2J")
    text = ml.Sequential([layer, layer]).summary(np.ones((5, 3)))
    assert "used 2 times" in text and "(5, 3)" in text and "\x1b" not in text
    assert text.endswith("12 parameters, 12 trainable, 48 bytes")


def test_a_field_may_share_its_name_with_classify_or_up_to():
    class Head(ml.Layer, type="tests.NamedLikeMethods"):
        up_to: int
        classify: ml.Layer = ml.child(lambda layer: L.Linear(2, layer.up_to))

        def forward(self, x):
            return self.classify(x)[: self.up_to]

    assert ml.from_json(Head(3).to_json()).predict(np.ones(2)).shape == (3,)
