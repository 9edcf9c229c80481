"""The one op that layers themselves need: a change of element type."""

from typing import Any

from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import COMPLEXES, INEXACT, Array, dtype_name
from mindlayers._ir.shapes import same_shape
from mindlayers.compat.kernel import Context


@op(shape=same_shape, domain="any", style="kernel", result=lambda _, dtype: dtype_name(dtype))
def _astype(k: Context, x: Array, *, dtype: str) -> Any:
    if k.precision in COMPLEXES and dtype not in (*COMPLEXES, "bool"):
        x = x.real
    # The op rounds the result, and the tape the gradient.
    return x, [lambda g: g] if dtype in INEXACT else None


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if x._dtype == dtype else _astype(x, dtype=dtype)
