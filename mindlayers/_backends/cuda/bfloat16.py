"""bfloat16 in two bytes a value, for weights and the results of ops.

A bfloat16 tensor that has just been uploaded still holds rounded float32. The ops in `READERS` take
either form, and other ops are given float32.
"""

import numpy as np


def _dtype() -> np.dtype[np.generic] | None:
    """CuPy has the type from ml_dtypes, and only with a NumPy that can promote it."""
    try:
        import ml_dtypes
    except ImportError:
        return None
    return np.dtype(ml_dtypes.bfloat16) if np.lib.NumpyVersion(np.__version__) >= "2.1.2" else None


BFLOAT16 = _dtype()

_WITHOUT_BACKWARD = (
    *("reshape", "flatten", "unflatten", "squeeze", "expand_dims", "transpose", "broadcast_to"),
    *("slice", "split", "flip", "detached", "stop_gradient", "unshared", "own_copy", "copy"),
    *("upload", "astype", "fused_chain", "dropout", "scale_kept"),
)
_WITH_BACKWARD = (
    *("linear", "matmul", "conv", "attention", "softmax", "log_softmax"),
    *("relu", "layer_norm", "rms_norm", "batch_norm", "batch_norm_training", "group_norm"),
)
# The ops that take such arrays as they are.
READERS = frozenset(
    ()
    if BFLOAT16 is None
    else (*_WITHOUT_BACKWARD, *_WITH_BACKWARD, *(f"{n}_backward" for n in _WITH_BACKWARD))
)


def is_bfloat16(dtype: np.dtype[np.generic]) -> bool:
    return str(dtype.char) == "E"
