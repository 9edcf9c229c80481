"""Reads the JSON of any Keras release into one form: layers, and the calls that join them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import SettingError, printable
from mindlayers._tree import leaves, map_leaves
from mindlayers.interop._keras.files import Version

MODELS = ("Sequential", "Functional", "Model")

_DEEPEST = 32
_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")
_TF_OPERATIONS = ("TFOpLambda", "SlicingOpLambda")
# Like operations, these layers do not record whether they are trainable.
_BARE_LAYERS = ("InputLayer", "Discretization", *(f"SpatialDropout{n}D" for n in (1, 2, 3)))
_OTHER_NAMES = {"RNN:SimpleRNNCell": "SimpleRNN", "RNN:LSTMCell": "LSTM", "RNN:GRUCell": "GRU"}


@dataclass(frozen=True)
class Link:
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int


@dataclass
class Call:
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Spec:
    """A layer or a model, as the file describes it."""

    kind: str  # The class. An operation's starts with "keras.ops." or "tf.".
    class_name: str
    name: str
    config: dict[str, Any]
    is_custom: bool = False
    trains: bool = True  # whether its weights train
    inner: dict[str, Spec] = field(default_factory=dict)  # the layers of a model or a wrapper
    calls: list[Call] = field(default_factory=list)  # within the functional model that holds it
    inputs: Any = None  # of a functional model: Links, in lists or dicts
    outputs: Any = None
    shared_id: int | None = None
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    original: Spec | None = None  # where the same layer appears first, if that is elsewhere
    may_be_shared: bool = False  # whether the file leaves open if it has an original

    @property
    def is_model(self) -> bool:
        return self.kind in MODELS and not self.is_custom

    def walk(self) -> Iterator[Spec]:
        yield self
        for spec in self.inner.values():
            yield from spec.walk()


def read_model(description: Any, version: Version) -> Spec:
    return _read(_decoded(description), version, True, 0)


def _decoded(value: Any) -> Any:
    """JSON with the tuples, arrays, slices and tensors that Keras spells as objects restored."""
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    config: Any = value.get("config")
    match value.get("class_name"):
        case "__tuple__" | "TensorShape":
            items = value.get("items", config)
            return _decoded(items["value"] if isinstance(items, dict) else items)
        case "__numpy__" | "__tensor__":
            return config["value"]
        case "__keras_tensor__":
            return _link(config["keras_history"])
        case "__slice__":
            return slice(*(_decoded(config[key]) for key in ("start", "stop", "step")))
        case "__ellipsis__":
            return ...
    if value.keys() == {"start", "stop", "step"}:
        return slice(*(_decoded(value[key]) for key in ("start", "stop", "step")))
    return {key: _decoded(item) for key, item in value.items()}


def _read(entry: dict[str, Any], version: Version, may_train: bool, depth: int) -> Spec:
    if depth > _DEEPEST:
        raise SettingError(f"models are nested more than {_DEEPEST} deep")
    class_name, config = entry["class_name"], entry["config"]
    config = {"layers": config} if isinstance(config, list) else dict(config)
    name = entry.get("name") or config.get("name") or class_name.lower()
    package = (entry.get("module", "keras") or "").partition(".")[0]
    spec = Spec(class_name, class_name, printable(name), config, package not in _KERAS_PACKAGES)
    spec.trains = may_train and bool(config.get("trainable", True))
    spec.shared_id = entry.get("shared_object_id")
    if spec.is_custom:
        return spec
    if spec.is_model:
        # In Keras 3 a layer can be thawed inside a frozen model, unless that is the outermost.
        may_train = may_train if version >= (3, 0) and depth else spec.trains
        _read_layers(spec, version, may_train, depth)
        if spec.kind == "Sequential" and not config.get("build_input_shape"):
            config["build_input_shape"] = (entry.get("build_config") or {}).get("input_shape")
    elif ".applications." in entry.get("module", ""):  # Users' own layers may have these names.
        spec.kind = f"applications:{class_name}"
    elif class_name in _TF_OPERATIONS:
        spec.kind = f"tf.{config.pop('function')}"
    elif version >= (3, 0) and _is_operation(entry):
        spec.kind = f"keras.ops.{class_name}"
    elif class_name in ("Bidirectional", "TimeDistributed"):
        _read_wrapped(spec, version, depth)
    elif class_name == "RNN" and isinstance(config.get("cell"), dict):
        cell = _read(config["cell"], version, spec.trains, depth + 1)
        if (kind := _OTHER_NAMES.get(f"RNN:{cell.kind}")) and not cell.is_custom:
            del config["cell"]
            spec.kind, spec.config, spec.trains = kind, {**cell.config, **config}, cell.trains
    return spec


def _is_operation(entry: dict[str, Any]) -> bool:
    """Whether Keras 3 made this from a call such as `x + y`. An `.h5` file names no modules."""
    if "module" in entry:
        return bool(entry["module"].startswith(("keras.src.ops", "keras.ops")))
    return "inbound_nodes" in entry and not (
        "trainable" in entry["config"] or entry["class_name"] in _BARE_LAYERS
    )


def _read_wrapped(spec: Spec, version: Version, depth: int) -> None:
    layer = spec.config.pop("layer")
    entries = {"layer": layer}
    if spec.kind == "Bidirectional":
        turned = {**layer["config"], "go_backwards": not layer["config"].get("go_backwards")}
        backward = spec.config.pop("backward_layer", None) or {**layer, "config": turned}
        entries = {"forward_layer": layer, "backward_layer": backward}
    for key, entry in entries.items():
        spec.inner[key] = _read(entry, version, spec.trains, depth + 1)
        spec.inner[key].shared_id = None if key != "layer" else spec.inner[key].shared_id


def _read_layers(model: Spec, version: Version, may_train: bool, depth: int) -> None:
    for entry in model.config.pop("layers"):
        spec = _read(entry, version, may_train, depth + 1)
        if model.inner.setdefault(spec.name, spec) is not spec:
            raise SettingError(f"two layers are named {spec.name!r}")
        spec.calls = [_read_call(node, spec) for node in entry.get("inbound_nodes", ()) if node]
    if model.kind != "Sequential":
        model.inputs = _with_links(model.config.pop("input_layers"))
        model.outputs = _with_links(model.config.pop("output_layers"))
        _renumber_calls(model, version)


def _is_link(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) in (3, 4)
        and isinstance(value[0], str)
        and type(value[1]) is int
    )


def _link(parts: list[Any]) -> Link:
    if not all(type(number) is int and number >= 0 for number in parts[1:3]):
        raise SettingError(f"expected a layer's name and two counts, found {parts!r:.80}")
    return Link(printable(parts[0]), parts[1], parts[2])


def _with_links(value: Any, kwargs: dict[str, Any] | None = None) -> Any:
    """Turn Keras 2's `[layer, call, output]` lists into links. Their keywords go into `kwargs`."""
    if _is_link(value):
        if kwargs is not None and len(value) == 4:
            kwargs.update(_with_links(value[3]))
        return value[2] if value[0] == "_CONSTANT_VALUE" else _link(value)
    if isinstance(value, list):
        return [_with_links(item, kwargs) for item in value]
    if isinstance(value, dict):
        return {key: _with_links(item, kwargs) for key, item in value.items()}
    return value


def _read_call(node: Any, spec: Spec) -> Call:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        return Call(list(node["args"]), dict(node["kwargs"]))
    kwargs: dict[str, Any] = {}
    first = _with_links(node, kwargs)
    if spec.kind.startswith("tf."):
        kwargs.pop("name", None)
    is_wrapped = isinstance(first, list) and len(first) == 1 and not spec.kind.startswith("tf.")
    return Call([first[0] if is_wrapped else first], kwargs)


def _renumber_calls(model: Spec, version: Version) -> None:
    """Make each link count its layer's calls within this model, from zero.

    Releases differ in whether they count a nested model's own graph, or calls in other models.
    But the result of every call is used, so the numbers that appear only have to be put in order.
    """

    def from_zero(link: Link) -> Link:
        is_nested = model.inner[link.layer].kind == "Functional"
        return Link(link.layer, link.call - is_nested, link.output)

    calls = [call for spec in model.inner.values() for call in spec.calls]
    arguments = [(call.args, call.kwargs) for call in calls]
    for link in leaves((arguments, model.inputs, model.outputs)):
        if isinstance(link, Link) and link.layer not in model.inner:
            raise SettingError(f"{model.name!r} uses a layer {link.layer!r}, which it lacks")
    if version >= (3, 0):
        model.outputs = map_leaves(from_zero, model.outputs)
    used: dict[str, set[int]] = defaultdict(set)
    for link in leaves((arguments, model.outputs)):
        if isinstance(link, Link):
            used[link.layer].add(link.call)

    def renumbered(link: Any) -> Any:
        if not isinstance(link, Link):
            return link
        count, numbers = len(model.inner[link.layer].calls), sorted(used[link.layer])
        if count > 1 and count != len(numbers):
            raise SettingError(f"{link.layer!r} has {count} calls, but {len(numbers)} are used")
        return Link(link.layer, numbers.index(link.call) if count > 1 else 0, link.output)

    for call in calls:
        call.args, call.kwargs = map_leaves(renumbered, (call.args, call.kwargs))
    model.outputs = map_leaves(renumbered, model.outputs)


def policy_of(spec: Spec) -> Any:
    """The name of a layer's dtype policy, or None."""
    policy = spec.config.get("dtype")
    if isinstance(policy, dict):
        return policy.get("config", {}).get("name") or policy.get("class_name")
    return policy


def as_array(value: Any) -> NDArray[np.float64]:
    """Numbers from the file's JSON."""
    return np.asarray(value, np.float64)
