"""What ONNX's node cases leave out: older opsets, realistic settings, and other types."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import mindlayers as ml
from mindlayers.interop import from_onnx
from mindlayers.interop._onnx_import.model import DTYPES
from tests.interop.onnx_import.building import (
    checked,
    checked_both_ways,
    model_of,
    normal,
    reference,
    steps,
)

IMAGE = "(float[n, 4, h, w] x) => (float[] y)"
IMAGES = normal(2, 4, 7, 9), normal(1, 4, 10, 6)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis = 2>(x)"),
        (11, "y = Hardmax<axis = -2>(x)"),
        (7, "y = Clip<min = -0.5>(x)"),
        (7, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 3, 0], mode = "reflect">(x)'),
        (7, "y = Pad<pads = [0, 1, 1, 2, 0, 0, -3, 0], value = 2.5>(x)"),
        (7, "y = Slice<starts = [1, -4], ends = [3, 1000], axes = [1, 3]>(x)"),
        *(
            (
                11,
                f"from = Constant<value = int64[2] {{{start}, -2}}>() "
                "to = Constant<value = int64[2] {-200, -200}>() "
                "axes = Constant<value = int64[2] {1, 2}>() "
                "by = Constant<value = int64[2] {-1, -2}>() "
                "half = Slice(x, from, to, axes, by) y = Slice(half, from, to, axes, by)",
            )
            for start in (-3, -100)
        ),
        *(
            (
                11,
                "roi = Constant<value = float[0] {}>() "
                f"scales = Constant<value = float[4] {{1, 1, {scales}}}>() "
                'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", '
                'nearest_mode = "floor">(x, roi, scales)',
            )
            for scales in ("2, 3", "0.5, 1.5", "1.7, 0.6")
        ),
        (7, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
        (7, "a = Unsqueeze<axes = [0, 3]>(x) y = Squeeze<axes = [3]>(a)"),
        (7, "y = ReduceSum<axes = [1, 3], keepdims = 0>(x)"),
        (7, "y, i = TopK<k = 2, axis = 1>(x)"),
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)"),
        (9, 's = Constant<value = float[4] {1, 1, 2, 1.5}>() y = Upsample<mode = "linear">(x, s)'),
        (10, "s = Constant<value = float[4] {1, 1, 0.6, 0.6}>() y = Resize(x, s)"),
        (10, "s = Constant<value = float[4] {1, 1, 0.6, 2.5}>() y = Resize(x, s)"),
        (
            13,
            's = Constant<value = float[4] {1, 1, 0.7, 1.3}>() y = Resize<mode = "cubic">(x, , s)',
        ),
        (7, "y = Dropout<ratio = 0.3>(x)"),
        (7, "v = Abs(w) y = BatchNormalization(x, w, b, b, v)"),
        (7, "y = LRN<size = 3, alpha = 0.5>(x)"),
        (7, "y = PRelu(x, slopes)"),
        (18, "y = GroupNormalization<num_groups = 2>(x, pair, pair)"),
        (21, "y = GroupNormalization<num_groups = 2>(x, w, b)"),
        (7, 'y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], auto_pad = "SAME_LOWER">(x)'),
        (
            10,
            "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], "
            "ceil_mode = 1, count_include_pad = 1>(x)",
        ),
        (12, "m, i = MaxPool<kernel_shape = [2, 2], storage_order = 1>(x) y = Cast<to = 1>(i)"),
        (12, "m, i = MaxPool<kernel_shape = [2, 3], strides = [2, 2]>(x) y = Cast<to = 1>(i)"),
    ],
)
def test_older_and_unusual_forms(opset, nodes):
    weights = {"w": (4,), "b": (4,), "pair": (2,), "slopes": (4, 1, 1)}
    checked(model_of(f"{IMAGE} {{ {nodes} }}", opset, **weights), *IMAGES)


def test_a_local_response_norm_of_even_size():
    model = model_of(f"{IMAGE} {{ y = LRN<size = 2, alpha = 1.0, beta = 1.0>(x) }}")
    x = IMAGES[0]
    squares = x**2 + np.pad(x[:, 1:] ** 2, [(0, 0), (0, 1), (0, 0), (0, 0)])
    np.testing.assert_allclose(from_onnx(model).predict(x), x / (1 + squares / 2), 1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    rank, groups, transposed = rng.integers(1, 4), int(rng.integers(1, 3)), seed % 2
    kernel, strides, dilations = (rng.integers(1, top, rank).tolist() for top in (4, 3, 3))
    settings = {"strides": strides, "group": groups}
    if seed % 8 < 5:
        settings.update(pads=rng.integers(0, 2, 2 * rank).tolist(), dilations=dilations)
    elif seed % 8 == 5:
        settings["output_shape"] = [5 * s + k - s - seed % 3 for s, k in zip(strides, kernel)]
    else:
        kernel = list(map(max, kernel, strides))
        settings["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    if seed % 8 == 1:
        settings["output_padding"] = [stride - 1 for stride in strides]
    weight = (2 * groups, 3, *kernel) if transposed else (3 * groups, 2, *kernel)
    axes = ", ".join("abc"[:rank])
    text = f"(float[n, {2 * groups}, {axes}] x) => (float[] y) {{}}"
    model = model_of(text, w=weight, b=(3 * groups,))
    operator = "ConvTranspose" if transposed else "Conv"
    model.graph.node.append(helper.make_node(operator, ["x", "w", "b"], ["y"], **settings))
    graph = checked(model, normal(2, 2 * groups, *(5,) * rank), tolerance=1e-4)
    assert all(parameter.trainable for parameter in graph.parameters())
    assert len(graph.parameters()) == 2


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "gates", "rest", "attributes"),
    [
        ("RNN", 1, "", ""),
        ("GRU", 3, "", ""),
        ("GRU", 3, "", "linear_before_reset = 1,"),
        ("LSTM", 4, "", ""),
        ("LSTM", 4, ", state, peepholes", ""),
    ],
)
def test_recurrent_networks_with_lengths_and_states(operator, gates, rest, attributes, direction):
    count = 2 if direction == "bidirectional" else 1
    text = f"""(float[steps, n, 3] x, int32[n] lengths, float[{count}, n, 4] state)
        => (float[] y, float[] last) {{
        y, last = {operator}<{attributes} hidden_size = 4, direction = "{direction}">
            (x, w, r, b, lengths, state {rest})
    }}"""
    rows = 4 * gates
    shapes = {"w": (rows, 3), "r": (rows, 4), "b": (2 * rows,), "peepholes": (12,)}
    model = model_of(text, **{name: (count, *shape) for name, shape in shapes.items()})
    graph = checked(model, (normal(5, 2, 3), np.int32([5, 3]), normal(count, 2, 4)))
    assert (operator.lower() if direction == "reverse" else operator) in steps(graph)


def test_recurrent_activations():
    text = """(float[steps, n, 3] x) => (float[] y) {
        y = LSTM<hidden_size = 4, activations = ["HardSigmoid", "Softsign", "Softsign"]>(x, w, r)
    }"""
    checked(model_of(text, w=(1, 16, 3), r=(1, 16, 4)), normal(5, 2, 3))


def test_quantised_weights():
    text = """(float[n, 4] x) => (float[] y, float[] z) {
        w = DequantizeLinear(whole, scales) y = MatMul(x, w)
        q, scale, zero = DynamicQuantizeLinear(x) i = MatMulInteger(q, other, zero)
        f = Cast<to = 1>(i) z = Mul(f, scale)
    }"""
    whole = (normal(4, 3) * 20).astype(np.int8)
    model = model_of(text, whole=whole, other=-whole, scales=abs(normal(3)))
    graph = checked(model, normal(5, 4))
    assert sorted(p.dtype for p in graph.parameters()) == ["int8", "int8"]


@pytest.mark.parametrize("dtype", ["float16", "float64", "bfloat16"])
def test_other_precisions_are_kept(dtype):
    code = {"float64": TensorProto.DOUBLE}.get(dtype) or getattr(TensorProto, dtype.upper())
    kind = helper.tensor_dtype_to_np_dtype(code)
    text = f"""({TensorProto.DataType.Name(code).lower()}[n, 4] x) => (float[] y) {{
        p = MatMul(x, w) a = Add(p, b) y = Add(a, x)
    }}"""
    w, b, x = (normal(*shape).astype(kind) for shape in ((4, 4), (4,), (2, 4)))
    graph = ml.from_json(from_onnx(model_of(text, w=w, b=b)).to_json())
    w, b, x = (array.astype(np.float64) for array in (w, b, x))
    assert {parameter.dtype for parameter in graph.parameters()} == {dtype}
    np.testing.assert_array_equal(graph[0].weight.numpy(), w.T)
    assert graph(x).dtype == dtype
    tolerance = 1e-12 if dtype == "float64" else 0.05
    np.testing.assert_allclose(graph.predict(x), x @ w + b + x, atol=tolerance)


def test_local_functions_are_expanded():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "acme": 1]>
        model (float[n] x) => (float[n] y) { a = acme.Leak<slope = 0.3>(x) y = Neg(a) }
        <domain: "acme", opset_import: ["": 18]>
        Leak <slope> (v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }
    """)
    assert steps(checked(model, normal(5))) == ["LeakyReLU", "negative"]


def with_functions(calls, functions, opsets='"": 18, "acme": 1'):
    header = f"<ir_version: 10, opset_import: [{opsets}]>"
    graph = f"model (float[n, 3, 2] x) => (float[n, 3, 2] y) {{ {calls} }}"
    defined = [
        f'<domain: "acme", opset_import: ["": {opset}, "acme": 1]> {text}'
        for opset, text in functions
    ]
    return onnx.parser.parse_model("\n".join([header, graph, *defined]))


LEAK = "Leak <slope: float = 0.5> (v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }"
TWICE = """Twice <first> (v) => (w) {
    u = acme.Leak<slope: float = @first>(v) w = acme.Leak(u)
}"""
SOFTMAX = "Soft (v) => (w) { w = Softmax(v) }"


@pytest.mark.parametrize(
    ("call", "slope"),
    [("Leak", 0.5), ("Leak<slope = 0.25>", 0.25), ("Twice<first = 4.0>", 2), ("Twice", 0.25)],
)
@pytest.mark.parametrize("opset", [16, 18])
def test_a_function_has_its_own_defaults_and_opset(call, slope, opset):
    model = with_functions(f"y = acme.{call}(x)", [(opset, LEAK), (18, TWICE)])
    before, x = model.SerializeToString(), normal(2, 3, 2)
    graph = checked(model, x)
    np.testing.assert_array_equal(graph.predict(x), np.where(x > 0, x, slope * x))
    assert model.SerializeToString() == before


def test_a_function_keeps_the_meaning_of_its_opset():
    alone = with_functions("y = acme.Soft(x)", [(11, SOFTMAX)], '"acme": 1')
    np.testing.assert_allclose(from_onnx(alone).predict(normal(2, 3, 2)).sum((1, 2)), 1, 1e-6)
    with pytest.raises(ml.FormatError, match=r"'Soft' is of opset 11 .* 18, .* 'Softmax'"):
        from_onnx(with_functions("y = acme.Soft(x)", [(11, SOFTMAX)]))


def test_a_function_that_calls_itself_is_refused():
    model = with_functions("y = acme.Again(x)", [(18, "Again (v) => (w) { w = acme.Again(v) }")])
    with pytest.raises(ml.FormatError, match="calls itself"):
        from_onnx(model)


@pytest.mark.parametrize("code", DTYPES, ids=DTYPES.get)
def test_values_that_are_stored_one_by_one(code):
    wanted = np.array([0, 1, -3, 100]).astype(helper.tensor_dtype_to_np_dtype(code))
    model = model_of("() => (float[] y) { y = Identity(w) }")
    model.graph.initializer.append(helper.make_tensor("w", code, [4], wanted))
    assert not model.graph.initializer[0].raw_data
    assert from_onnx(model).predict().tolist() == wanted.tolist()


@pytest.mark.parametrize("scale", [1 / 6, 1 / 3, 2 / 3, 4 / 3, 5 / 3])
@pytest.mark.parametrize("opset", [11, 19])
def test_nearest_pixels_for_a_scale_that_float32_cannot_hold(scale, opset):
    text = f"""{IMAGE} {{
        y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, roi, s)
    }}"""
    model = model_of(text, opset, roi=np.float32([]), s=np.float32([1, 1, scale, scale]))
    checked(model, normal(1, 4, 21, 30))


@pytest.mark.parametrize("computed", ["start", "step", "both"])
def test_a_computed_slice_backwards_from_before_the_start(computed):
    names = {"start": "s, e, a, back", "step": "early, e, a, p", "both": "s, e, a, p"}[computed]
    text = f"(float[n] x, int64[1] s, int64[1] p) => (float[] y) {{ y = Slice(x, {names}) }}"
    model = model_of(text, e=[-99], a=[0], back=[-1], early=[-9])
    checked(model, *((normal(5), np.int64([start]), np.int64([-1])) for start in (-9, -2, 3)))


@pytest.mark.parametrize("stage", range(4))
def test_each_stage_of_capped_attention(stage):
    text = f"""(float[1, 2, n, 4] q) => (float[] y, float[] scores) {{
        y, , , scores = Attention<softcap = 0.5, qk_matmul_output_mode = {stage}>(q, q, q, mask)
    }}"""
    checked(model_of(text, 23, mask=(3, 3)), normal(1, 2, 3, 4))


def test_valid_pooling_takes_whole_windows_even_with_ceil_mode():
    nodes = 'y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "VALID"{}>(x)'
    rounded, plain = (model_of(f"{IMAGE} {{ {nodes.format(s)} }}") for s in (", ceil_mode = 1", ""))
    x = IMAGES[0]
    np.testing.assert_array_equal(from_onnx(rounded).predict(x), reference(plain, x)[0])


def test_sparse_weights():
    model = model_of("(float[n, 2] x) => (float[] y) { y = MatMul(x, w) }")
    values = helper.make_tensor("w", TensorProto.FLOAT, [3], [1, 2, 3])
    places = helper.make_tensor("", TensorProto.INT64, [3], [0, 2, 4])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    assert from_onnx(model).predict([[1, 10]]).tolist() == [[1, 30, 2]]
    model.graph.sparse_initializer[0].dims[:] = [2**28, 2**28]
    with pytest.raises(ml.FormatError, match="sparse tensor 'w'"):
        from_onnx(model)


def test_attention_with_a_cache_and_free_lengths():
    text = """(float[b, n, 8] q, float[b, n, 4] k, float[b, 1, past, 4] cache)
        => (float[] y, float[] keys) {
        y, keys, values = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 1>
            (q, k, k, , cache, cache)
    }"""
    model = model_of(text, 23)
    graph = from_onnx(model)
    for n, past in (3, 2), (1, 6):
        inputs = {"q": normal(2, n, 8), "k": normal(2, n, 4), "cache": normal(2, 1, past, 4)}
        for ours, theirs in zip(
            graph.predict(**inputs), ReferenceEvaluator(model).run(None, inputs)
        ):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_recurrent_module_assembled_twice_is_one_layer():
    text = """(float[steps, n, 3] x) => (float[] y) {
        front = Constant<value_ints = [0]>()
        w1 = Unsqueeze(w, front) r1 = Unsqueeze(r, front)
        first, last = RNN<hidden_size = 3>(x, w1, r1)
        w2 = Unsqueeze(w, front) r2 = Unsqueeze(r, front) y = RNN<hidden_size = 3>(last, w2, r2)
    }"""
    graph = checked(model_of(text, w=(3, 3), r=(3, 3)), normal(5, 2, 3))
    assert steps(graph).count("RNN") == 2
    assert len(graph.parameters()) == 2


def test_a_region_that_the_model_computes_exports_again(tmp_path):
    text = """(float[1, 2, h, w] x, float[8] region) => (float[] y) {
        y = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize",
                   extrapolation_value = 9.0>(x, region, , sizes) }"""
    regions = np.float32([[0, 0, 0.1, 0.3, 1, 1, 0.8, 0.7], [0, 0, -0.3, 0.9, 1, 1, 1.2, 0.1]])
    examples = zip((normal(1, 2, 5, 6), normal(1, 2, 7, 4)), regions)
    checked_both_ways(model_of(text, sizes=np.int64([1, 2, 4, 3])), tmp_path, *examples)
