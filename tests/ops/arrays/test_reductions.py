import math
from functools import partial

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import ops
from tests.ops.arrays.oracle import random_axes, random_shape, same_as_numpy, same_as_torch, values


def torch_prod(x, dim, keepdim):
    for axis in dim:
        x = x.prod(axis, True)
    return x if keepdim else x.squeeze(dim)


REDUCTIONS = {
    "sum": (ops.sum, torch.sum),
    "mean": (ops.mean, torch.mean),
    "prod": (ops.prod, torch_prod),
    "max": (ops.max, torch.amax),
    "min": (ops.min, torch.amin),
    "logsumexp": (ops.logsumexp, torch.logsumexp),
    "var": (ops.var, partial(torch.var, correction=0)),
    "std": (ops.std, partial(torch.std, correction=0)),
    **{
        f"norm{p}": (partial(ops.norm, ord=p), partial(torch.linalg.vector_norm, ord=p))
        for p in (1, 2, 3, math.inf)
    },
}
DISTANCES = {
    "vecdot": lambda a, b, dim: (a.conj() * b).sum(dim),
    "euclidean_distance": lambda a, b, dim: (abs(a - b) ** 2).sum(dim) ** 0.5,
    "manhattan_distance": lambda a, b, dim: abs(a - b).sum(dim),
    "cosine_similarity": lambda a, b, dim: (
        (a.conj() * b).sum(dim) / ((abs(a) ** 2).sum(dim) * (abs(b) ** 2).sum(dim)) ** 0.5
    ),
}


def dims(axis, rank):
    return tuple(range(rank)) if axis is None else axis if isinstance(axis, tuple) else (axis,)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction_matches_pytorch(name):
    rng = np.random.default_rng(1)
    ours, theirs = REDUCTIONS[name]
    for round in range(16):
        x = values(rng, random_shape(rng, 1))
        x = x.round() if round % 2 else x  # ties and zeros
        axis, keep = random_axes(rng, x.ndim), bool(rng.integers(2))
        same_as_torch(
            partial(ours, axis=axis, keepdims=keep),
            partial(theirs, dim=dims(axis, x.ndim), keepdim=keep),
            x,
        )


@pytest.mark.parametrize("name", ["var", "std"])
def test_correction(name):
    x = values(np.random.default_rng(2), (3, 5))
    same_as_torch(
        partial(getattr(ops, name), axis=1, ddof=1), partial(getattr(torch, name), dim=1), x
    )


@pytest.mark.parametrize("name", DISTANCES)
def test_distance_matches_its_formula(name):
    rng = np.random.default_rng(3)
    for _ in range(8):
        shape = random_shape(rng, 1)
        a, b, axis = values(rng, shape), values(rng, shape), random_axes(rng, len(shape))
        ours, theirs = partial(getattr(ops, name), axis=axis), DISTANCES[name]
        same_as_torch(ours, partial(theirs, dim=dims(axis, len(shape))), a, b)
        same_as_numpy(ours, partial(theirs, dim=axis), a + 1j * b, b - 2j * a)


def test_cosine_of_float16_vectors_whose_length_overflows():
    x = ml.Tensor([5e4] * 4, "float16")
    assert ops.cosine_similarity(x, -x).item() == -1


def test_distances_of_zeros_and_of_unsigned_integers():
    assert ops.cosine_similarity(ml.Tensor([0, 0], "float16"), [1.0, 2.0]).item() == 0
    assert ops.euclidean_distance(np.uint8([0, 4]), np.uint8([3, 0])).item() == 5
    assert ops.cosine_similarity(np.uint8([16, 0]), np.uint8([200, 0])).item() == 1


@pytest.mark.parametrize(
    "name", ["argmax", "argmin", "any", "all", "sum", "prod", "max", "cumsum", "cumprod"]
)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "bool", "float64"])
def test_every_type_matches_numpy(name, dtype):
    x = np.random.default_rng(4).integers(0, 4, (3, 4, 2)).astype(dtype) * np.array(41, dtype)
    for axis in None, 0, 1, -1:
        same_as_numpy(
            partial(getattr(ops, name), axis=axis), partial(getattr(np, name), axis=axis), x
        )


def test_argmax_over_several_axes_counts_row_by_row():
    x = values(np.random.default_rng(5), (2, 3, 4))
    assert ops.argmax(x, (2, 0)).tolist() == [x[:, i].argmax() for i in range(3)]


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_scan_matches_pytorch(name):
    rng = np.random.default_rng(6)
    for _ in range(12):
        x = values(rng, random_shape(rng, 1)).round()
        axis = int(rng.integers(-x.ndim, x.ndim))
        same_as_torch(
            partial(getattr(ops, name), axis=axis), partial(getattr(torch, name), dim=axis), x
        )


@pytest.mark.parametrize("descending", [False, True])
def test_sort_and_top_k_match_pytorch(descending):
    rng = np.random.default_rng(7)
    for _ in range(8):
        x = values(rng, random_shape(rng, 1))
        axis = int(rng.integers(-x.ndim, x.ndim))
        k = int(rng.integers(x.shape[axis] + 1))
        same_as_torch(
            partial(ops.top_k, k=k, axis=axis, largest=descending),
            partial(torch.topk, k=k, dim=axis, largest=descending),
            x,
        )
        same_as_torch(
            lambda x, axis=axis: [
                f(x, axis, descending=descending) for f in (ops.sort, ops.argsort)
            ],
            partial(torch.sort, dim=axis, descending=descending, stable=True),
            x.round(),
        )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_long_sums_stay_accurate(dtype):
    x = ml.Tensor(np.full((200_000, 2), 0.1), dtype)
    each = x[0, 0].item()
    tolerance = {"float32": 1e-6, "float16": 1e-3, "bfloat16": 8e-3}[dtype]
    for total in x.sum(0), x.T.sum(1), x.cumsum(0)[-1], x.mean(0) * 1000 * 200:
        np.testing.assert_allclose(total.numpy(), each * 200_000, tolerance)


def test_large_values():
    assert ops.logsumexp([1e4, 1e4]).item() == pytest.approx(1e4 + math.log(2))
    assert ops.logsumexp([-np.inf, -np.inf]).item() == -np.inf
    assert ops.norm(np.float16([3000, 4000])).item() == 5000
    assert ops.var(np.float32([1e6 + 1, 1e6 + 3])).item() == 1


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", s) for s in (1e19, 1e20, 1e37, 1e-19, 1e-25, 1e-36)]
    + [("float64", 1e200), ("float64", 1e-200), ("bfloat16", 1e20)],
)
def test_norms_and_spreads_are_right_wherever_they_fit(dtype, size):
    """PyTorch gives the answers, for values brought near 1 in float64."""
    sizes = np.array([[size], [1.0]])
    x = ml.Tensor(values(np.random.default_rng(3), (2, 40)) * sizes, dtype)
    tolerance = {"float64": 1e-12, "float32": 2e-5, "bfloat16": 2e-2}[dtype]
    pairs = [
        (partial(ops.norm, ord=p, axis=1), partial(torch.linalg.vector_norm, ord=p, dim=1), 1)
        for p in (0.5, 1, 2, 3, 20)
    ]
    pairs.append((partial(ops.std, axis=1), partial(torch.std, dim=1, correction=0), 1))
    if 1e-20 < size < 1e20:
        pairs.append((partial(ops.var, axis=1), partial(torch.var, dim=1, correction=0), 2))
    for ours, theirs, degree in pairs:
        near_one = torch.tensor(x.numpy() / sizes, requires_grad=True)
        wanted = theirs(near_one)
        wanted.sum().backward()
        with ml.Tape() as tape:
            found = ours(tape.watch(x))
            total = found.sum()
        if wanted[0].item() * size**degree < float(np.finfo(found.numpy().dtype).max):
            found = found.numpy() / sizes[:, 0] ** degree
            np.testing.assert_allclose(found, wanted.detach(), tolerance)
            slopes = tape.gradients(total, x)[x].numpy() / sizes ** (degree - 1)
            np.testing.assert_allclose(slopes, near_one.grad, tolerance, tolerance)
    np.testing.assert_allclose(ops.cosine_similarity(x, -x, 1).numpy(), -1, tolerance)


def test_rescaling_keeps_special_values_and_small_differences():
    x = np.float32([[0, 0], [np.inf, 1], [np.nan, 1], [1e6 + 1, 1e6 + 3], [3e38, -3e38]])
    np.testing.assert_array_equal(ops.std(x, 1).numpy(), [0, np.nan, np.nan, 1, x[4, 0]])
    np.testing.assert_array_equal(ops.norm(x[:3], 2, 1).numpy(), [0, np.inf, np.nan])
    assert ops.norm(np.complex64([3e30, 4e30j])).item() == pytest.approx(5e30)


def test_products_of_a_dot_are_as_wide_as_their_sum():
    found = ops.vecdot(np.float16([300, 300]), np.float16([300, -299]))
    assert (found.dtype, found.item()) == ("float16", 300)
    assert ops.vecdot(np.uint8([200, 100]), np.uint8([200, 100])).item() == 50_000


def test_empty_arrays_and_no_axes():
    empty = np.zeros((0, 3))
    assert ops.sum(empty, 0).tolist() == ops.norm(empty, math.inf, 0).tolist() == [0, 0, 0]
    assert ops.prod(empty).item() == 1
    assert np.isnan(ops.mean(empty).item())
    for function in ops.max, ops.argmax, ops.mean, ops.std, ops.logsumexp:
        assert function(empty, 1).shape == (0,)
    assert ops.sum([[1, 2]], ()).tolist() == [[1, 2]]


@pytest.mark.parametrize("x", [np.array(-3.0), np.array([[-3.0, 2.0]])], ids=["scalar", "row"])
def test_reducing_one_value_computes_and_copies(x):
    axis = 0 if x.ndim else None
    for function, wanted in (ops.norm, abs(x)), (ops.var, 0 * x), (ops.sum, x), (ops.max, x):
        tensor = ml.Tensor(x)
        found = function(tensor, axis=axis)
        ops.add(tensor, 100, out=tensor)
        assert found.tolist() == wanted.squeeze().tolist()
    assert ops.argmax(x, axis).tolist() == np.argmax(x, axis).tolist()


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_values_match_numpy(dtype):
    rng = np.random.default_rng(8)
    z = (values(rng, (1, 4, 3)) + 1j * values(rng, (1, 4, 3))).astype(dtype)
    check = partial(same_as_numpy, tolerance=1e-5 if dtype == "complex64" else 1e-9)
    for name in [
        "abs",
        "real",
        "imag",
        "angle",
        "conj",
        "exp",
        "log",
        "sqrt",
        "tanh",
        "sin",
        "square",
        "negative",
        "isnan",
    ]:
        check(getattr(ops, name), getattr(np, name), z)
    for name in ["add", "subtract", "multiply", "divide", "power", "equal"]:
        check(getattr(ops, name), getattr(np, name), z, z[0, ::-1])
    check(lambda z: (z @ z.mT, z**2, z * 2j), lambda z: (z @ z.mT, z**2, z * 2j), z)
    for axis in None, 1, -1:
        for name in ["sum", "prod", "mean", "var", "std", "cumsum"]:
            check(partial(getattr(ops, name), axis=axis), partial(getattr(np, name), axis=axis), z)
        for order in 1, 2, math.inf:
            settings = {"ord": order, "axis": axis}
            check(partial(ops.norm, **settings), partial(np.linalg.vector_norm, **settings), z)


@pytest.mark.parametrize("n", [None, 3, 8])
def test_fourier_transform_is_the_sum_that_defines_it(n):
    x = values(np.random.default_rng(9), (5, 2))
    length = n or 5
    fitted = np.pad(x, [(0, 3), (0, 0)])[:length]
    matrix = np.exp(-2j * np.pi * np.outer(range(length), range(length)) / length)
    same_as_numpy(lambda x: ops.fft(x, n, 0), lambda x: matrix @ fitted, x)
    same_as_numpy(lambda x: ops.ifft(x, n, 0), lambda x: matrix.conj() @ fitted / length, x)
    assert ops.fft(ml.Tensor(x, "float16")).dtype == ops.fft([1, 2]).dtype == "complex64"


def test_a_gradient_through_complex_values_is_refused():
    with ml.Tape() as tape:
        x = tape.watch(ml.Tensor([1.0, 2.0]))
        y = abs(ops.fft(x)).sum()
    with pytest.raises(ml.InputError, match="gradients do not pass through complex values"):
        tape.gradients(y, x)
