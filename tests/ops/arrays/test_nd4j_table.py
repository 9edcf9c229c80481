"""Every spelling in the manual's ND4J table, against that op's definition in plain Python."""

import cmath
import math
import operator
import re
import statistics
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import ops

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "java-formats.md").read_text("utf-8")
X = [[0.5, -0.75, 2.5], [-100.0, 1.5, 0.25]]
Y = [[0.5, 2.0, -1.0], [3.0, 1.500001, -4.0]]
S = 1.5
INSIDE_DOMAIN = [[0.5, 0.1, 0.9], [0.25, 1.0, 0.75]]
RESTRICTED = {"log", "sqrt", "pow", "asin", "acos"}


def softmax(x):
    return math.exp(x) / sum(math.exp(other) for row in X for other in row)


def fourier(row, sign):
    return [
        sum(x * cmath.exp(sign * 2j * math.pi * f * t / 4) for t, x in enumerate(row))
        for f in range(4)
    ]


def dot(x, y):
    return sum(map(operator.mul, x, y))


OF_EACH = {
    **{
        n: getattr(math, n)
        for n in [
            "ceil",
            "floor",
            "exp",
            "log",
            "sqrt",
            "sin",
            "cos",
            "asin",
            "acos",
            "atan",
            "tanh",
        ]
    },
    "abs": abs,
    "round": lambda x: math.floor(x + 0.5),
    "sign": lambda x: math.copysign(1, x),
    "neg": operator.neg,
    "pow": lambda x: x**S,
    "hardtanh": lambda x: min(max(x, -1), 1),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "sigmoidderivative": lambda x: x - x * x,
    "softmax": softmax,
    "softmaxderivative": lambda x: softmax(x) - softmax(x) ** 2,
    "relu": lambda x: max(x, S),
    "identity": float,
    "oneminus": lambda x: 1 - x,
    "ones": lambda x: 1,
    "maxout": lambda x: S,
    "stabilize": lambda x: math.copysign(min(abs(x * S), 87.3365), x) / S,
    "setrange": lambda x: min(max(x, -S), S),
    "linearindex": [*X[0], *X[1]].index,
}
ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    "div": operator.truediv,
    "rsub": lambda x, y: y - x,
    "rdiv": lambda x, y: y / x,
    "max": max,
    "min": min,
}
ORDER = [getattr(operator, name) for name in ["eq", "ne", "gt", "ge", "lt", "le"]]
PAIRWISE = {
    **ARITHMETIC,
    **dict(zip(["eq", "neq", "gt", "gte", "lt", "lte"], ORDER)),
    "copy": lambda x, y: y,
    "eps": lambda x, y: math.isclose(x, y, abs_tol=1e-5),
}
SCALAR_ORDER = "equals notequals greaterthan greaterthanorequal lessthan lessthanorequal"
SCALAR = {**ARITHMETIC, **dict(zip(SCALAR_ORDER.split(), ORDER)), "setvalorless": max}
OF_ALL = {
    "sum": sum,
    "prod": math.prod,
    "mean": statistics.mean,
    "max": max,
    "min": min,
    "iamax": lambda x: x.index(max(x)),
    "norm1": lambda x: sum(map(abs, x)),
    "norm2": lambda x: math.hypot(*x),
    "normmax": lambda x: max(map(abs, x)),
    "bias": lambda x: 0,
    "var": statistics.variance,
    "std": statistics.stdev,
}
OF_BOTH = {
    "dot": dot,
    "cosinesimilarity": lambda x, y: dot(x, y) / math.hypot(*x) / math.hypot(*y),
    "euclidean": math.dist,
    "manhattan": lambda x, y: sum(abs(a - b) for a, b in zip(x, y)),
}


def input_for(name):
    return INSIDE_DOMAIN if name in RESTRICTED else X


def each(function, *matrices):
    return [list(map(function, *rows)) for rows in zip(*matrices)]


WANTED = {
    **{("Transform", name): each(f, input_for(name)) for name, f in OF_EACH.items()},
    ("Transform", "fft"): [fourier(row, -1) for row in X],
    ("Transform", "ifft"): [[z / 4 for z in fourier(row, 1)] for row in X],
    **{("Pairwise", name): each(f, X, Y) for name, f in PAIRWISE.items()},
    **{("Scalar", f"{name}_scalar"): each(f, X, [[S] * 3] * 2) for name, f in SCALAR.items()},
    **{("Accumulation", name): f([*X[0], *X[1]]) for name, f in OF_ALL.items()},
    **{("Accumulation", name): f([*X[0], *X[1]], [*Y[0], *Y[1]]) for name, f in OF_BOTH.items()},
}
SPELLINGS = {
    (family, name): spelling
    for family, table in re.findall(r"^\| (\w+) \| Here .*?\n(.*?)(?:\n\n|\Z)", PAGE, re.M | re.S)
    for name, spelling in re.findall(r"^\| `(\w+)` \| `(.*?)` \|", table, re.M)
}


def test_the_table_has_every_op():
    assert SPELLINGS.keys() == WANTED.keys()


@pytest.mark.parametrize(("family", "name"), WANTED)
def test_spelling(family, name):
    names = {"ops": ops, "np": np, "x": ml.Tensor(input_for(name)), "y": ml.Tensor(Y), "s": S}
    found, wanted = eval(SPELLINGS[family, name], names), np.array(WANTED[family, name])
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found.numpy(), wanted, 1e-12, 1e-12)


def test_the_functions_listed_exist():
    page = (DOCS / "ops.md").read_text("utf-8")
    listed = re.findall(r"`(\w+)`", page.partition("## What there is")[2].partition("\n\nThe")[0])
    assert len(listed) > 100
    assert not [name for name in listed if not callable(getattr(ops, name, None))]
