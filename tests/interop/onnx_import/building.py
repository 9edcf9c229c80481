"""Small ONNX models from their text form, and checks against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import mindlayers as ml
from mindlayers.interop import from_onnx

DOMAINS = '"com.microsoft": 1, "ai.onnx.ml": 3'


def model_of(text, opset=18, **weights):
    """`text` is `(inputs) => (outputs) { nodes }`. A weight is an array, or a shape to fill."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "acme": 1, {DOMAINS}]> model '
    model = onnx.parser.parse_model(header + text)
    for name, weight in weights.items():
        array = normal(*weight, seed=name) if isinstance(weight, tuple) else np.asarray(weight)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def normal(*shape, seed=""):
    return np.random.default_rng([*seed.encode(), *shape]).standard_normal(shape, np.float32)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def reference(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {named.name: x for named, x in zip(session.get_inputs(), inputs)})


def checked(model, *examples, tolerance=1e-5):
    """The import, after a round trip and after giving onnxruntime's outputs for each example."""
    imported = from_onnx(model)
    loaded = ml.from_json(imported.to_json())
    assert loaded.equals(imported)
    for inputs in map(as_tuple, examples):
        wanted = reference(model, *inputs)
        called = tuple(y.numpy() for y in as_tuple(imported(*inputs)))
        for outputs in as_tuple(loaded.predict(*inputs)), called:
            for ours, theirs in zip(outputs, wanted, strict=True):
                np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
    return loaded


def checked_both_ways(model, folder, *examples, tolerance=1e-5):
    """As `checked`. The import is also exported again, and has to give the same in onnxruntime."""
    imported, path = checked(model, *examples, tolerance=tolerance), folder / "again.onnx"
    ml.interop.to_onnx(imported, path)
    onnx.checker.check_model(path)
    for inputs in map(as_tuple, examples):
        pairs = zip(reference(onnx.load(path), *inputs), reference(model, *inputs), strict=True)
        for again, original in pairs:
            np.testing.assert_allclose(again, original, tolerance, tolerance, strict=True)
    return imported


def steps(graph):
    """The type of each layer and the name of each op that a graph calls."""
    targets = (step.target for step in graph.program.steps)
    return [type(t).__name__ if isinstance(t, ml.Layer) else t.name for t in targets]
