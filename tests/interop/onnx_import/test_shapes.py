"""Free axes, and shapes that are only known at run time."""

import numpy as np
import pytest

from mindlayers.interop import from_onnx
from tests.interop.onnx_import.building import checked, checked_both_ways, model_of, normal, steps

INTEGERS = " ".join(f"n{n} = Constant<value_ints = [{n}]>()" for n in range(6))


def sized(nodes, outputs="float[] y", inputs="float[batch, length, 6] x"):
    return model_of(f"({inputs}) => ({outputs}) {{ {INTEGERS} {nodes} }}")


def test_shape_arithmetic_becomes_free_sizes():
    nodes = """s = Shape(x) b = Gather(s, n0) l = Slice(s, n1, n2) w = Gather(s, n2)
        half = Div(w, n2) rows = Mul(b, l) new = Concat<axis = 0>(rows, n2, half)
        y = Reshape(x, new)"""
    graph = checked(sized(nodes), normal(2, 5, 6), normal(1, 3, 6))
    assert steps(graph) == ["reshape"]
    assert graph.program.steps[0].kwargs == {"shape": ("batch * length", 2, 3)}


def test_a_table_cut_to_the_length_leaves_the_length_plain():
    nodes = """l = Shape<start = 1, end = 2>(x) rows = Slice(table, n0, l) a = Add(x, rows)
        s = Shape<end = 2>(a) new = Concat<axis = 0>(s, n2, n3) y = Reshape(a, new)"""
    model = sized(nodes)
    model.graph.initializer.extend(model_of("() => () {}", table=(9, 6)).graph.initializer)
    graph = checked(model, normal(2, 5, 6), normal(1, 9, 6))
    assert graph.program.steps[-1].kwargs == {"shape": ("batch", "length", 2, 3)}


@pytest.mark.parametrize(
    "arithmetic",
    [
        "d = Sub(l, n5) y = Div(d, n2)",
        "d = Sub(n2, l) y = Div(d, b)",
        "d = Sub(b, l) y = Div(n5, d)",
        "d = Sub(n3, l) y = Mod(d, n4)",
        "d = Sub(n3, l) y = Mod<fmod = 1>(d, n4)",
        "d = Sub(n3, l) y = Abs(d)",
        "c = Less(l, n4) y = Where(c, b, l)",
        "c = Equal(l, n2) y = Where(c, n0, l)",
        "m = Neg(n1) c = Equal(l, m) y = Where(c, n0, l)",
        "m = Min(l, n4, b) y = Max(m, n2)",
        "s = Shape(x) y = ReduceProd(s)",
        "f = Cast<to = 1>(l) r = Sqrt(f) y = Cast<to = 7>(r)",
        "s = Shape(x) m = Reshape(s, n3) y = Gather(m, b)",
    ],
)
def test_arithmetic_on_sizes(arithmetic):
    sizes = "b = Shape<end = 1>(x) l = Shape<start = 1, end = 2>(x) "
    checked(sized(sizes + arithmetic, "int64[] y"), normal(1, 2, 6), normal(2, 9, 6))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize("start", [0, 2, -1, -2, 2**63 - 1])
@pytest.mark.parametrize("stop", [0, 3, -1, 2**31 - 1, -(2**63)])
def test_slices_of_a_free_axis(start, stop, step):
    text = """(float[n] x) => (float[] y, int64[] size) {
        zero = Constant<value_ints = [0]>() y = Slice(x, start, stop, zero, step) size = Shape(y)
    }"""
    graph = from_onnx(model_of(text, start=[start], stop=[stop], step=[step]))
    for x in normal(2), normal(7):
        y, size = graph.predict(x)
        assert y.tolist() == x[start:stop:step].tolist()
        assert size == len(y)


def test_a_size_that_depends_on_values_flows_through_layers_and_shapes():
    text = """(float[n, 4] x, bool[n] keep) => (float[] y, int64[] count) {
        two = Constant<value_ints = [2]>()
        rows = Compress<axis = 0>(x, keep) p = MatMul(rows, w) a = Add(p, b)
        count = Shape<end = 1>(a) twice = Mul(count, two) rest = Constant<value_ints = [3]>()
        new = Concat<axis = 0>(twice, rest) r = Reshape(a, new)
        n = LayerNormalization(r, scale) y = Softmax<axis = 0>(n)
    }"""
    examples = [(normal(n, 4), normal(n) > -0.5) for n in (5, 9)]
    graph = checked(model_of(text, w=(4, 6), b=(6,), scale=(3,)), *examples)
    assert {"Linear", "LayerNorm"} <= set(steps(graph))


def test_a_size_computed_in_floats_can_resize():
    text = """(float[n, 2, h, w] x) => (float[] y) {
        factor = Constant<value_float = 1.7>()
        front = Shape<end = 2>(x) s = Shape<start = 2>(x) f = Cast<to = 1>(s) m = Mul(f, factor)
        i = Cast<to = 7>(m) sizes = Concat<axis = 0>(front, i)
        r = Resize<mode = "linear">(x, , , sizes) c = Conv(r, kernel)
        y = DepthToSpace<blocksize = 2>(c)
    }"""
    checked(model_of(text, kernel=(4, 2, 3, 3)), normal(1, 2, 4, 5), normal(2, 2, 7, 3))


def test_an_input_of_any_rank():
    text = """(float[] x) => (float[] y, int64[] s) {
        p = MatMul(x, w) a = Add(p, b) y = Relu(a) s = Shape(y)
    }"""
    checked(model_of(text, w=(4, 3), b=(3,)), normal(4), normal(2, 5, 4))


def test_axes_named_with_a_question_mark_are_independent():
    model = model_of("(float[a, b] x) => (float[] y) { y = Transpose(x) }")
    for axis in model.graph.input[0].type.tensor_type.shape.dim:
        axis.dim_param = "?"
    checked(model, normal(2, 3))


def test_transposes_that_cancel_vanish():
    turn = "Transpose<perm = [1, 0, 2]>"
    nodes = f"a = {turn}(x) b = {turn}(a) c = {turn}(b) d = {turn}(c) y = Relu(d)"
    assert steps(checked(sized(nodes), normal(2, 5, 6))) == ["ReLU"]


def test_branches():
    branches = """If<then_branch = a() => (float[] t) { t = Relu(x) },
                     else_branch = b() => (float[] e) { e = Neg(x) }>"""
    nodes = f"w = Shape<start = 2>(x) c = Greater(w, n5) y = {branches}(c)"
    assert steps(checked(sized(nodes), normal(2, 5, 6))) == ["ReLU"]
    nodes = f"l = Shape<start = 1, end = 2>(x) c = Greater(l, n3) y = {branches}(c)"
    checked(sized(nodes), normal(2, 5, 6), normal(2, 2, 6))


def test_sequences():
    nodes = """one = Constant<value_int = 1>()
        parts = SplitToSequence<axis = 2, keepdims = 0>(x) first = SequenceAt(parts, one)
        fewer = SequenceErase(parts) more = SequenceInsert(fewer, first, one)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(more) n = SequenceLength(fewer)"""
    checked(sized(nodes, "float[] y, int64[] n"), normal(2, 5, 6))


def test_inputs_by_name_and_metadata():
    text = (
        "(float[n] b, float[n] a) => (float[] d, float[] same) { d = Sub(b, a) same = Identity(a) }"
    )
    graph = from_onnx(model_of(text))
    difference, same = graph.predict(a=np.float32([1]), b=np.float32([5]))
    assert (difference, same) == (4, 1)
    assert graph.metadata["onnx"] == {"opset": 18, "outputs": ["d", "same"]}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ReduceMax<keepdims = 0>(x, given)",
        "y = Unsqueeze(x, given)",
        "y = Slice(x, given, ends, axes, given)",
        "one = Gather(given, zero) y = CumSum<reverse = 1>(x, one)",
        "one = Gather(given, zero) fill = Cast<to = 1>(one) y = Pad(x, ends, fill, last)",
    ],
)
def test_computed_settings_go_out_again(nodes, tmp_path):
    text = f"(float[n, 3, 4] x, int64[2] given) => (float[] y) {{ {nodes} }}"
    model = model_of(text, zero=0, ends=[3, 0], axes=[1, 2], last=[-1])
    examples = [(normal(2, 3, 4), np.array(given)) for given in ([1, -1], [-2, 2], [2, 1])]
    checked_both_ways(model, tmp_path, *examples)
