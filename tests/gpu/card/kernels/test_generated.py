"""Kernels that are generated from elementwise array code."""

import numpy as np
import pytest

from mindlayers._backends import HOST, current_backend
from mindlayers._backends.cuda import symbols
from mindlayers._backends.cuda.fusion import Fused, _kernel
from mindlayers.compat.reference import activations, dropout, losses
from mindlayers.compat.reference.rounding import round_to_bfloat16
from tests.gpu.card.kernels.compare import check, on_card, run_override, values

SETTINGS = {"elu": (0.7,), "hardtanh": (-0.5, 1.5), "leaky_relu": (0.1,), "softplus": (2.0, 3.0)}
SPECIAL = np.float32([-np.inf, -2.5, -1, -0.0, 0, 0.5, 1, 1.5, 3, np.inf, np.nan])


def assert_fused_as_numpy(function, *arrays):
    found = Fused(function)(current_backend().contexts["float32", False], *map(on_card, arrays))
    with np.errstate(all="ignore"):
        expected = function(HOST.contexts["float32", False], *arrays)
    for position, (array, wanted) in enumerate(zip(found, expected, strict=True)):
        assert array.dtype == wanted.dtype
        np.testing.assert_allclose(array.get(), wanted, rtol=2e-6, err_msg=f"result {position}")


@pytest.mark.parametrize("name", activations.FORMULAS)
def test_activations(name):
    x, settings = values("float32", 3, 50, scale=3), SETTINGS.get(name, ())
    check(activations.activate, "float32", x, name, *settings)
    check(activations.activate_backward, "float32", values("float32", 3, 50), x, name, *settings)


def test_every_precision(precision):
    x, other = values(precision, 3, 50, scale=3), values(precision, 3, 50, seed=1)
    check(activations.activate, precision, x, "gelu")
    check(
        activations.relu_backward,
        precision,
        other,
        check(activations.relu, precision, x).astype(x.dtype),
    )
    check(dropout.scale_kept, precision, x, other > 0, 1.25)
    check(losses.pointwise_loss, precision, "huber", (0.5,), x, other)


def test_bfloat16_rounding_is_bit_for_bit():
    high = np.arange(1 << 16, dtype=np.uint32)[::37] << 16
    edges = np.uint32([0x7F7F0000, 0x7F800000, 0x7FFF0000, 0xFFFF0000])
    lows = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (np.concatenate([high, edges])[:, None] | lows).view(np.float32)
    expected = round_to_bfloat16(HOST.contexts["bfloat16", False], x)
    found = run_override(round_to_bfloat16, "bfloat16", x).get()
    np.testing.assert_array_equal(found.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint32", "bool"])
def test_every_ufunc_computes_as_in_numpy(dtype):
    x = SPECIAL if dtype == "float32" else np.array([-128, -3, 0, 1, 2, 127]).astype(dtype)
    a, b = (array.copy() for array in np.broadcast_arrays(x[:, None], x))

    def is_defined(ufunc):
        try:
            return ufunc.resolve_dtypes((*[x.dtype] * ufunc.nin, None))[0] == dtype
        except TypeError:
            return False

    forms = symbols._FOR_FLOATS if dtype == "float32" else symbols._FOR_ANY_TYPE
    ufuncs = [getattr(np, name) for name in forms if is_defined(getattr(np, name))]
    assert len(ufuncs) > 15
    assert_fused_as_numpy(
        lambda k, *pair: tuple(getattr(k.xp, u.__name__)(*pair[: u.nin]) for u in ufuncs), a, b
    )


def test_types_numbers_and_broadcasting_follow_numpy():
    def mixed(k, half, whole):
        product = (half * 0.1 + 3) * whole
        chosen = k.xp.where(whole > 1, half, -np.inf)
        return (
            product,
            chosen,
            2 ** (half * np.float32(0.5)) + whole**2,
            k.xp.clip(half / whole, 0, None),
        )

    assert_fused_as_numpy(mixed, values("float16", 3, 5), np.int8([[1], [2], [-3]]))


def test_a_new_constant_needs_no_new_kernel(traffic):
    x = values("float32", 4, 3)
    check(activations.activate, "float32", x, "leaky_relu", 0.1)
    kernels = _kernel.cache_info().currsize
    with traffic() as seen:
        check(activations.activate, "float32", x, "leaky_relu", 0.37)
    assert seen["launches"] == 1
    assert _kernel.cache_info().currsize == kernels


@pytest.mark.parametrize(
    "function",
    [lambda k, x: x - x.sum(), lambda k, x: x * x.shape[0], lambda k, x: k.xp.floor_divide(x, 2)],
)
def test_code_that_cannot_be_fused_runs_as_it_is(function):
    backend, x = current_backend(), values("float32", 4, 3)
    k = backend.contexts["float32", False]
    assert Fused(function)(k, on_card(x)) is NotImplemented
    expected = function(HOST.contexts["float32", False], x)
    np.testing.assert_allclose(backend.fuse(function)(k, on_card(x)).get(), expected, atol=1e-5)
