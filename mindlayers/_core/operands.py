"""What an op accepts as input, and the type in which it then computes."""

import sys
from collections.abc import Container
from typing import Any, Literal, TypeAlias

import numpy as np

from mindlayers._backends import HOST, current_backend, to_host
from mindlayers._context import scope
from mindlayers._core.lineage import flattened
from mindlayers._core.numpy_results import MarkedNumber
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import is_symbolic
from mindlayers._core.tensor import Constant, Tensor, as_tensor
from mindlayers._dtypes import COMPLEXES, FLOATS, IN_MEMORY, INEXACT, dtype_of, promote
from mindlayers._errors import InputError, TraceError
from mindlayers._ir.dims import Dim, Shape
from mindlayers.compat.reference.rounding import convert

# The values on which an op is defined. "float" and "inexact" turn integers into floats, and
# "float" and "real" refuse complex numbers.
Domain: TypeAlias = Literal["float", "inexact", "real", "any"]

_AS_THEY_ARE = frozenset((type(None), bool, float, complex, Dim))
_NUMBER_RANKS = {bool: 0, int: 1, Dim: 1, float: 2, complex: 3}


def as_operand(value: Any) -> Any:
    """A tensor, a Python number, a free size or None."""
    if isinstance(value, Tensor) or type(value) in _AS_THEY_ARE:
        return value
    if type(value) is int:
        if abs(value) > sys.float_info.max:
            bits = value.bit_length()
            raise InputError(f"expected a number that fits float64, found one of {bits:,} bits")
        return value
    if isinstance(value, (np.number, np.bool_)) and not isinstance(value, MarkedNumber):
        return value.item()
    return as_tensor(value, Constant)


def shape_of(operand: Any) -> Shape | None:
    """A number has no axes. An operand that is left out, or of unknown shape, gives None."""
    if isinstance(operand, Tensor):
        return operand._shape
    return None if operand is None else ()


def common_dtype(operands: list[Any], exact: Container[int], domain: Domain) -> str:
    """Tensors decide. Bare arrays and numbers only make integers inexact, or reals complex.

    Inside a layer, parameters count as having its compute precision.
    """
    running = scope.running.get()
    compute = running and running.compute
    dtype = bare = None
    number_rank = 0
    for position, operand in enumerate(operands):
        if operand is None or position in exact:
            continue
        if not isinstance(operand, Tensor):
            number_rank = max(number_rank, _NUMBER_RANKS[type(operand)])
            continue
        found = operand._dtype
        if type(operand) is Constant and found in INEXACT:
            bare = promote(bare or found, found)
            continue
        if compute and found in FLOATS and isinstance(operand, Parameter):
            found = compute
        dtype = found if dtype is None else promote(dtype, found)

    if dtype not in INEXACT:
        if bare is not None:
            dtype = compute if compute and bare in FLOATS else bare
        elif number_rank > 1 or domain in ("float", "inexact"):
            dtype = compute or "float32"
        elif dtype is None or (dtype == "bool" and number_rank):
            dtype = "int64" if number_rank else "bool"
    assert dtype is not None
    if number_rank == 3 or bare in COMPLEXES:
        dtype = promote(dtype, "complex64")
    if dtype in COMPLEXES and domain in ("float", "real"):
        raise InputError(f"expected real numbers, found {dtype}")
    return dtype


def write_out(result: Tensor, out: Any) -> Tensor:
    """Copy a result into `out`, a tensor or a NumPy array."""
    if scope.tape.get() is not None:
        raise InputError("out= cannot be used under a tape, which needs the old values")
    if is_symbolic(result) or is_symbolic(out):
        raise TraceError("out= cannot be used with symbolic tensors")
    if not isinstance(out, Tensor | np.ndarray):
        raise InputError(f"expected a Tensor or a NumPy array as out, found {type(out).__name__}")
    dtype = out.dtype if isinstance(out, Tensor) else dtype_of(out)
    if out.shape != result.shape:
        raise InputError(f"expected out to have shape {result.shape}, found {out.shape}")
    if not np.can_cast(IN_MEMORY[result.dtype], IN_MEMORY[dtype], "same_kind"):
        raise InputError(f"expected out to hold {result.dtype} values, found {dtype}")
    scope.run_deferred_ops()
    backend = current_backend() if isinstance(out, Tensor) else HOST
    if isinstance(out, Tensor):
        out._refuse_int8("changed in place")
    destination = out._held_on(backend) if isinstance(out, Tensor) else out
    values = result._data if isinstance(out, Tensor) else to_host(result._data)
    if isinstance(destination, np.ndarray) and not destination.flags.writeable:
        raise InputError(
            "expected out to be writable, found a read-only array. "
            "To change part of a bfloat16 or int8 weight, assign() the whole weight"
        )
    if isinstance(out, Tensor):
        out._overwritten()
    with np.errstate(all="ignore"):
        destination[...] = convert(backend.contexts[dtype, False], values, dtype)
    if not isinstance(out, Tensor):
        return result if result.dtype == dtype else Tensor(result, dtype)
    out._overwritten()
    out._origin = None
    if not isinstance(out, Parameter):
        out._lineage = flattened([result._lineage], without=out)
    if (owner := out._owner) is not None and not isinstance(owner, Parameter):
        owner._origin = None
        owner._lineage = flattened([owner._lineage, result._lineage], without=owner)
    return out
