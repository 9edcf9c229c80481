"""Reference kernels that are elementwise throughout, and so become one generated kernel each."""

from collections.abc import Callable
from typing import Any

from mindlayers._backends.cuda.fusion import Fused
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import HALVES
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import activations, dropout, losses, rounding


def as_result(k: Context, result: Any, operand: Any) -> Any:
    """Round the result to 16 bits if the operand has 16, which saves the op a second pass."""
    if operand.itemsize != 2 or k.precision not in HALVES:
        return result
    return (
        rounding.store_bfloat16(k, result)
        if k.precision == "bfloat16"
        else result.astype("float16")
    )


def _generated(reference: Callable[..., Any]) -> Fused:
    def narrowed(k: Context, *operands: Any) -> Any:
        first = next(operand for operand in operands if isinstance(operand, k.xp.ndarray))
        return as_result(k, reference(k, *operands), first)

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

# These results are not rounded to 16 bits: losses are summed next, and casts choose their own type.
for _reference in (
    losses.pointwise_loss,
    losses.pointwise_loss_backward,
    rounding.round_to_bfloat16,
    rounding.saturate,
    rounding.store_bfloat16,
):
    overrides(_reference)(Fused(_reference, _reference.__name__))
