"""An import trains as its original: after one step on each, both give the same outputs."""

import copy
import math
import re
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mindlayers as ml
from mindlayers._cli.main import main
from mindlayers.interop import from_onnx
from tests.interop.java.files import SHARED, real_files
from tests.interop.onnx_import.building import model_of, normal, reference

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["older", "default"])
SEQUENCES, IMAGES = torch.tensor(normal(2, 6, 4)), torch.tensor(normal(2, 3, 8, 8))
IDS = torch.tensor([[0, 1, 2, 5], [3, 0, 9, 9]])


class Module(nn.Module):
    """Tensors among the parts become parameters."""

    def __init__(self, function, buffers=None, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)
        for name, values in (buffers or {}).items():
            self.register_buffer(name, values)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def export(tmp_path):
    def write(module, x, dynamo, **options):
        path = tmp_path / "model.onnx"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (x,), path, dynamo=dynamo, verbose=False, **options)
        return path

    torch.manual_seed(0)
    return write


def assert_trains_alike(graph, module, x):
    graph, module = ml.from_json(graph.to_json()), copy.deepcopy(module)
    assert not graph.training_differences
    before = module(x)
    direction = torch.randn_like(before)
    (before * direction).sum().backward()
    rate = 0.1 / float(nn.utils.get_total_norm(p.grad for p in module.parameters()))
    torch.optim.SGD(module.parameters(), rate).step()
    with ml.Tape() as tape:
        loss = ml.ops.sum(graph(x.numpy()) * direction.numpy())
    for weight, gradient in tape.gradients(loss, graph.parameters()).items():
        weight.assign(weight.numpy() - rate * gradient.numpy())
    after = module(x).detach()
    change = float((after - before.detach()).abs().max())
    np.testing.assert_allclose(graph.predict(x.numpy()), after, rtol=0, atol=change / 1000)


def assert_refuses_to_train(graph, x, cause):
    graph = ml.from_json(graph.to_json())
    graph.predict(x)
    with ml.Tape(training=True):
        with pytest.raises(ml.SettingError, match=cause):
            graph(x)
        graph.accept_training_differences()(x)


def waves(length, width):
    angles = torch.arange(length)[:, None] * 1e-4 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def language_model():
    """Tied and copied layers, a layer that is called twice, and a row for padding."""

    def forward(m, ids):
        x = m.norm(m.words(ids) + m.places[: ids.shape[1]])
        x = m.copy(m.first(x).tanh()) + m.twice(m.last_norm(m.twice(x)))
        return m.head(m.plain_norm(m.tied(x).tanh() + m.last_norm(x)))

    first = nn.Linear(4, 4)
    module = Module(
        forward,
        {"places": waves(20, 4)},
        words=nn.Embedding(10, 4, padding_idx=0),
        norm=nn.LayerNorm(4),
        last_norm=nn.LayerNorm(4),
        plain_norm=nn.LayerNorm(4, elementwise_affine=False),
        first=first,
        copy=copy.deepcopy(first),
        twice=nn.Linear(4, 4, bias=False),
        tied=nn.Linear(4, 4),
        head=nn.Linear(4, 10, bias=False),
    )
    module.head.weight = module.words.weight
    module.twice.weight.data *= 3
    return module, IDS


def vision_model():
    """Fixed statistics and filters, and weights that start at zero or one."""

    def forward(m, x):
        x = F.conv2d((x - m.centre) / m.spread, m.edges, groups=3)
        x = m.slope(m.groups(m.patches(x)))
        x = m.other_slope(F.conv2d(x, m.blur, groups=4, padding=1)).flatten(2).transpose(1, 2)
        x = torch.cat([m.token.expand(x.shape[0], -1, -1), x], 1) + m.places
        return x + m.gain * m.mix(x)

    sobel = torch.outer(torch.tensor([1.0, 2, 1]), torch.tensor([1.0, 0, -1]))
    buffers = {
        "centre": torch.randn(3, 1, 1),
        "spread": torch.rand(3, 1, 1) + 1,
        "edges": sobel.repeat(3, 1, 1, 1),
        "blur": torch.full((4, 1, 3, 3), 1 / 9),
    }
    module = Module(
        forward,
        buffers,
        patches=nn.Conv2d(3, 4, 3, 3),
        groups=nn.GroupNorm(2, 4),
        slope=nn.PReLU(),
        other_slope=nn.PReLU(),
        token=torch.zeros(1, 1, 4),
        places=torch.zeros(1, 5, 4),
        gain=torch.ones(4),
        mix=nn.Linear(4, 4),
    )
    nn.init.zeros_(module.patches.bias)
    return module, IMAGES


def stack_of_copies():
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.TransformerEncoder(block, 2, enable_nested_tensor=False), SEQUENCES


def shared_layers():
    def forward(m, x):
        x = F.linear(m.narrow(m.cell(m.cell(x)[0])[0]).tanh(), m.narrow.weight.t())
        return m.tied(m.wide(x).tanh())

    layers = {"wide": nn.Linear(4, 4), "tied": nn.Linear(4, 4), "narrow": nn.Linear(4, 3)}
    layers["tied"].weight = layers["wide"].weight
    return Module(forward, cell=nn.GRU(4, 4, batch_first=True), **layers), SEQUENCES


@EXPORTERS
@pytest.mark.parametrize("build", [language_model, vision_model, stack_of_copies, shared_layers])
def test_ordinary_exports_train_as_pytorch_does(build, dynamo, export):
    module, x = build()
    assert_trains_alike(from_onnx(export(module.eval(), x, dynamo)), module, x)


@EXPORTERS
def test_a_buffer_is_told_from_a_parameter_by_the_record_or_by_the_user(dynamo, export):
    module = Module(
        lambda m, x: (m.mix(x) * m.learned).tanh() * m.fixed,
        {"fixed": torch.ones(4)},
        learned=torch.ones(4),
        mix=nn.Linear(4, 4),
    ).eval()
    path = export(module, SEQUENCES, dynamo)
    if not dynamo:
        assert_refuses_to_train(from_onnx(path), SEQUENCES, r"trainable=\{'learned': True, 'fixed'")
    answers = {} if dynamo else {"learned": True, "fixed": False}
    assert_trains_alike(from_onnx(path, trainable=answers), module, SEQUENCES)
    options = [f"--trainable={name}={'yes' if yes else 'no'}" for name, yes in answers.items()]
    assert main(["convert", str(path), f"{path}.json", *options]) == 0
    assert_trains_alike(ml.load(f"{path}.json"), module, SEQUENCES)
    with pytest.raises(ml.SettingError, match="no floats under the name 'lerned'"):
        from_onnx(path, trainable={"lerned": True})


@pytest.mark.parametrize("tied", [False, True])
def test_equal_layers_that_may_be_tied_or_copied_are_asked_about(tied, export):
    module = nn.Sequential(nn.Linear(4, 4, False), nn.Tanh(), nn.Linear(4, 4, False)).eval()
    module[2].weight = module[0].weight if tied else copy.deepcopy(module[0].weight)
    path = export(module, SEQUENCES, False)
    assert_refuses_to_train(from_onnx(path), SEQUENCES, "tied=True")
    assert_trains_alike(from_onnx(path, tied=tied), module, SEQUENCES)
    assert main(["convert", str(path), f"{path}.json", "--tied", "yes" if tied else "no"]) == 0
    assert_trains_alike(ml.load(f"{path}.json"), module, SEQUENCES)


@pytest.mark.parametrize("optimize", [False, True])
def test_detach_is_restored(optimize, export):
    def forward(m, x):
        y = m.first(x)
        return m.second(y + (y.round() - y).detach()) + m.second(y.detach())

    module = Module(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4)).eval()
    graph = from_onnx(export(module, SEQUENCES, True, optimize=optimize))
    assert_trains_alike(graph, module, SEQUENCES)


def test_what_the_optimiser_lost_is_named_and_kept_without_it(export):
    module = Module(
        lambda m, x: m.left(x * m.log_scale.exp()) * m.one + m.right(x * m.log_scale.exp()).tanh(),
        log_scale=torch.tensor(0.3),
        one=torch.tensor(1.0),
        left=(left := nn.Linear(4, 4)),
        right=copy.deepcopy(left),
    ).eval()
    graph = from_onnx(export(module, SEQUENCES, True))
    assert_refuses_to_train(graph, SEQUENCES, "'log_scale'.*optimize=False.*'one'.*'right.weight'")
    graph = from_onnx(export(module, SEQUENCES, True, optimize=False))
    assert_trains_alike(graph, module, SEQUENCES)


FOLDED = {
    "state": lambda m, x: m.cell(x, m.state.repeat(1, x.size(1), 1))[0],
    "spread": lambda m, x: (m.mix(x), m.spread.expand_as(x)),
    "logs": lambda m, x: m.mix(x) * m.logs.exp().expand_as(x),
    "table": lambda m, x: m.mix(x) + m.table[m.index],
    "mix.weight": lambda m, x: m.mix(x) * F.linear(x, torch.cat([m.mix.weight, m.other]))[..., 2:6],
    "half_bias": lambda m, x: m.mix(x) + torch.cat([m.half_bias, m.zeros]),
}


@pytest.mark.parametrize("name", FOLDED)
def test_a_parameter_that_was_repeated_or_joined_is_named(name, export):
    module = Module(
        FOLDED[name],
        {"index": torch.tensor([0, 1, 2, 0]), "zeros": torch.zeros(2)},
        cell=nn.GRU(4, 3),
        mix=nn.Linear(4, 4),
        state=torch.zeros(1, 1, 3),
        spread=torch.zeros(4),
        logs=torch.randn(4),
        table=torch.randn(3),
        other=torch.randn(4, 4),
        half_bias=torch.randn(2),
    )
    graph = from_onnx(export(module.eval(), SEQUENCES, True))
    assert_refuses_to_train(graph, SEQUENCES, f"replaced '{name}'.*optimize=False")


@pytest.mark.parametrize(
    ("forward", "shape"),
    [
        (lambda m, x: m.own @ m.mix(x), (6, 6)),
        (lambda m, x: F.linear(m.mix(x), m.own), (4, 4)),
        (lambda m, x: F.conv1d(m.mix(x), m.own), (2, 6, 2)),
        (lambda m, x: m.mix(x) + m.own, (4,)),
    ],
)
def test_a_modules_own_matrix_or_summand_is_asked_about(forward, shape, export):
    module = Module(forward, {"own": torch.randn(shape)}, mix=nn.Linear(4, 4, False)).eval()
    path = export(module, SEQUENCES, False)
    assert_refuses_to_train(graph := from_onnx(path), SEQUENCES, "weights or constants")
    (name,) = re.findall(r"'(\S+)': True", *graph.training_differences)
    assert_trains_alike(from_onnx(path, trainable={name: False}), module, SEQUENCES)


def test_the_frequencies_of_a_rotary_embedding_are_not_taken_for_a_weight(export):
    def forward(m, x):
        return m.mix(x) * torch.cos(x[..., :1] @ m.frequencies)

    buffers = {"frequencies": torch.tensor([[1, 0.1, 0.01, 0.001]])}
    graph = from_onnx(export(Module(forward, buffers, mix=nn.Linear(4, 4)), SEQUENCES, False))
    assert [p.shape for p in graph.parameters() if p.trainable] == [(4, 4), (4,)]


def test_a_folded_mask_is_named(export):
    buffers = {"mask": torch.ones(4, 4).tril()}
    module = Module(lambda m, x: x @ (m.matrix * m.mask), buffers, matrix=torch.randn(4, 4)).eval()
    assert_refuses_to_train(from_onnx(export(module, SEQUENCES, False)), SEQUENCES, "masked")
    path = export(module, SEQUENCES, False, do_constant_folding=False)
    assert_trains_alike(from_onnx(path, trainable={"matrix": True}), module, SEQUENCES)


@EXPORTERS
def test_a_fixed_filter_with_a_batch_norm_folded_in_is_named(dynamo, export):
    blur = torch.outer(*[torch.tensor([1.0, 2, 1])] * 2).repeat(3, 1, 1, 1)
    module = Module(
        lambda m, x: m.norm(F.conv2d(x, m.blur, groups=3)), {"blur": blur}, norm=nn.BatchNorm2d(3)
    )
    nn.init.normal_(module.norm.bias)
    graph = from_onnx(export(module.eval(), IMAGES, dynamo))
    assert_refuses_to_train(graph, IMAGES, "buffer 'blur'" if dynamo else "weights or constants")


def test_dropout_that_the_file_shows_to_be_removed_is_named(export):
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval()
    graph = from_onnx(export(module, SEQUENCES, True, optimize=False))
    assert_refuses_to_train(graph, SEQUENCES, "removed its dropout")
    module.append(nn.Dropout(0.0)).train()
    assert not from_onnx(export(module, SEQUENCES, True, optimize=False)).training_differences


def test_dropout_that_also_acts_in_inference_is_asked_about(export):
    always = Module(lambda m, x: F.dropout(m.mix(x), 0.5, training=True), mix=nn.Linear(4, 4))
    path = export(always.eval(), SEQUENCES, True)
    with pytest.raises(ml.FormatError, match="dropout='training'"):
        from_onnx(path)
    graphs = [from_onnx(path, dropout="training")]
    in_training = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).train()
    graphs.append(from_onnx(export(in_training, SEQUENCES, True)))
    for graph in graphs:
        assert graph.predict(SEQUENCES.numpy()).all()
        with ml.Tape(training=True):
            assert not graph(SEQUENCES.numpy()).numpy().all()


def trained(graph):
    return {name for name, weight in graph.named_parameters().items() if weight.trainable}


def test_use_and_values_decide_whatever_the_names_are():
    text = """(float[n, 4, 16] x) => (float[] y) {
        a = Mul(x, weight_a) b = Sub(a, weight_b) spectrum = MatMul(b, fourier)
        c = MatMul(spectrum, bands) d = Add(c, weight_c) e = Log(d)
        f = MatMul(e, mask) g = Add(f, mean)
        t = Transpose<perm = [0, 2, 1]>(g) p = MatMul(g, t) s = Mul(p, weight_d)
        h = Add(s, weight_e) w = Softmax(h) y = MatMul(w, g)
    }"""
    model = model_of(
        text,
        weight_a=np.float32(1 / 255),
        weight_b=(16,),
        fourier=np.cos(np.outer(np.arange(16), np.arange(9)) * math.tau / 16).astype("float32"),
        bands=np.maximum(1 - abs(np.arange(9)[:, None] - [1.2, 4.3, 7.1]), 0).astype("float32"),
        weight_c=np.float32(1e-10),
        mask=(3, 5),
        mean=(5,),
        weight_d=np.float32(0.4),
        weight_e=np.triu(np.full((4, 4), -1e9, "float32"), 1),
    )
    graph = from_onnx(model)
    assert [weight.shape for weight in graph.parameters() if weight.trainable] == [(5, 3), (5,)]
    assert not graph.training_differences


def test_tensorflows_merged_ones_part_ways():
    text = """(float[n, 4] x) => (float[] y) {
        ["first/norm"] a = LayerNormalization(x, "first/ReadVariableOp:0")
        ["second/norm"] y = LayerNormalization(a, "first/ReadVariableOp:0")
    }"""
    graph = from_onnx(model_of(text, **{"first/ReadVariableOp:0": np.ones(4, "float32")}))
    assert trained(graph) == {"first.weight", "second.weight"}


def test_quantised_activations_refuse_gradients_and_quantised_weights_do_not():
    text = "(float[n, 4] x) => (float[] y) {{ w = DequantizeLinear(stored, step) {} }}"
    stored = {"stored": (normal(4, 3) * 30).astype("int8"), "step": np.float32(0.02)}
    light = from_onnx(model_of(text.format("y = MatMul(x, w)"), **stored))
    light.set_precision("float32", storage="float32")
    assert len(trained(light)) == 1
    assert not light.training_differences
    rounded = "p = MatMul(x, w) q = QuantizeLinear(p, step) y = DequantizeLinear(q, step)"
    with ml.Tape(), pytest.raises(ml.SettingError, match="no gradient passes"):
        from_onnx(model_of(text.format(rounded), **stored))(normal(2, 4))


REAL_WEIGHTS = {
    "k_cnn.onnx": [(3, 16), (4, 1, 3, 3), (4, 3, 3, 3), (4, 4, 1, 1)],
    "k_lstm.onnx": [(1, 6), (24,), (24, 4), (24, 6)],
    "k_tabular.onnx": [(1, 8), (8,), (8, 4)],
    # Six convolutions with their biases, and a batch norm of one channel.
    "basic_pitch_nmp.onnx": [
        *[(1,)] * 5,
        *[(1, 8, 5, 5), (1, 32, 7, 3), (1, 33, 3, 3), (8,), (8, 8, 3, 39), (32,), (32,)],
        *[(32, 1, 7, 7), (32, 8, 5, 5)],
    ],
}


@pytest.mark.parametrize("name", real_files(SHARED / "onnx", lambda: list(REAL_WEIGHTS)))
def test_only_the_weights_of_real_keras_models_train(name):
    graph = from_onnx(SHARED / "onnx" / name)
    assert not graph.training_differences
    assert sorted(w.shape for w in graph.parameters() if w.trainable) == REAL_WEIGHTS[name]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Relu(x) y = Neg(x)",
        "x = Relu(x) y = Neg(x)",
        "w = Relu(x) y = Add(x, w)",
        "a = Relu(x) y = If(c) <then_branch = t () => (float[] a) { a = Neg(x) }, "
        "else_branch = e () => (float[] b) { b = Abs(x) }>",
    ],
)
def test_a_name_that_is_given_twice_is_refused(nodes):
    model = model_of(f"(float[4] x, bool c) => (float[] y) {{ {nodes} }}", w=(4,))
    with pytest.raises(ml.FormatError, match="found two named"):
        from_onnx(model)


def test_an_initializer_that_is_stored_twice_is_refused():
    model = model_of("(float[4] x) => (float[] y) { y = Add(x, w) }", w=(4,))
    model.graph.initializer.append(model.graph.initializer[0])
    with pytest.raises(ml.FormatError, match="found two named 'w'"):
        from_onnx(model)


def test_two_branches_may_use_one_name():
    branch = """{0}_branch = {0} () => (float[] a) {{
        k = Constant<value = float {{{1}}}>() a = Mul(x, k)
    }}"""
    nodes = f"y = If(c) <{branch.format('then', 2.0)}, {branch.format('else', 3.0)}>"
    model, x = model_of(f"(float[4] x, bool c) => (float[] y) {{ {nodes} }}"), normal(4)
    for c in map(np.array, (True, False)):
        np.testing.assert_array_equal(from_onnx(model).predict(x, c), reference(model, x, c)[0])


def test_a_size_is_divided_as_onnx_does_when_an_axis_is_empty():
    text = """(float[n] x) => (int64[] y) { s = Shape(x) less = Sub(s, one) y = Div(less, two) }"""
    graph = from_onnx(model_of(text, one=np.int64(1), two=np.int64(2)))
    assert [graph.predict(np.ones(n, "float32")).item() for n in (0, 1, 4)] == [0, 0, 1]
