"""Holds a CUDA kernel against the reference one that it replaces, run on the host in float64."""

import cupy
import numpy as np

from mindlayers._backends import HOST, current_backend
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.rounding import convert

# bfloat16 arrays are float32 inside a kernel. Only float16 is rounded on the way out.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "bfloat16": 2e-5, "float16": 1e-3}


def values(precision, *shape, seed=0, scale=1.0, offset=0.0):
    normal = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return convert(HOST.contexts[precision, False], np.asarray(normal * scale + offset), precision)


def scrambled(array):
    """The same values, with the axes laid out in reverse order."""
    return np.asfortranarray(array)


def on_card(value):
    return cupy.asarray(value) if isinstance(value, np.ndarray) else value


def on_host(kernel, *arguments):
    wide = [a.astype(np.float64) if _is_floats(a) else a for a in arguments]
    with np.errstate(all="ignore"):
        return kernel(Context(precision="float64"), *wide)


def run_override(kernel, precision, *arguments):
    k = current_backend().contexts[precision, False]
    uploaded = list(map(on_card, arguments))
    result = k.overrides[kernel.__name__](k, *uploaded)
    assert result is not NotImplemented, f"{kernel.__name__} declined"
    for given, after in zip(arguments, uploaded):
        if isinstance(given, np.ndarray):
            np.testing.assert_array_equal(after.get(), given, "an input was changed")
    return result


def check(kernel, precision, *arguments, tolerance=None):
    """Gives the host's result, for a backward pass to start from."""
    expected, found = on_host(kernel, *arguments), run_override(kernel, precision, *arguments)
    pairs = zip(expected, found, strict=True) if type(expected) is tuple else [(expected, found)]
    tolerance = TOLERANCES[precision] if tolerance is None else tolerance
    for wanted, array in pairs:
        wanted = np.asarray(wanted)
        assert array.shape == wanted.shape
        if not _is_floats(wanted):
            np.testing.assert_array_equal(array.get(), wanted, strict=True)
            continue
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) or 1
        np.testing.assert_allclose(array.get(), wanted, rtol=0, atol=tolerance * size)
    return expected


def _is_floats(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
