import numpy as np
import pytest
from onnx import helper, numpy_helper

import mindlayers as ml
from mindlayers.interop import from_onnx
from tests.interop.onnx_import.building import checked, model_of, normal, steps

NUMBERS = """
    half = Constant<value_float = 0.5>()
    one = Constant<value_float = 1.0>()
    two = Constant<value_float = 2.0>()
    three = Constant<value_float = 3.0>()
    eps = Constant<value_float = 0.01>()
    root = Constant<value_float = 1.4142135>()
    inverse = Constant<value_float = 0.70710677>()
    slope = Constant<value_float = 0.7978845608>()
    cubic = Constant<value_float = 0.044715>()
"""
CENTRED = "m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) "
DEVIATION = "v = ReduceMean<axes = [-1]>(s) e = Add(v, eps) d = Sqrt(e) "
TOTAL = "e = Exp(s) axis = Constant<value_ints = [1]>() t = ReduceSum(e, axis)"
ERF = "e = Erf(s) g = Add(e, one) "
TANH = "t = Tanh(s) g = Add(one, t) h = Mul(half, x) y = Mul(h, g)"


def spelt(nodes):
    text = f"(float[batch, 4, 4] x) => (float[] y) {{ {NUMBERS} {nodes} }}"
    model = model_of(text, 13, w=(4,), b=(4,), matrix=(4, 4), column=(4, 1))
    return checked(model, normal(2, 4, 4), normal(3, 4, 4) * 3)


@pytest.mark.parametrize(
    ("nodes", "layer"),
    [
        ("p = MatMul(x, matrix) y = Add(b, p)", "Linear"),
        ("t = Transpose(matrix) p = MatMul(x, t) y = Add(p, b)", "Linear"),
        (f"s = Div(x, root) {ERF} p = Mul(x, g) y = Mul(p, half)", "GELU"),
        (f"s = Mul(inverse, x) {ERF} h = Mul(x, half) y = Mul(h, g)", "GELU"),
        (f"s = Div(x, root) {ERF} h = Mul(half, g) y = Mul(x, h)", "GELU"),
        (f"p = Pow(x, three) q = Mul(p, cubic) r = Add(x, q) s = Mul(r, slope) {TANH}", "GELU"),
        (
            "p = Mul(x, cubic) q = Mul(p, x) r = Add(one, q) u = Mul(x, slope) s = Mul(u, r) "
            + TANH,
            "GELU",
        ),
        ("s = Sigmoid(x) y = Mul(s, x)", "SiLU"),
        (f"m = ReduceMax<axes = [1]>(x) s = Sub(x, m) {TOTAL} y = Div(e, t)", "Softmax"),
        (f"s = Identity(x) {TOTAL} l = Log(t) y = Sub(s, l)", "LogSoftmax"),
        ("s = Softplus(x) t = Tanh(s) y = Mul(x, t)", "Mish"),
        ("s = HardSigmoid<alpha = 0.16666667>(x) y = Mul(x, s)", "Hardswish"),
        (f"{CENTRED} s = Pow(c, two) {DEVIATION} y = Div(c, d)", "LayerNorm"),
        (
            f"{CENTRED} s = Mul(c, c) {DEVIATION} n = Div(c, d) a = Mul(w, n) y = Add(a, b)",
            "LayerNorm",
        ),
        (f"s = Pow(x, two) {DEVIATION} r = Reciprocal(d) n = Mul(x, r) y = Mul(n, w)", "RMSNorm"),
    ],
)
def test_a_layer_that_is_spelt_out_becomes_that_layer(nodes, layer):
    assert steps(spelt(nodes)) == [layer]


@pytest.mark.parametrize(
    ("nodes", "layer"),
    [
        (f"s = Div(x, two) {ERF} p = Mul(x, g) y = Mul(p, half)", "GELU"),
        (f"s = Div(x, root) {ERF} y = Mul(x, g)", "GELU"),
        (f"p = Pow(x, two) q = Mul(p, cubic) r = Add(x, q) s = Mul(r, slope) {TANH}", "GELU"),
        ("n = Neg(x) s = Sigmoid(n) y = Mul(s, x)", "SiLU"),
        (f"s = Neg(x) {TOTAL} l = Log(t) y = Sub(x, l)", "LogSoftmax"),
        ("s = HardSigmoid(x) y = Mul(x, s)", "Hardswish"),
        (
            f"m = ReduceMean<axes = [1]>(x) c = Sub(x, m) s = Mul(c, c) {DEVIATION} y = Div(c, d)",
            "LayerNorm",
        ),
        (f"{CENTRED} s = Mul(c, c) {DEVIATION} y = Div(x, d)", "LayerNorm"),
        ("s = Mul(x, x) v = ReduceMean<axes = [1]>(s) d = Sqrt(v) y = Div(x, d)", "RMSNorm"),
    ],
)
def test_a_near_miss_stays_as_it_is(nodes, layer):
    assert layer not in steps(spelt(nodes))


def test_a_weight_on_another_axis_is_not_a_bias_or_a_scale():
    assert steps(spelt("p = MatMul(x, matrix) y = Add(p, column)")) == ["Linear", "add"]
    norm = f"{CENTRED} s = Mul(c, c) {DEVIATION} n = Div(c, d) y = Mul(n, column)"
    assert steps(spelt(norm)) == ["LayerNorm", "multiply"]


def test_a_product_that_is_read_twice_is_computed_once():
    assert steps(spelt("p = MatMul(x, matrix) q = Add(p, b) y = Mul(p, q)")).count("Linear") == 1


def test_a_constant_that_raises_the_rank_is_kept():
    text = "(float[n] x) => (float[] y) { s = Sigmoid(x) p = Mul(x, s) y = Mul(p, val_1) }"
    checked(model_of(text, val_1=np.ones((1, 1), np.float32)), normal(3))


@pytest.mark.parametrize(
    ("masking", "fused"),
    [
        ("m = Identity(s)", True),
        ("m = Add(s, bias)", True),
        ("m = Add(bias, s)", True),
        ("m = Where(seen, s, lowest)", True),
        ("hidden = Not(seen) a = Where(hidden, lowest, s) m = Add(a, bias)", True),
        ("small = Constant<value_float = -3.0>() m = Where(seen, s, small)", False),
        ("m = Mul(s, bias)", False),
    ],
)
def test_attention(masking, fused):
    text = f"""(float[b, 2, n, 4] q, float[b, 2, m, 4] k, float[b, 2, m, 3] v,
                float[b, 1, 1, m] bias, bool[n, m] seen) => (float[] y) {{
        lowest = Constant<value_float = -3.4028235e38>()
        scale = Constant<value_float = 0.3>()
        t = Transpose<perm = [0, 1, 3, 2]>(k) p = MatMul(q, t) s = Mul(p, scale)
        {masking}
        w = Softmax(m) y = MatMul(w, v)
    }}"""
    seen = normal(5, 6) > 0
    seen[0] = False
    inputs = normal(3, 2, 5, 4), normal(3, 2, 6, 4), normal(3, 2, 6, 3), normal(3, 1, 1, 6), seen
    assert ("attention" in steps(checked(model_of(text), inputs))) == fused


def test_attention_with_shared_keys_broadcasts():
    text = """(float[2, 5, 4] q, float[1, 4, 6] k, float[1, 6, 3] v) => (float[] y) {
        p = MatMul(q, k) w = Softmax(p) y = MatMul(w, v)
    }"""
    checked(model_of(text), (normal(2, 5, 4), normal(1, 4, 6), normal(1, 6, 3)))


@pytest.mark.parametrize(
    "head",
    ["t = Transpose(table) y = MatMul(e, t)", "y = MatMul(e, val_7)", "y = MatMul(e, val_8)"],
)
def test_a_tied_output_layer_shares_the_embedding(head):
    table = normal(9, 4)
    text = f"(int64[n] ids) => (float[] y) {{ e = Gather(table, ids) {head} }}"
    model = model_of(text, table=table, val_7=table.T, val_8=(table + (table == table[0, 0])).T)
    graph = checked(model, np.array([0, 8, -1, -9]))
    assert steps(graph)[-2:] == ["Embedding", "Linear"]
    assert len(graph.parameters()) == (2 if "val_8" in head else 1)


def test_a_weight_read_in_two_layouts_stays_one_parameter():
    text = "(float[n, 4] x) => (float[] y) { h = MatMul(x, w) y = Gemm<transB = 1>(h, w) }"
    assert len(checked(model_of(text, w=(4, 3)), normal(2, 4)).parameters()) == 1


def test_weights_train_and_constants_do_not():
    text = """(float[n, 4] x) => (float[] y) {
        a = Mul(x, gain) b = Mul(a, temperature) c = Add(b, val_3) d = Mul(c, causal)
        e = Add(d, zero_bias) f = Max(e, floor) y = Div(f, pixel_std)
    }"""
    model = model_of(
        text,
        gain=(4,),
        pixel_std=(4,),
        temperature=np.float32(2),
        val_3=np.float32(1),
        causal=np.tril(np.ones((4, 4), np.float32)),
        zero_bias=np.zeros(4, np.float32),
        floor=np.full(4, -np.inf, np.float32),
    )
    parameters = checked(model, normal(4, 4)).named_parameters()
    assert list(parameters) == ["gain", "temperature", "zero_bias"]
    assert all(parameter.trainable for parameter in parameters.values())


def test_weights_in_constant_nodes_train():
    model = model_of("(float[n, 4] x) => (float[] y) { p = MatMul(x, w) y = Add(p, b) }")
    for name, shape in ("b", (3,)), ("w", (4, 3)):
        value = numpy_helper.from_array(normal(*shape))
        model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=value))
    assert steps(checked(model, normal(2, 4))) == ["Linear"]


def test_tensors_that_were_stored_once_for_being_equal_part_ways():
    text = """(float[n, 3] x) => (float[] y) {
        second = Identity(ones)
        a = BatchNormalization(x, ones, zeros, zeros, ones)
        y = BatchNormalization(a, second, zeros, zeros, ones)
    }"""
    graph = from_onnx(model_of(text, ones=np.ones(3, np.float32), zeros=np.zeros(3, np.float32)))
    first, second = graph[0], graph[1]
    with ml.Tape(training=True):
        graph(normal(8, 3) + 5)
    assert first.running_mean.numpy().min() > 0.4
    assert abs(second.running_mean.numpy()).max() < 1e-6
    assert first.bias.trainable
    assert not first.bias.numpy().any()
    assert not np.shares_memory(first.weight.numpy(), second.weight.numpy())


def test_dropout_acts_only_in_training():
    text = """(float[n] x) => (float[] y) {
        ratio = Constant<value_float = 0.25>() y = Dropout(x, ratio)
    }"""
    graph = checked(model_of(text), normal(5))
    with ml.Tape(training=True):
        assert (graph(np.ones(4000, np.float32)).numpy() == 0).mean() == pytest.approx(0.25, 0.1)


def test_names_stay_distinct():
    text = """(float[n, 3] x) => (float[] y) {
        a = MatMul(x, fc_weight) b = Add(a, fc_bias) c = Relu(b) d = Relu(c) y = Mul(d, other)
    }"""
    model = model_of(text, fc_weight=(3, 3), fc_bias=(3,), other=(3,))
    model.graph.initializer[2].name = model.graph.node[-1].input[1] = "fc.weight"
    graph = checked(model, normal(2, 3))
    assert list(graph.parts) == ["fc", "relu", "relu_1", "fc.weight_1"]


def test_nothing_is_left_over():
    text = "(float[n, 4] x) => (float[] y) { p = MatMul(x, w) y = Add(p, b) }"
    with ml.track_leaks() as leaks:
        graph = from_onnx(model_of(text, w=(4, 3), b=(3,)))
        assert graph[0].weight.ref_count == 1
        graph.free_ref()
    assert not leaks


def test_gelu_with_constants_rounded_to_float16():
    text = """(float16[n] x) => (float16[] y) {
        s = Div(x, val_1) e = Erf(s) g = Add(e, val_2) p = Mul(x, g) y = Mul(p, val_3)
    }"""
    numbers = {f"val_{i}": np.float16(n) for i, n in enumerate((2**0.5, 1, 0.5), 1)}
    assert steps(from_onnx(model_of(text, **numbers))) == ["GELU"]


def test_a_softmax_of_weights_is_not_attention():
    text = "(float[3, 4] x) => (float[] y) { p = Softmax(logits) y = MatMul(p, x) }"
    assert steps(checked(model_of(text, logits=(2, 3)), normal(3, 4))) == ["Softmax", "matmul"]
