"""Reference kernels that are elementwise throughout, and so become one generated kernel each."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers._backends.cuda.fusion import Fused
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import activations, dropout, losses, rounding


def _generated(reference: Callable[..., Any]) -> Fused:
    def narrowed(k: Context, *operands: Any) -> Any:
        result = reference(k, *operands)
        # Rounding here saves the op a second pass over the result.
        first = next(operand for operand in operands if isinstance(operand, k.xp.ndarray))
        return result.astype(np.float16) if first.dtype == k.precision == "float16" else result

    return Fused(narrowed, reference.__name__)


_reference: Callable[..., Any]
for _reference in (
    activations.activate,
    activations.activate_backward,
    activations.relu,
    activations.relu_backward,
    activations.prelu,
    activations.prelu_backward,
    dropout.scale_kept,
):
    overrides(_reference)(_generated(_reference))

# These keep the type of their result, as a sum follows or the type is their point.
for _reference in (
    losses.pointwise_loss,
    losses.pointwise_loss_backward,
    rounding.round_to_bfloat16,
    rounding.saturate,
):
    overrides(_reference)(Fused(_reference, _reference.__name__))
