"""Joins the layers of Sequential and functional models into graphs."""

from typing import Any

from mindlayers import ops
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError, printable
from mindlayers._layer.graph import Graph
from mindlayers._tree import map_leaves
from mindlayers.interop._keras.calling import call_layer
from mindlayers.interop._keras.config import Link, Spec, policy_of
from mindlayers.interop._keras.penalties import record_omissions, record_penalties
from mindlayers.interop._keras.site import Build, Flow, Rule, Scope, Site, as_format_errors

CallKey = tuple[str, int]  # the name of a layer, and which of its calls is meant


def build_graph(model: Spec, build: Build) -> Graph:
    scope = Scope()
    with as_format_errors(f"{build.place}: the model {model.name!r}"):
        inputs = _declared_inputs(model, build)
        outputs = _run(Site(build, scope, model, ""), [Flow(x) for x in inputs.values()])
        tensors = _as_tuples(map_leaves(lambda y: y.plain, outputs))
        graph = scope.graph(inputs, tensors, build.precision)
        record_penalties(graph, build)
    for spec in model.walk():
        if spec.kind == "AddLoss":
            Site(build, scope, spec, "").leave_out("loss")
    record_omissions(graph, build)
    return graph


def _as_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_tuples(item) for key, item in value.items()}
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _in_keras_order(value: Any) -> list[Any]:
    """The leaves of lists and dicts. Keras goes through a dict by its sorted keys."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _in_keras_order(item)]
    return [value]


def _input_layers(model: Spec) -> list[Spec]:
    """The layers that state the shapes of the model's inputs."""
    if model.kind != "Sequential":
        return [model.inner[link.layer] for link in _in_keras_order(model.inputs)]
    first = next(iter(model.inner.values()), model)
    return _input_layers(first) if first.is_model and first is not model else [first]


def _stated_shape(spec: Spec) -> Any:
    return spec.config.get("batch_shape") or spec.config.get("batch_input_shape")


def _declared_inputs(model: Spec, build: Build) -> dict[str, Tensor]:
    layers = _input_layers(model)
    keys = sorted(model.inputs) if isinstance(model.inputs, dict) else ()
    names = keys if len(keys) == len(layers) else [spec.name for spec in layers]
    # An operation's settings may hold the batch size, where that is fixed. No layer's do.
    keeps_batch = any("." in spec.kind for spec in model.walk())
    inputs: dict[str, Tensor] = {}
    for name, spec in zip(names, layers):
        shape = _stated_shape(spec) or model.config.get("build_input_shape")
        if not shape:
            raise SettingError("it was saved before it was built, so its input's shape is unknown")
        dtype = policy_of(spec) or "float32"
        dtype = build.precision if "float" in dtype else dtype
        name = printable(name) if spec.kind == "InputLayer" else "input"
        batch = shape[0] if keeps_batch and shape[0] else "batch"
        inputs[name] = Input((batch, *shape[1:]), dtype, name)
    return inputs


def _run(site: Site, inputs: list[Flow]) -> Any:
    """Add a model's layers to the site's graph."""
    model = site.spec
    if model.kind == "Sequential":
        x: Any = inputs[0] if len(inputs) == 1 else inputs
        for spec in model.inner.values():
            if spec.kind != "InputLayer":
                x = call_layer(site, spec, spec.name, x)
        return x
    layers = _input_layers(model)
    if len(layers) != len(inputs):
        raise SettingError(f"expected {len(layers)} input(s), found {len(inputs)}")
    results = {(spec.name, 0): [_in_rank_of(spec, x)] for spec, x in zip(layers, inputs)}

    def value(leaf: Any) -> Any:
        return results[leaf.layer, leaf.call][leaf.output] if isinstance(leaf, Link) else leaf

    for name, number in _calls_in_order(model, set(results)):
        spec = model.inner[name]
        args, kwargs = map_leaves(value, (spec.calls[number].args, spec.calls[number].kwargs))
        results[name, number] = _in_keras_order(call_layer(site, spec, name, *args, **kwargs))
    outputs = map_leaves(value, model.outputs)
    return outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs


def _in_rank_of(declared: Spec, x: Flow) -> Flow:
    """Keras adds or drops a last axis of size 1, where a nested model declares that."""
    shape = _stated_shape(declared)
    if len(shape) == x.ndim + 1 and shape[-1] == 1:
        return Flow(ops.expand_dims(x.plain, -1), mask=x.mask)
    return Flow(ops.squeeze(x.plain, -1), mask=x.mask) if len(shape) == x.ndim - 1 else x


def _calls_in_order(model: Spec, inputs: set[CallKey]) -> list[CallKey]:
    """The calls in the order in which Keras runs them: those furthest from the outputs first.

    The order shows in the results, because attention removes the masks of its inputs.
    """

    def needs(key: CallKey) -> list[CallKey]:
        if key in inputs:
            return []
        if key[1] >= len(model.inner[key[0]].calls):
            raise SettingError(f"it uses {key[0]!r}, which is neither called nor among its inputs")
        call = model.inner[key[0]].calls[key[1]]
        return _calls_behind([call.args, call.kwargs])

    finished: dict[CallKey, None] = {}
    started = set()
    pending = _calls_behind(model.outputs)[::-1]
    while pending:
        missing = [key for key in needs(pending[-1]) if key not in finished]
        if not missing:
            finished.setdefault(pending.pop())
        elif pending[-1] in started:
            raise SettingError(f"the layer {pending[-1][0]!r} depends on its own output")
        else:
            started.add(pending[-1])
            pending += reversed(missing)
    depths: dict[CallKey, int] = {}
    of_layers: dict[str, int] = {}
    for key in reversed(finished):
        depth = of_layers[key[0]] = depths[key] = max(depths.get(key, 0), of_layers.get(key[0], 0))
        for earlier in needs(key):
            depths[earlier] = max(depth + 1, depths.get(earlier, 0))
    return sorted((key for key in depths if key not in inputs), key=lambda key: -depths[key])


def _calls_behind(value: Any) -> list[CallKey]:
    return [(x.layer, x.call) for x in _in_keras_order(value) if isinstance(x, Link)]


def _nested(site: Site, inputs: Any) -> Any:
    """A model inside another is a graph of its own, which takes and gives Keras's layout."""

    def in_keras_layout(value: Any) -> Any:
        return map_leaves(lambda x: Flow(x.plain, mask=x.mask), value)

    if isinstance(inputs, dict) and isinstance(site.spec.inputs, list):
        inputs = [inputs[spec.name] for spec in _input_layers(site.spec)]

    def run(inner: Site, given: list[Flow]) -> Any:
        return in_keras_layout(_run(inner, given)), [x.mask is None for x in given]

    flows = _in_keras_order(inputs)
    outputs, are_unmasked = site.group(run, in_keras_layout(flows))
    for x, is_unmasked in zip(flows, are_unmasked):
        x.mask = None if is_unmasked else x.mask
    return outputs


_MODEL = Rule(_nested, "build_input_shape")
RULES = {
    "Sequential": _MODEL,
    "Functional": _MODEL,
    "Model": _MODEL,
    # Keras 2 records `add_loss` and `add_metric` as layers, which lead to no output.
    "AddLoss": Rule(lambda site, x: x, "unconditional"),
    "AddMetric": Rule(lambda site, x: x, "aggregation metric_name"),
    "InputLayer": Rule(
        lambda site, x: x, only={"sparse": (False,), "ragged": (False,), "optional": (False,)}
    ),
}
