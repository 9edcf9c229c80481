"""Classification losses."""

from typing import Any

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers.interop._onnx_import.call import Call, operator


@operator(
    "NegativeLogLikelihoodLoss",
    "SoftmaxCrossEntropyLoss",
    allowed={"reduction": ("none", "sum", "mean")},
)
def _class_loss(call: Call) -> Any:
    x = call.tensor()
    logarithms = ops.log_softmax(x, 1) if call.operator == "SoftmaxCrossEntropyLoss" else x
    weight = call.as_tensor(call.input(2), trainable=False) if call.has(2) else None
    ignored = {} if call["ignore_index"] is None else {"ignore_index": call["ignore_index"]}
    loss = ops.nll_loss(logarithms, call.tensor(1), weight, reduction=call["reduction"], **ignored)
    return cast(loss, x.dtype), logarithms
