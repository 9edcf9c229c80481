"""Branches, loops and random numbers, against onnxruntime, and exported again."""

import numpy as np
import onnx
import pytest
import torch

import mindlayers as ml
from mindlayers.interop import from_onnx
from tests.interop.onnx_import.building import (
    checked,
    checked_both_ways,
    model_of,
    normal,
    reference,
    steps,
)

NUMBERS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "three": np.int64(3),
    "yes": np.bool_(True),
    "last": np.int64([-1]),
    "first": np.int64([0]),
    "half": np.float32(0.5),
    "limit": np.float32(40),
}
SQUEEZE_IF_1 = """sizes = Shape(x) size = Gather(sizes, last) single = Equal(size, one)
    h = If<then_branch = a() => (float[] s) { s = Squeeze(x, last) },
           else_branch = b() => (float[] t) { t = Identity(x) }>(single)"""


def model(text, **weights):
    return model_of(text, **NUMBERS, **weights)


def test_only_the_chosen_branch_runs(tmp_path):
    text = """(float[n] x, int64 i) => (float[] y) { count = Size(x) fits = Less(i, count)
        y = If<then_branch = a() => (float[] s) { s = Gather(x, i) },
               else_branch = b() => (float[] t) { t = Identity(half) }>(fits) }"""
    examples = [(normal(3), np.array(i)) for i in (1, 7)]
    assert "cond" in steps(checked_both_ways(model(text), tmp_path, *examples))


def test_branches_of_different_lengths(tmp_path):
    text = """(float[n, 2] x, bool c) => (float[] y) {
        h = If<then_branch = a() => (float[] s) { s = Concat<axis = 0>(x, x) },
               else_branch = b() => (float[] t) {
                   p = Greater(x, half) q = NonZero(p) r = Transpose(q) t = Cast<to = 1>(r) }>(c)
        sizes = Shape(h) flat = Reshape(h, last) back = Reshape(flat, sizes)
        y = MatMul(back, w) }"""
    examples = [(normal(5, 2), np.array(c)) for c in (True, False)]
    checked_both_ways(model(text, w=(2, 3)), tmp_path, *examples)


@pytest.mark.parametrize("after", ["y = Relu(h)", "t2 = Transpose(h) y = Softmax<axis = 1>(t2)"])
def test_branches_of_different_ranks(after, tmp_path):
    text = f"(float[n, 2, frames] x) => (float[] y) {{ {SQUEEZE_IF_1} {after} }}"
    checked_both_ways(model(text), tmp_path, normal(3, 2, 1), normal(3, 2, 4))


def test_a_branch_that_the_rest_cannot_take_is_left_out(tmp_path):
    rest = "t2 = Transpose<perm = [1, 0]>(h) y = MatMul(w, t2)"
    text = f"(float[n, 2, frames] x) => (float[] y) {{ {SQUEEZE_IF_1} {rest} }}"
    graph = checked_both_ways(model(text, w=(4, 2)), tmp_path, normal(3, 2, 1))
    assert steps(graph) == ["squeeze", "transpose", "matmul"]
    with pytest.raises(ml.InputError):
        graph.predict(normal(3, 2, 4))


def test_an_input_for_the_branch_that_was_left_out_gets_an_error():
    rest = "y = Transpose<perm = [2, 1, 0]>(h)"
    text = f"(float[n, 2, frames] x) => (float[] y) {{ {SQUEEZE_IF_1} {rest} }}"
    graph = checked(model(text), normal(3, 2, 4))
    with pytest.raises(ml.InputError):
        graph.predict(normal(3, 2, 1))


@pytest.mark.parametrize("after", ["y = Identity(s)", "y = Slice(s, first, last, last)"])
def test_a_squeeze_with_no_axes_goes_out_again(after, tmp_path):
    text = f"(float[n, 1, 3] x) => (float[] y) {{ s = Squeeze(x) {after} }}"
    checked_both_ways(model(text), tmp_path, normal(4, 1, 3), normal(1, 1, 3))


def loop(arguments, nodes, outputs="float[] h2, float[] o", results="y, z"):
    typed = ", ".join(f"float[] {name}" for name in results.split(", "))
    return f"""(float[n, 2] x, int64 m) => ({typed}) {{ sizes = Shape(x) n = Gather(sizes, zero)
        {results} = Loop<body = b(int64 i, bool c, float[] h) => (bool c2, {outputs}) {{
            {nodes} }}>({arguments}) }}"""


STEP = "p = MatMul(h, w) h2 = Tanh(p) o = Neg(h2)"
DOUBLE = "a = Abs(h) h2 = Add(a, a) o = Neg(h) s = ReduceSum<keepdims = 0>(h2) c2 = Less(s, limit)"
LOOPS = {
    "a constant count": ("three, yes, x", f"c2 = Identity(c) {STEP}", "scan"),
    "a free size as the count": ("n, , x", f"c2 = Identity(c) {STEP}", "scan"),
    "an input as the count": ("m, yes, x", f"c2 = Identity(c) {STEP}", "scan"),
    "a counter": ("m, yes, x", f"c2 = Less(i, three) {STEP}", "scan"),
    "a constant counter": (", yes, x", f"c2 = Less(i, three) {STEP}", "scan"),
    "a condition on values": (", yes, x", DOUBLE, "while_loop"),
    "a condition and a count": ("m, yes, x", DOUBLE, "while_loop"),
    "a state that grows": (
        "m, yes, x",
        "c2 = Identity(c) o = ReduceMax<keepdims = 1>(h, first) h2 = Concat<axis = 0>(h, o)",
        "while_loop",
    ),
    "outputs of a computed size": (
        ", yes, x",
        DOUBLE.replace("o = Neg(h)", "p = Greater(x, half) q = NonZero(p) o = Cast<to = 1>(q)"),
        "while_loop",
    ),
    "a loop in a loop": (
        "m, yes, x",
        """c2 = Identity(c) o = Neg(h) h2 = Loop<body = inner(int64 j, bool d, float[] g) =>
            (bool d2, float[] g2) { d2 = Identity(d) g2 = MatMul(g, w) }>(i, yes, h)""",
        "scan",
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops(name, tmp_path):
    arguments, nodes, kind = LOOPS[name]
    examples = (normal(3, 2), np.array(2)), (normal(5, 2), np.array(6))
    proto = model(loop(arguments, nodes), w=normal(2, 2) / 2)
    assert kind in steps(checked_both_ways(proto, tmp_path, *examples, tolerance=1e-4))
    checked(onnx.load(tmp_path / "again.onnx"), *examples, tolerance=1e-4)


@pytest.mark.parametrize("nodes", [f"c2 = Identity(c) {STEP}", DOUBLE])
def test_a_loop_of_no_steps(nodes):
    graph, x = from_onnx(model(loop("m, yes, x", nodes), w=(2, 2))), normal(3, 2)
    for count in 0, -2:
        last, stacked = graph.predict(x, np.array(count))
        np.testing.assert_array_equal(last, x)
        assert stacked.shape == (0, 3, 2)


def test_weights_that_pass_through_a_loop_train():
    text = """(float[n, 2] x) => (float[] y) { y, same = Loop<body = b(int64 i, bool c, float[] h,
        float[] v) => (bool c2, float[] h2, float[] v2) {
            c2 = Identity(c) p = MatMul(h, v) h2 = Tanh(p) v2 = Identity(v)
        }>(three, yes, x, w) }"""
    x, w = normal(4, 2), normal(2, 2)
    graph = checked(model(text, w=w), x)
    (weight,) = graph.parameters()
    with ml.Tape(training=True) as tape:
        total = graph(x).sum()
    theirs, h = torch.tensor(w, requires_grad=True), torch.tensor(x)
    for _ in range(3):
        h = torch.tanh(h @ theirs)
    h.sum().backward()
    np.testing.assert_allclose(
        tape.gradients(total, [weight])[weight].numpy().T, theirs.grad, atol=1e-5
    )


def test_scan_with_axes_and_directions(tmp_path):
    text = """(float[n, t, 2] x, float[n, 2] h0) => (float[] y, float[] z) {
        y, z = Scan<num_scan_inputs = 2, scan_input_axes = [1, -2], scan_input_directions = [0, 1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b(float[n, 2] h, float[n, 2] u, float[n, 2] v) => (float[] h2, float[] o) {
                p = MatMul(h, w) q = Add(p, u) h2 = Tanh(q) o = Mul(h2, v) }>(h0, x, x) }"""
    checked_both_ways(model(text, w=(2, 2)), tmp_path, (normal(3, 5, 2), normal(3, 2)))


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(3, 3)

    def forward(self, x):
        h, states = torch.zeros_like(x[0]), []
        for t in range(x.shape[0]):
            h = torch.tanh(self.cell(h) + x[t])
            states.append(h)
        grown = x[0]
        while grown.abs().sum() < 30:
            grown = torch.cat([grown, grown + 1])
        return torch.stack(states, 1), torch.cat(states, 1), grown


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_scripted_loops(tmp_path):
    path, example = tmp_path / "scripted.onnx", (torch.zeros(4, 2, 3),)
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "steps", 1: "batch"}}}
    torch.onnx.export(torch.jit.script(Scripted()), example, path, **free, dynamo=False)
    graph = checked_both_ways(onnx.load(path), tmp_path, normal(4, 2, 3), normal(1, 5, 3))
    assert [weight.shape for weight in graph.parameters() if weight.trainable] == [(3, 3), (3,)]


def test_a_loop_that_reworks_a_sequence_is_written_out():
    text = """(float[n] x) => (float[] y) { start = SequenceConstruct(x)
        all = Loop<body = b(int64 i, bool c, seq(float[]) s) => (bool c2, seq(float[]) s2) {
            c2 = Identity(c) a = SequenceAt(s, i) d = Add(a, x) s2 = SequenceInsert(s, d)
        }>(three, yes, start) y = ConcatFromSequence<axis = 0>(all) }"""
    checked(model(text), normal(4))


def test_nodes_in_any_order():
    text = """(float[n] x, bool c) => (float[] y) {
        y = If<then_branch = a() => (float[] s) { s = Neg(u) u = Relu(late) },
               else_branch = b() => (float[] t) { t = Identity(x) }>(c)
        late = Exp(x) }"""
    x = normal(4)
    np.testing.assert_allclose(from_onnx(model(text)).predict(x, np.array(True)), -np.exp(x), 1e-6)
    with pytest.raises(ml.FormatError, match="no earlier node gives its input 'y'"):
        from_onnx(model("(float[n] x) => (float[] y) { a = Add(x, y) y = Neg(a) }"))


@pytest.mark.parametrize(
    "node",
    [
        "RandomNormal<shape = [2, 20000], mean = 1.0, scale = 3.0>()",
        "RandomNormalLike<dtype = 11>(x)",
        "RandomUniform<shape = [2, 20000], low = -1.0, high = 3.0>()",
        "RandomUniformLike(x)",
        "Multinomial<sample_size = 20000>(scores)",
    ],
)
def test_random_numbers_follow_the_same_distribution(node, tmp_path):
    kind = "double" if "= 11" in node else "int32" if "Multi" in node else "float"
    scores = np.float32([[0, 1, -1], [2, 0, 0]])
    proto = model(f"(float[n, m] x) => ({kind}[] y) {{ y = {node} }}", scores=scores)
    x = np.full((2, 20000), 0.3, np.float32)
    graph = ml.from_json(from_onnx(proto).to_json())
    ml.interop.to_onnx(graph, tmp_path / "again.onnx")
    (theirs,), (again,) = reference(proto, x), reference(onnx.load(tmp_path / "again.onnx"), x)
    ml.seed(0)
    ours = graph.predict(x)
    assert not np.array_equal(ours, graph.predict(x))
    for drawn in ours, again:
        assert (drawn.shape, drawn.dtype) == (theirs.shape, theirs.dtype)
        for measure in np.mean, np.std:
            np.testing.assert_allclose(
                measure(drawn, 1), measure(theirs, 1), atol=0.08 * theirs.std()
            )


def test_bernoulli_gives_1_with_the_given_chance():
    """onnxruntime gives 0 with that chance, against the standard."""
    ml.seed(0)
    graph = from_onnx(model("(float[n, m] x) => (float[] y) { y = Bernoulli(x) }"))
    drawn = graph.predict(np.repeat(np.float32([[0], [0.3], [1]]), 20000, 1))
    np.testing.assert_allclose(drawn.mean(1), [0, 0.3, 1], atol=0.01)
