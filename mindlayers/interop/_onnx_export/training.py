"""How a model trains. An ONNX file holds only inference, so this is noted for `from_onnx`."""

from collections import Counter
from typing import Any

from mindlayers._context import scope
from mindlayers._core.body import calls_in
from mindlayers._core.custom_gradient import inspector
from mindlayers._ir.program import Program
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._module.tracing import trace
from mindlayers._module.walk import walk
from mindlayers.interop._onnx_export.signature import Signature
from mindlayers.ops._norms import _batch_norm, _batch_norm_training, _moving_average
from mindlayers.ops._padding import _hold_margin

_MOST_LISTED = 3


def how_it_trains(
    model: Layer, signature: Signature, inference: Program
) -> tuple[dict[int, float], dict[str, str]]:
    """The momentum of each running statistic by id, and what the file leaves out of training."""
    paths = {id(part): path for path, part in walk(model)}
    differences: dict[str, str] = {
        cause: shows_in if isinstance(shows_in, str) else "training"
        for _, part in walk(model)
        if isinstance(part, Graph)
        for cause, shows_in in (part.training_differences or {}).items()
    }
    exported = _calls(inference, paths)
    # The file has the formulas of these, whose gradients are other than the model's.
    own_gradients = {op.name for op, _ in calls_in(inference) if op is _hold_margin}
    try:
        with scope.using(inspector, lambda custom, _: own_gradients.add(custom.name) or custom):  # type: ignore[func-returns-value]
            signature.trace(model)
            differences |= {
                f"the ONNX file lacks the gradient of {name}": "gradients"
                for name in sorted(own_gradients)
            }
        training = trace(model, signature.args, signature.kwargs, training=True)
    except Exception:  # a user's forward may do anything in training
        return {}, {**differences, "the ONNX file lacks its code for training": "training"}
    momenta = {
        id(step.args[0]): step.kwargs["momentum"]
        for step in training.steps
        if step.target is _moving_average
        if step.kwargs["momentum"] is not None
    }
    trained = _calls(training, paths)
    if places := list(
        dict.fromkeys(path for path, _ in (trained - exported) + (exported - trained))
    ):
        listed = ", ".join(repr(path) if path else "the model" for path in places[:_MOST_LISTED])
        more = f" and {len(places) - _MOST_LISTED} more" * (len(places) > _MOST_LISTED)
        cause = f"the ONNX file lacks the dropout or other code for training of {listed}{more}"
        differences[cause] = "training"
    return momenta, differences


def _calls(traced: Program, paths: dict[int, str]) -> Counter[tuple[str, Any]]:
    """How often each layer calls each op, apart from what the file can say of either mode."""
    calls: Counter[tuple[str, Any]] = Counter()
    for step in traced.steps:
        op, settings = (
            _batch_norm if step.target is _batch_norm_training else step.target,
            step.kwargs,
        )
        if op is _moving_average or (op.role == "noise" and not any(settings.values())):
            continue
        path = next((paths[id(layer)] for layer in reversed(step.layers) if id(layer) in paths), "")
        inside = [called for called, _ in calls_in(traced.with_steps([step]))][1:]
        calls[path, (op, bool(settings.get("dropout_p")), *inside)] += 1
    return calls
