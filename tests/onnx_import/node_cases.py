"""Running ONNX's own node cases. `python -m tests.onnx_import.node_cases` rewrites the docs' table."""

import pickle
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import mindlayers as ml
from mindlayers._dtypes import IN_MEMORY
from mindlayers.interop import from_onnx

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs" / "onnx.md"
TABLE_START, TABLE_END = "<!-- generated: start -->\n", "<!-- generated: end -->\n"

# The operators of ordinary networks. The three optimisers are among them, and are not imported.
COMMON = """
    Conv ConvTranspose MaxPool AveragePool GlobalAveragePool GlobalMaxPool Pad Resize DepthToSpace
    SpaceToDepth BatchNormalization LayerNormalization InstanceNormalization GroupNormalization
    RMSNormalization LpNormalization LRN Dropout RNN GRU LSTM Attention RotaryEmbedding Trilu Gemm
    MatMul Einsum Relu LeakyRelu PRelu Elu Selu Celu Gelu Sigmoid HardSigmoid HardSwish Swish Mish
    Tanh Softplus Softsign Softmax LogSoftmax Clip Add Sub Mul Div Pow Sqrt Exp Log Erf Neg Abs
    Reciprocal Sin Cos Min Max Sum Where Equal Less Greater Not And ReduceMean ReduceSum ReduceMax
    ReduceMin ReduceL2 ArgMax CumSum TopK Reshape Flatten Transpose Squeeze Unsqueeze Concat Split
    Slice Gather GatherElements Expand Tile Shape Identity Constant ConstantOfShape Range Cast
    SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss Adam Adagrad Momentum
""".split()  # noqa: SIM905


@cache
def cases():
    """ONNX generates its cases, which takes 20 seconds, so they are kept on disk."""
    path = ROOT / ".cache" / f"onnx-{onnx.__version__}-numpy-{np.__version__}-cases.pickle"
    if not path.exists():
        from onnx.backend.test.loader import load_model_tests

        from mindlayers.serialization.atomic import atomic_write

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            generated = load_model_tests(kind="node")
        path.parent.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            pickle.dump(generated, file)
    return pickle.loads(path.read_bytes())


def operator_of(case):
    """The operator of a case of one node; None for a case that spells one out with others."""
    nodes = case.model.graph.node
    return nodes[0].op_type if len(nodes) == 1 and "_expanded" not in case.name else None


def as_array(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic | float | int) else None


def is_ordinary(case):
    """Whether all its inputs and outputs are arrays of NumPy's own numbers or booleans."""
    arrays = [as_array(value) for pair in case.data_sets for side in pair for value in side]
    return all(a is not None and a.dtype.name in IN_MEMORY.keys() - {"bfloat16"} for a in arrays)


def with_constants(model, inputs):
    """The model with all inputs but the first stored in it, as real models have their settings."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for declared, array in list(zip(model.graph.input, inputs))[1:]:
        copy.graph.initializer.append(numpy_helper.from_array(array, declared.name))
    return copy


def run(case, constants=False):
    """ "passed" or "refused". A wrong answer raises AssertionError."""
    for given, wanted in case.data_sets:
        inputs = list(map(as_array, given))
        model = case.model
        if constants:
            model, inputs = with_constants(model, inputs), inputs[:1]
        try:
            imported = from_onnx(model)
        except ml.FormatError:
            return "refused"
        loaded = ml.from_json(imported.to_json())
        assert loaded.equals(imported)
        found = loaded.predict(*inputs)
        found = found if isinstance(found, tuple) else (found,)
        for ours, theirs in zip(found, map(as_array, wanted), strict=True):
            assert ours.shape == theirs.shape
            assert ours.dtype == IN_MEMORY[theirs.dtype.name]
            if ours.dtype.kind in "fc":
                np.testing.assert_allclose(ours, theirs.astype(ours.dtype), case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(ours, theirs)
    return "passed"


@cache
def results(operator):
    """The verdict on each ordinary case of an operator."""
    verdicts = {}
    for case in cases():
        if operator_of(case) == operator and is_ordinary(case):
            try:
                verdicts[case.name] = run(case)
            except (AssertionError, ml.MindLayersError) as error:
                verdicts[case.name] = f"wrong: {error}"
    return verdicts
