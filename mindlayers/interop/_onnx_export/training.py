"""How a model trains. An ONNX file holds only inference, so this is noted for `from_onnx`."""

from collections import Counter

from mindlayers._core.linearize import Trace
from mindlayers._core.op import Op
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._module.tracing import trace
from mindlayers._module.walk import walk
from mindlayers.interop._onnx_export.signature import Signature

_MOST_LISTED = 3
_OWN_GRADIENTS = ("hold_margin",)  # the file has the formula, whose gradient is another


def how_it_trains(
    model: Layer, signature: Signature, inference: Trace
) -> tuple[dict[int, float], dict[str, str]]:
    """The momentum of each running statistic by id, and what the file leaves out of training."""
    paths = {id(part): path for path, part in walk(model)}
    differences: dict[str, str] = {
        cause: shows_in
        for _, part in walk(model)
        if isinstance(part, Graph)
        for cause, shows_in in (part.training_differences or {}).items()
    }
    exported = _calls(inference, paths)
    for name in {name for _, name in exported if name in _OWN_GRADIENTS}:
        differences[f"the ONNX file lacks the gradient of {name}"] = "gradients"
    try:
        training = trace(model, signature.args, signature.kwargs, training=True)
    except Exception:  # a user's forward may do anything in training
        return {}, {**differences, "the ONNX file lacks its code for training": "training"}
    momenta = {
        id(step.args[0]): step.kwargs["momentum"]
        for step in training.program.steps
        if isinstance(step.target, Op) and step.target.name == "moving_average"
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


def _calls(traced: Trace, paths: dict[int, str]) -> Counter[tuple[str, str]]:
    """How often each layer calls each op, apart from what the file can say of either mode."""
    calls: Counter[tuple[str, str]] = Counter()
    for step, node in zip(traced.program.steps, traced.nodes):
        assert isinstance(step.target, Op)
        name, settings = step.target.name.removesuffix("_training"), step.kwargs
        if name == "moving_average" or (step.target.role == "noise" and not any(settings.values())):
            continue
        path = next((paths[id(layer)] for layer in reversed(node.layers) if id(layer) in paths), "")
        calls[path, name + " with dropout" * bool(settings.get("dropout_p"))] += 1
    return calls
