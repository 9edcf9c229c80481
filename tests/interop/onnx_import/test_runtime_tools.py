"""What ONNX Runtime's optimisers and quantisers write, against ONNX Runtime, and exported again."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

import mindlayers as ml
from mindlayers.interop import from_onnx
from mindlayers.interop._onnx_import.operators.quantization import pack_bits
from tests.interop.onnx_import.building import checked_both_ways, model_of, normal, reference, steps

SHARED = Path(__file__).parents[4] / "shared" / "onnx"


def codes(*shape, dtype="uint8", most=256):
    drawn = np.random.default_rng(shape).integers(most, size=shape)
    return (drawn - most // 2 * (dtype == "int8")).astype(dtype)


def one_node(node, inputs, outputs="float[] y", **weights):
    """A model of one node, and its example. `inputs` has an array for each name."""
    names = {"float32": "float", "float16": "float16"}
    typed = [
        f"{names.get(x.dtype.name, x.dtype.name)}{list(x.shape) if x.ndim else ''} {name}"
        for name, x in inputs.items()
    ]
    results = ", ".join(output.split()[-1] for output in outputs.split(", "))
    text = f"({', '.join(typed)}) => ({outputs}) {{ {results} = com.microsoft.{node} }}"
    return model_of(text, 21, **weights), tuple(inputs.values())


X, PICTURE = {"x": normal(2, 5, 16)}, {"x": normal(2, 3, 6, 6)}
NORM, PACKED = {"g": (16,), "b": (16,)}, {"w": normal(16, 48) / 4, "b": (48,)}
Q = {"s": np.float32(0.05), "z": np.uint8(120), "t": np.float32(0.04), "u": np.uint8(100)}
BYTES, OUT = {"x": codes(2, 4, 6, 6)}, "uint8[] y"
MATRIX = {"w": codes(16, 48, dtype="int8", most=128), "ws": abs(normal(48)) / 200, "b": (48,)}
WAVES = {"cos": np.cos(normal(12, 8)), "sin": np.sin(normal(12, 8))}
IDS = {"ids": codes(2, 5, dtype="int32", most=9), "kinds": codes(2, 5, dtype="int32", most=2)}
SHOWN = np.int32([[1, 1, 1, 0, 0], [1] * 5])
WITH_CACHE = "float[] y, float[] k2, float[] v2"


def grouped(settings, count, room, lengths, more="", packed=False):
    inputs = {"q": normal(2, count, 128 if packed else 64)}
    inputs |= {} if packed else {name: normal(2, count, 32, seed=name) for name in "kv"}
    inputs |= {name: normal(2, 2, room, 16, seed=name) for name in ("pk", "pv")}
    inputs |= {"ends": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}
    node = f"GroupQueryAttention<num_heads = 4, kv_num_heads = 2{settings}>"
    sources = "q, , " if packed else "q, k, v"
    return one_node(f"{node}({sources}, pk, pv, ends, total{more})", inputs, WITH_CACHE, **WAVES)


NODES = {
    "conv": one_node(
        'FusedConv<activation = "Clip", activation_params = [0.0, 2.0], pads = [1, 1, 1, 1]>'
        "(x, w, b, x)",
        PICTURE,
        w=(3, 3, 3, 3),
        b=(3,),
    ),
    "gemm": one_node(
        'FusedGemm<activation = "LeakyRelu", activation_alpha = 0.2, transB = 1>(x, w, b)',
        {"x": normal(3, 4)},
        w=(5, 4),
        b=(5,),
    ),
    "matmul": one_node("FusedMatMul<alpha = 0.3, transB = 1, transBatchA = 0>(x, x)", X),
    "batches": one_node("FusedMatMul<transA = 1, transBatchA = 1, transBatchB = 1>(x, x)", X),
    **{name: one_node(f"{name}(x)", X) for name in ("Gelu", "QuickGelu")},
    **{name: one_node(f"{name}(x, b)", X, b=(16,)) for name in ("BiasGelu", "FastGelu")},
    "skip": one_node("SkipLayerNormalization(x, x, g, b, c)", X, **NORM, c=(16,)),
    "skip rms": one_node("SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, x, g, b)", X, **NORM),
    "embed": one_node(
        "EmbedLayerNormalization(ids, kinds, words, places, types, g, b, mask)",
        {**IDS, "mask": SHOWN},
        "float[] y, int32[] lengths",
        **{"words": (9, 16), "places": (7, 16), "types": (2, 16), **NORM},
    ),
    "quantised embed": one_node(
        "QEmbedLayerNormalization(ids, kinds, words, places, types, g, b, mask, s, t, s, t, s, "
        "z, u, z, u, z)",
        {**IDS, "mask": SHOWN},
        "float[] y, int32[] lengths",
        **{"words": codes(9, 16), "places": codes(7, 16), "types": codes(2, 16), **Q},
        g=codes(16),
        b=codes(16)[::-1],
    ),
    **{
        f"attention with {name}": one_node(
            "Attention<num_heads = 4>(x, w, b, mask)", {**X, "mask": mask}, **PACKED
        )
        for name, mask in {
            "lengths": np.int32([3, 5]),
            "ends and starts": np.int32([3, 5, 0, 2]),
            "flags": SHOWN,
            "flags for each query": np.int32([np.tri(5), np.eye(5)]),
        }.items()
    },
    "causal attention": one_node(
        "Attention<num_heads = 4, unidirectional = 1, scale = 0.3>(x, w, b, , past)",
        {**X, "past": normal(2, 2, 4, 3, 4)},
        "float[] y, float[] present",
        **PACKED,
    ),
    "narrow values": one_node(
        "Attention<num_heads = 4, qkv_hidden_sizes = [20, 20, 8]>(x, w, b, , , bias)",
        {**X, "bias": normal(1, 4, 5, 5)},
        **PACKED,
    ),
    "quantised attention": one_node(
        "QAttention<num_heads = 4>(x, w, b, s, ws, mask, z)",
        {"x": codes(2, 5, 16), "mask": SHOWN},
        **MATRIX,
        **Q,
    ),
    "heads": one_node(
        "MultiHeadAttention<num_heads = 4>(x, k, k, b, mask)",
        {**X, "k": normal(2, 5, 16, seed="k"), "mask": SHOWN},
        b=(48,),
    ),
    "heads with a past": one_node(
        "MultiHeadAttention<num_heads = 4, unidirectional = 1>(x, x, x, , , , past, past)",
        {**X, "past": normal(2, 4, 3, 4)},
        WITH_CACHE,
    ),
    "rotary": one_node(
        "RotaryEmbedding(x, at, cos, sin)",
        {"x": normal(2, 5, 32), "at": codes(2, 5, dtype="int64", most=12)},
        **WAVES,
    ),
    "rotary from a start": one_node(
        "RotaryEmbedding<interleaved = 1>(x, at, cos, sin)",
        {"x": normal(2, 3, 5, 16), "at": np.int64([4])},
        **WAVES,
    ),
    "a prompt": grouped("", 5, 0, [5, 5]),
    "a next token": grouped(", do_rotary = 1", 1, 6, [7, 4], ", cos, sin"),
    "a roomy cache": grouped(", softcap = 2.0", 1, 9, [5, 3], packed=True),
    "a window": grouped(", local_window_size = 2, scale = 0.1", 6, 0, [6, 6]),
    "dynamic product": one_node("DynamicQuantizeMatMul(x, w, ws, , b)", X, **MATRIX),
    "integer product": one_node(
        "MatMulIntegerToFloat(x, w, s, ws, z, , b)", {"x": codes(2, 5, 16)}, **MATRIX, **Q
    ),
    "quantised gemm": one_node(
        "QGemm<transB = 1, alpha = 0.5>(x, s, z, w, t, zero, c)",
        {"x": codes(3, 48)},
        **{"w": MATRIX["w"], "zero": np.int8(3), "c": codes(16, dtype="int32"), **Q},
    ),
    "table": one_node(
        "GatherBlockQuantized<block_size = 16, bits = 4>(w, ids, ws, zeros)",
        {"ids": IDS["ids"]},
        w=codes(9, 24),
        ws=(9, 3),
        zeros=codes(9, 2),
    ),
    **{
        f"blocks of {bits} bits{name}": one_node(
            f"MatMulNBits<K = 40, N = 6, bits = {bits}, block_size = 16>(x, w, ws, {zeros}, , b)",
            {"x": normal(2, 3, 40)},
            w=codes(6, 3, 2 * bits),
            ws=normal(18) / 2**bits,
            b=(6,),
            packed=codes(6 * -(-3 * bits // 8)),
            real=(18,),
        )
        for bits in (2, 4, 8)
        for name, zeros in {"": "", " and zeros": "packed", " and float zeros": "real"}.items()
        if zeros != "real" or bits == 4
    },
}
ROUNDED = {
    **{n: one_node(f"QLinear{n}(x, s, z, x, t, u, s, z)", BYTES, OUT, **Q) for n in ("Add", "Mul")},
    **{
        node: one_node(f"QLinear{node}(x, s, z, t, u)", BYTES, OUT, **Q)
        for node in (
            "Sigmoid",
            "LeakyRelu<alpha = 0.2>",
            "GlobalAveragePool<channels_last = 1>",
            "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>",
        )
    },
    **{
        f"softmax {opset}": one_node(
            f"QLinearSoftmax<axis = 2, opset = {opset}>(x, s, z, t, u)",
            BYTES,
            OUT,
            **Q | {"t": np.float32(1 / 256), "u": np.uint8(0)},
        )
        for opset in (11, 13)
    },
    "concat": one_node("QLinearConcat<axis = 1>(s, z, x, s, z, x, t, u)", BYTES, OUT, **Q),
    "where": one_node(
        "QLinearWhere(c, x, s, z, x, t, u, s, z)", {**BYTES, "c": normal(2, 4, 6, 6) > 0}, OUT, **Q
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_operators(name, tmp_path):
    checked_both_ways(NODES[name][0], tmp_path, NODES[name][1], tolerance=1e-4)


@pytest.mark.parametrize("name", ROUNDED)
def test_operators_that_round_are_within_one_step(name):
    model, inputs = ROUNDED[name]
    (theirs,), ours = reference(model, *inputs), from_onnx(model).predict(*inputs)
    assert ours.dtype == theirs.dtype
    assert abs(ours.astype(int) - theirs).max() <= 1
    assert (ours == theirs).mean() > 0.9


@pytest.mark.parametrize("name", ["conv", "gemm", "skip", "embed", "attention with flags"])
def test_the_weights_of_fused_operators_train(name):
    model = NODES[name][0]
    trainable = [weight for weight in from_onnx(model).parameters() if weight.trainable]
    assert len(trainable) == len(model.graph.initializer)


@pytest.mark.parametrize("lengths", ["", "lengths"])
def test_a_quantised_lstm(lengths, tmp_path):
    model, inputs = one_node(
        'DynamicQuantizeLSTM<hidden_size = 4, direction = "bidirectional">'
        f"(x, w, r, b, {lengths}, h, h, , ws, wz, rs, rz)",
        {"x": normal(5, 1, 3), "lengths": np.int32([3]), "h": normal(2, 1, 4)},
        "float[] y, float[] last, float[] cell",
        w=codes(2, 3, 16),
        r=codes(2, 4, 16),
        b=(2, 32),
        ws=np.float32([0.01, 0.02]),
        wz=np.uint8([128, 120]),
        rs=abs(normal(2, 16)) / 200,
        rz=np.full((2, 16), 125, np.uint8),
    )
    # ONNX Runtime's range for rounding the input leaves out some of the padding.
    checked_both_ways(model, tmp_path, inputs, tolerance=3e-2 if lengths else 1e-4)


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
def test_matrices_of_4_bits_stay_packed(kind, tmp_path):
    text = """(float[n, 40] x) => (float[] y) {
        w = DequantizeLinear<axis = 0, block_size = 16>(q, scales, zeros) y = MatMul(x, w) }"""
    model = model_of(text, 21, scales=(3, 6))
    for name, shape in ("q", (40, 6)), ("zeros", (3, 6)):
        packed = pack_bits(codes(*shape, most=16).ravel(), 4).tobytes()
        model.graph.initializer.append(helper.make_tensor(name, kind, shape, packed, raw=True))
    assert steps(checked_both_ways(model, tmp_path, normal(3, 40), tolerance=1e-4)) == [
        "block_linear"
    ]
    model.graph.node.append(helper.make_node("QuantizeLinear", ["y", "scales", "zeros"], ["z"]))
    with pytest.raises(
        ml.FormatError, match="4 bits are supported only where they are dequantised"
    ):
        from_onnx(model)


def test_matrices_in_blocks_of_bytes_stay_narrow(tmp_path):
    text = """(float[n, 40] x) => (float[] y) {
        w = DequantizeLinear<axis = 0, block_size = 16>(q, scales) y = MatMul(x, w) }"""
    model = model_of(text, 21, q=codes(40, 6, dtype="int8"), scales=normal(3, 6) / 100)
    graph = checked_both_ways(model, tmp_path, normal(3, 40), tolerance=1e-4)
    assert steps(graph) == ["block_linear"]


def test_weights_with_no_integer_product_are_saved_narrow(tmp_path):
    text = """(float[n, 2, 5] x) => (float[] y) {
        codes = QuantizeLinear(x, s, z) real = DequantizeLinear(codes, s, z)
        w = DequantizeLinear(q, t) y = ConvTranspose(real, w) }"""
    model = model_of(text, 21, q=codes(2, 6, 3, dtype="int8"), **Q)
    graph = checked_both_ways(model, tmp_path, normal(3, 2, 5), tolerance=1e-4)
    assert [weight.dtype for weight in graph.parameters()] == ["int8"]


NETWORK = """(float[n, 4, 8, 8] x) => (float[n, 3] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1) r = Relu(a) d = Conv<group = 4>(r, w2) g = Sigmoid(d)
    m = Mul(d, g) p = GlobalAveragePool(m) f = Flatten(p) h = MatMul(f, w3)
    y = Gemm<transB = 1>(h, w4, b4) }"""


@pytest.mark.parametrize("layout", ["QDQ", "QOperator"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_statically_quantised_weights_stay_bytes(layout, per_channel, tmp_path):
    shapes = {"w1": (4, 4, 3, 3), "b1": (4,), "w2": (4, 1, 3, 3), "w3": (4, 5), "w4": (3, 5)}
    original, x = model_of(NETWORK, **shapes, b4=(3,)), normal(6, 4, 8, 8)
    del original.opset_import[1:]
    onnx.save(original, tmp_path / "float.onnx")

    class Examples(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    paths = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    layout = quantization.QuantFormat[layout]
    quantization.quantize_static(*paths, Examples(), layout, per_channel=per_channel)
    model = onnx.load(paths[1])
    one_step = np.ptp(reference(model, x)[0]) / 100
    graph = checked_both_ways(model, tmp_path, x, tolerance=one_step)
    assert [weight.dtype for weight in graph.parameters() if weight.ndim > 1] == ["int8"] * 4
    assert not {"conv", "Conv2d", "Linear", "matmul"} & {*steps(graph)}


@pytest.mark.skipif(not SHARED.is_dir(), reason="the files of real exporters are not at hand")
@pytest.mark.parametrize("path", sorted(SHARED.glob("[ko]*.onnx")), ids=lambda path: path.stem)
def test_files_of_real_exporters(path, tmp_path):
    model = onnx.load(path)
    draw = np.random.default_rng(0).uniform
    x = tuple(
        draw(0, 4, [n if isinstance(n, int) else 3 for n in given.shape]).astype(given.dtype)
        for given in from_onnx(model).inputs
    )
    checked_both_ways(model, tmp_path, x, tolerance=1e-2 if "ort" in path.stem else 1e-5)


@pytest.mark.parametrize(
    ("axis", "zero", "node", "storage"),
    [
        (None, np.int8(0), "MatMul(x, w)", "int8"),
        (None, np.uint8(128), "MatMul(x, w)", "int8"),
        (1, np.int8(0), "MatMul(x, w)", "int8"),
        (0, np.int8(0), "Gemm<transB = 1>(x, w)", "int8"),
        (0, np.int8(0), "Gather(w, ids)", "int8"),
        (0, np.int8(0), "MatMul(x, w)", "float32"),  # the scales go with the inputs
        (None, np.uint8(3), "MatMul(x, w)", "float32"),  # its steps reach 252
    ],
)
def test_weights_that_are_only_stored_in_8_bits_stay_so(axis, zero, node, storage, tmp_path):
    text = f"""(float[n, 48] x, int64[n] ids) => (float[] y) {{
        w = DequantizeLinear<axis = {axis or 0}>(q, scale, zero) y = {node} }}"""
    stored = np.random.default_rng(0).integers(0, 256, (48, 48)).astype(zero.dtype)
    scale = np.float32(0.003) if axis is None else np.linspace(0.001, 0.01, 48, dtype="float32")
    model = model_of(text, q=stored, scale=scale, zero=np.full(scale.shape, zero))
    graph = checked_both_ways(
        model, tmp_path, (normal(3, 48), np.int64([4, 47, 0])), tolerance=1e-4
    )
    assert [weight.storage for weight in graph.parameters()] == [storage]
