from functools import partial

import numpy as np
import pytest
import torch

from mindlayers import ops
from tests.ops.arrays.oracle import (
    broadcastable,
    random_shape,
    same_as_numpy,
    same_as_torch,
    values,
)

EQUATIONS = [
    ("ij,jk", (2, 3), (3, 4)),
    ("bqd, bkd -> bqk", (2, 3, 4), (2, 5, 4)),
    ("...ij,...jk->...ik", (2, 1, 2, 3), (4, 3, 2)),
    ("i...j,j", (2, 3, 4), (4,)),
    ("ij,ij->i", (2, 3), (2, 1)),
    ("ij,k->k", (2, 3), (4,)),
    ("ii", (3, 3)),
    ("iji->ji", (3, 2, 3)),
    ("...ii,i->...", (2, 3, 3), (3,)),
    ("ba", (2, 3)),
    ("aB,aC", (2, 3), (2, 1)),
    ("i,j,ij,->", (2,), (3,), (2, 3), ()),
    ("ij,jk->ik", (2, 0), (0, 3)),
    ("i,i", (1,), (1,)),
]


@pytest.mark.parametrize("case", EQUATIONS, ids=lambda case: case[0])
def test_einsum_matches_pytorch(case):
    equation, *shapes = case
    rng = np.random.default_rng(1)
    arrays = [values(rng, shape) for shape in shapes]
    same_as_torch(partial(ops.einsum, equation), partial(torch.einsum, equation), *arrays)


@pytest.mark.parametrize("seed", range(30))
def test_matmul_matches_pytorch(seed):
    rng = np.random.default_rng(seed)
    stack, (n, k, m) = random_shape(rng, 0, 3), rng.integers(0 if seed < 8 else 1, 4, 3).tolist()
    a = (k,) if rng.random() < 0.25 else (*broadcastable(rng, stack), n, k)
    b = (k,) if rng.random() < 0.25 else (*broadcastable(rng, stack), k, m)
    same_as_torch(ops.matmul, torch.matmul, values(rng, a), values(rng, b))


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4), (0, 4)])
def test_linear_matches_pytorch(shape):
    rng = np.random.default_rng(2)
    arrays = [values(rng, s) for s in (shape, (5, 4), (5,))]
    same_as_torch(ops.linear, torch.nn.functional.linear, *arrays)
    same_as_torch(ops.linear, torch.nn.functional.linear, *arrays[:2])


@pytest.mark.parametrize("a", [(), (3,), (2, 3), (4, 2, 3)])
@pytest.mark.parametrize("b", [(3,), (3, 2), (5, 3, 2), (2, 4, 3, 2)])
def test_dot_matches_numpy_on_integers(a, b):
    rng = np.random.default_rng(3)
    same_as_numpy(ops.dot, np.dot, np.asarray(rng.integers(9, size=a)), rng.integers(9, size=b))
