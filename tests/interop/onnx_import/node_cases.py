"""Running ONNX's own node cases. As a program, this rewrites the table in docs/onnx.md."""

import pickle
import warnings
from collections import Counter
from functools import cache
from pathlib import Path
from textwrap import fill

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import mindlayers as ml
from mindlayers._dtypes import IN_MEMORY
from mindlayers.interop import from_onnx
from mindlayers.interop._onnx_import import conversion
from mindlayers.interop._onnx_import.flow import RANDOM
from mindlayers.interop._onnx_import.runtime_signatures import SIGNATURES

ROOT = Path(__file__).parents[3]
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
_STANDARD = (name for name in conversion.OPERATORS if name[0] != "<" and name not in SIGNATURES)
SUPPORTED = sorted((name.rpartition(".")[2] for name in _STANDARD), key=str.lower)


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
    # The expected values of a random case are one draw, which no other generator repeats.
    every = pickle.loads(path.read_bytes())
    return [c for c in every if all(node.op_type not in RANDOM for node in c.model.graph.node)]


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
    """Gives "passed" or "refused". A wrong answer raises AssertionError."""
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
                # ONNX's own runner allows bfloat16 two units in the last place.
                rtol = 2**-6 if theirs.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(ours, theirs.astype(ours.dtype), rtol, case.atol)
            else:
                np.testing.assert_array_equal(ours, theirs)
    return "passed"


@cache
def verdicts():
    """Counts by operator, over every ordinary case of one node."""
    counts = {}
    for case in cases():
        if (operator := operator_of(case)) and is_ordinary(case):
            try:
                verdict = run(case)
            except (AssertionError, ml.MindLayersError) as error:
                verdict = f"{case.name} is wrong: {error}"
            counts.setdefault(operator, Counter())[verdict] += 1
    return counts


def totals(operators):
    """How many cases pass, and how many there are."""
    counts = sum((verdicts().get(operator, Counter()) for operator in operators), Counter())
    return counts["passed"], counts.total()


def table(columns=3):
    cells = [
        f"{name} | " + ("{} of {}".format(*totals([name])) if name in verdicts() else "no case")
        for name in SUPPORTED
    ]
    height = -(-len(cells) // columns)
    cells += [" | "] * (height * columns - len(cells))
    rows = [" | ".join(cells[row::height]) for row in range(height)]
    refused = ", ".join(sorted(verdicts().keys() - {*SUPPORTED}, key=str.lower))
    summary = (
        "With onnx {}, {} of the {} cases of the {} operators of common networks pass, and {:,} of "
        "the {:,} cases of all operators. The others are refused."
    ).format(onnx.__version__, *totals(COMMON), len(COMMON), *totals(verdicts()))
    lines = [" | ".join(["Operator | Cases passed"] * columns), " | ".join(["---"] * 2 * columns)]
    grid = "\n".join(f"| {line} |" for line in lines + rows)
    return f"{fill(summary, 100)}\n\n{grid}\n\n{fill(f'Not supported: {refused}.', 100)}\n"


def page_with_table():
    before, _, rest = DOCS.read_text("utf-8").partition(TABLE_START)
    return before + TABLE_START + table() + TABLE_END + rest.partition(TABLE_END)[2]


if __name__ == "__main__":
    DOCS.write_text(page_with_table(), "utf-8")
