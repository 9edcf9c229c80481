"""Lists whose length or shapes depend on the input, as scripted PyTorch code makes them."""

import numpy as np
import onnx
import pytest
import torch

import mindlayers as ml
from tests.interop.onnx_import.building import checked_both_ways, model_of, normal

pytestmark = pytest.mark.filterwarnings("ignore")


def items_of_different_lengths(x):
    kept = []
    for i in range(x.size(0)):
        kept.append(x[i, :, : i + 1])
    return torch.cat(kept, 1)


def a_list_that_is_read_as_it_grows(x):
    sums = [x[:, 0]]
    for i in range(1, x.size(1)):
        sums.append(sums[-1] * 0.5 + x[:, i])
    return torch.stack(sums, 1)


def items_added_in_a_branch(x):
    kept = []
    for i in range(x.size(1)):
        if bool(x[0, i, 0] > 0):
            kept.append(x[:, i])
    kept.append(x[:, 0])
    return torch.stack(kept)


def unbound_steps(x):
    total = x[:, 0] * 0
    for row in x.unbind(1):
        total = total * 0.9 + row
    return total


def chunks_with_a_short_last_one(x):
    return torch.cat([chunk.mean(1, keepdim=True) for chunk in x.split(2, 1)], 1)


class Repeats(torch.nn.Module):
    def forward(self, x):
        return torch.repeat_interleave(x[:, 0], (x[:, 0, 0].abs() * 2).long() + 1, dim=0)


@pytest.mark.parametrize(
    "code",
    [
        items_of_different_lengths,
        a_list_that_is_read_as_it_grows,
        items_added_in_a_branch,
        unbound_steps,
        chunks_with_a_short_last_one,
        Repeats,
    ],
)
def test_scripted_lists(code, tmp_path):
    module = code() if isinstance(code, type) else torch.jit.script(code)
    examples, path = (normal(2, 3, 4), normal(1, 1, 4), normal(3, 6, 4)), tmp_path / "lists.onnx"
    free = {"x": {0: "batch", 1: "length"}}
    given = (torch.tensor(examples[0]),)
    torch.onnx.export(module, given, path, input_names=["x"], dynamic_axes=free, dynamo=False)
    checked_both_ways(onnx.load(path), tmp_path, *examples)
    for x in examples:
        wanted = module(torch.tensor(x)).numpy()
        np.testing.assert_allclose(ml.interop.from_onnx(path).predict(x), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "allowed"),
    [("SequenceInsert(s, x, i)", range(-3, 4)), ("SequenceErase(s, i)", range(-3, 3))],
)
def test_a_place_that_the_model_computes(change, allowed, tmp_path):
    text = f"""(float[2, n] x, int64[k] lengths, int64 i) => (float[] y, float[] z, int64 count) {{
        s = SplitToSequence<axis = 1>(x, lengths) t = {change}
        y = ConcatFromSequence<axis = -1>(t) z = SequenceAt(s, last) count = SequenceLength(t) }}"""
    given = normal(2, 6), np.int64([1, 3, 2])
    examples = [(*given, np.array(place)) for place in allowed]
    graph = checked_both_ways(model_of(text, last=np.int64(-1)), tmp_path, *examples)
    for place in allowed[0] - 1, allowed[-1] + 1:
        with pytest.raises(ml.InputError):
            graph.predict(*given, np.array(place))
    with pytest.raises(ml.InputError):
        graph.predict(given[0], np.int64([1, 3, 1]), np.array(0))


def test_gradients_pass_through_a_list(tmp_path):
    code, x = a_list_that_is_read_as_it_grows, normal(2, 4, 3)
    theirs, path = torch.tensor(x, requires_grad=True), tmp_path / "lists.onnx"
    free = {"x": {0: "batch", 1: "length"}}
    scripted = torch.jit.script(code)
    torch.onnx.export(scripted, (theirs,), path, input_names=["x"], dynamic_axes=free, dynamo=False)
    code(theirs).square().sum().backward()
    graph = ml.interop.from_onnx(path)
    with ml.Tape() as tape:
        ours = tape.watch(ml.Tensor(x))
        loss = (graph(ours) ** 2).sum()
    np.testing.assert_allclose(tape.gradients(loss, ours)[ours].numpy(), theirs.grad, atol=1e-5)
