"""Exporting a model, and holding onnxruntime's outputs against its own."""

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose, assert_array_equal

import mindlayers as ml
from mindlayers._tree import leaves


class Exported:
    def __init__(self, model, folder, examples=None):
        self.model, self.path = model, folder / "model.onnx"
        ml.interop.to_onnx(model, self.path, examples)
        onnx.checker.check_model(self.path, full_check=True)
        self.proto = onnx.load(self.path, load_external_data=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])

    @property
    def inputs(self):
        return {x.name: declared_shape(x) for x in self.proto.graph.input}

    @property
    def outputs(self):
        return {x.name: declared_shape(x) for x in self.proto.graph.output}

    @property
    def operators(self):
        return [node.op_type for node in self.proto.graph.node]

    def run(self, *arrays):
        return self.session.run(None, dict(zip(self.inputs, arrays, strict=True)))

    def agrees(self, *arrays, tolerance=2e-5, wanted=None):
        wanted = self.model(*arrays) if wanted is None else wanted
        found = self.run(*arrays)
        assert_same(found, wanted, tolerance)
        for shape, array in zip(self.outputs.values(), found):
            assert len(shape) == array.ndim
            assert all(a == b for a, b in zip(shape, array.shape) if isinstance(a, int))
        return self


def declared_shape(value):
    sizes = value.type.tensor_type.shape.dim
    return tuple(s.dim_value if s.HasField("dim_value") else s.dim_param or None for s in sizes)


def assert_same(found, wanted, tolerance=2e-5):
    found, wanted = (
        [
            x.numpy() if isinstance(x, ml.Tensor) else np.asarray(x)
            for x in leaves(y)
            if x is not None
        ]
        for y in (found, wanted)
    )
    for a, b in zip(found, wanted, strict=True):
        if b.dtype.kind == "f":
            assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)
        else:
            assert_array_equal(a, b, strict=True)


def graph_of(function, *arrays, free=None):
    """A graph on inputs like `arrays`. `free` maps sizes to the names that replace them."""
    inputs = [ml.Input([(free or {}).get(n, n) for n in x.shape], x.dtype) for x in arrays]
    return ml.Graph(inputs, function(*inputs))
