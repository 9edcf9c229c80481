"""Products that read a narrow weight as it is stored."""

import cupy
import numpy as np

from mindlayers._backends.cuda.bfloat16 import BFLOAT16
from mindlayers._backends.cuda.launch import each_row, launch, packed
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._compact import Compact
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import linear

_FEW_ROWS = 4  # for more, widening a block of the weight for cuBLAS pays


@overrides(linear.compact_linear)
def compact_linear(k: Context, x: Array, weight: Compact) -> Array:
    if weight.kind == k.precision == "bfloat16" and BFLOAT16 is not None:
        return linear.matmul(k, x, weight.values.view(BFLOAT16).T)
    if len(x) > _FEW_ROWS or x.itemsize > 4:
        return NotImplemented
    y = cupy.empty((len(x), len(weight)), np.float32)
    arguments = packed(x), weight.values, weight.scales, y, *y.shape, x.shape[1]
    types = {"T": x.dtype, "Stored": weight.values.dtype}
    launch("compact.cu:compact_linear", each_row(y.size, x.shape[1]), *arguments, **types)
    return y
