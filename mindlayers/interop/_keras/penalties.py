"""Regularizers, constraints and all else that Keras does in training and a graph cannot.

An optimiser can apply the L1 and L2 penalties on weights, so their rates are kept.
"""

from typing import Any

from mindlayers._core.parameter import Parameter
from mindlayers._layer.graph import Graph
from mindlayers._module.walk import layers_in
from mindlayers.interop._keras.config import Spec
from mindlayers.interop._keras.site import Build, Site

_NAMES_SHOWN = 3
_WEIGHTS = ("kernel", "bias", "recurrent", "depthwise", "pointwise", "embeddings")
_OF_WEIGHTS = {f"{name}_regularizer" for name in (*_WEIGHTS, "gamma", "beta", "alpha")}
_REMEDY = (
    "unless the optimiser is given groups=[ml.training.Group(model[name], **rates) "
    'for name, rates in model.metadata["penalties"].items()]'
)


def note_omissions(site: Site) -> None:
    """Note each regularizer and constraint of a layer that no optimiser of ours can apply."""
    for setting, value in site.spec.config.items():
        if value is None or not setting.endswith(("_regularizer", "_constraint")):
            continue
        rates = _rates(value)
        is_covered = rates is not None and (not rates or setting in _OF_WEIGHTS)
        if not is_covered:
            site.leave_out(setting, unless_frozen=setting != "activity_regularizer")


def record_penalties(graph: Graph, build: Build) -> None:
    """Put each weight's L1 and L2 rates in the metadata, and say how to train with them."""
    names = {weight: name for name, weight in graph.named_parameters().items()}
    penalties, examples = {}, []
    for weight, (spec, role) in build.roles.items():
        setting = _setting_for(spec, role)
        if weight in names and (rates := _rates(spec.config.get(setting))):
            penalties[names[weight]] = rates
            examples.append(f"the {setting} of {spec.name!r}")
    if penalties:
        graph.metadata["penalties"] = penalties
        cause = f"the L1 and L2 penalties, such as {examples[0]}, are left out {_REMEDY}"
        _refuse_to_train(graph, cause, {w for w in names if names[w] in penalties}, True)


def record_omissions(graph: Graph, build: Build) -> None:
    """Make the graph refuse to train where Keras would do something that it cannot."""
    for (what, unless_frozen), specs in build.omissions.items():
        layers = list(dict.fromkeys(spec.name for spec in specs))
        listed = ", ".join(map(repr, layers[:_NAMES_SHOWN]))
        more = f" and {len(layers) - _NAMES_SHOWN} more" if len(layers) > _NAMES_SHOWN else ""
        owners = {inner.original or inner for spec in specs for inner in spec.walk()}
        weights = {weight for weight, (spec, _) in build.roles.items() if spec in owners}
        cause = f"the {what} of {listed}{more} is left out"
        _refuse_to_train(graph, cause, weights, unless_frozen)


def _refuse_to_train(
    graph: Graph, cause: str, weights: set[Parameter], unless_frozen: bool
) -> None:
    """Mark the model, and each graph in it that has these weights, as it may be used on its own."""
    for part in layers_in(graph):
        if isinstance(part, Graph):
            held = tuple(name for name, w in part.named_parameters().items() if w in weights)
            if held or part is graph:
                part._add_training_difference(cause, held if unless_frozen else "training")


def _setting_for(spec: Spec, role: str) -> str:
    """The setting that holds the regularizer of one of a layer's weights."""
    name = role.rpartition("/")[2].removesuffix("_kernel")
    is_depthwise = name == "kernel" and spec.kind.startswith("Depthwise")
    return f"{'depthwise' if is_depthwise else name}_regularizer"


def _rates(regularizer: Any) -> dict[str, float] | None:
    """The rates other than zero, or None if this is not one of Keras's own L1 and L2."""
    if not isinstance(regularizer, dict):
        return None
    is_own = "keras" in (regularizer.get("module") or "keras").partition(".")[0]
    if not is_own or regularizer.get("class_name") not in ("L1", "L2", "L1L2"):
        return None
    rates = {key: float(regularizer["config"].get(key) or 0) for key in ("l1", "l2")}
    if not all(0 <= rate < float("inf") for rate in rates.values()):
        return None
    return {key: rate for key, rate in rates.items() if rate}
