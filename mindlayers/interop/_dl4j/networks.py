"""Wiring DL4J's layers into one graph."""

from collections.abc import Iterator
from dataclasses import replace

from mindlayers import ops
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError, printable
from mindlayers._layer.graph import Graph
from mindlayers.interop._common.building import blaming
from mindlayers.interop._dl4j import activations, feedforward, recurrent, vertices
from mindlayers.interop._dl4j.config import Network, Typed, Vertex
from mindlayers.interop._dl4j.normalizer import Normalizer
from mindlayers.interop._dl4j.site import Build, Rule, Site

_LAYOUT_KEYS = ("cnn2dDataFormat", "rnnDataFormat", "dataFormat", "format")
_AXES = {2: ("features",), 3: ("features", "time"), 4: ("channels", "height", "width")}


def _run(site: Site, *inputs: Tensor) -> Tensor:
    conf = site.conf
    rule = RULES[conf.kind]
    if conf.kind in vertices.JOINS:
        return rule.function(site, *inputs)
    x = inputs[0] if len(inputs) == 1 else ops.concatenate(inputs, 1)  # as DL4J's builder merges
    if rule.rank not in (None, x.ndim):
        raise conf.error(f"expected an input of {rule.rank} axes, found the shape {x.shape}")
    # A wrapper's settings are not used: those of the layer inside it are.
    return rule.function(site, x if conf.inner() else activations.with_noise(site, x))


def _wrapped(site: Site, x: Tensor) -> Tensor:
    return _run(site.within(site.conf.typed("layer", "underlying")), x)


def _frozen(site: Site, x: Tensor) -> Tensor:
    """A frozen layer runs as in inference. Without backprop, no earlier layer is trained either."""
    if site.conf.kind == "frozen":
        for weight in site.build.weights:
            weight.trainable = False
    return _wrapped(replace(site, is_frozen=True), x)


RULES: dict[str, Rule] = {
    **feedforward.RULES,
    **recurrent.RULES,
    **vertices.RULES,
    "frozen": Rule(_frozen),
    "frozenlayerwithbackprop": Rule(_frozen),
    "lasttimestep": Rule(lambda site, x: _wrapped(site, x)[:, :, -1], 3),
}


def unknown_classes(network: Network) -> Iterator[str]:
    for vertex in network.vertices.values():
        if vertex.preprocessor and vertex.preprocessor.kind not in vertices.PREPROCESSORS:
            yield vertex.preprocessor.java_class
        for conf in vertex.layer.with_inner() if vertex.layer else ():
            # Anyone's class may be called CustomLayer; this key marks the one in DL4J's example.
            if conf.kind not in RULES or (
                conf.kind == "custom" and activations.KEYS[3] not in conf
            ):
                yield conf.java_class
            for function in (conf.typed(key) for key in activations.KEYS if key in conf):
                if function.kind not in activations.ACTIVATIONS:
                    yield function.java_class


def build_graph(network: Network, build: Build, normalizer: Normalizer | None) -> Graph:
    ranks = _input_ranks(network)
    inputs = {}
    for name in network.inputs:
        prefix = f"{printable(name)}_" if len(network.inputs) > 1 else ""
        shape = (vertices.BATCH, *(prefix + axis for axis in _AXES[ranks.get(name, 2)]))
        inputs[name] = Input(shape, build.precision, printable(name))
    values: dict[str, Tensor] = dict(inputs)
    if normalizer:
        if len(inputs) > 1 or (normalizer.labels and len(network.outputs) > 1):
            raise SettingError("the normalizer is for one input and output; pass normalize=False")
        values = {name: normalizer.features.apply(x) for name, x in inputs.items()}
    for key, vertex in network.vertices.items():
        values[key] = _vertex(vertex, [values[source] for source in vertex.sources], build)
    outputs = tuple(values[name] for name in network.outputs)
    if normalizer and normalizer.labels:
        outputs = tuple(map(normalizer.labels.revert, outputs))
    return Graph(
        tuple(inputs.values()),
        outputs[0] if len(outputs) == 1 else outputs,
        names=build.parts.by_name,
        precision=build.precision,
    )


def _vertex(vertex: Vertex, inputs: list[Tensor], build: Build) -> Tensor:
    before, layer = vertex.preprocessor, vertex.layer
    for conf in [*([before] if before else []), *(layer.with_inner() if layer else [])]:
        for key in _LAYOUT_KEYS:
            if key in conf:
                conf.choice(key, dict.fromkeys(("NCHW", "NCW")))
    if before:
        with blaming(before.place):
            x = inputs[0] if len(inputs) == 1 else ops.concatenate(inputs, 1)
            inputs = [vertices.PREPROCESSORS[before.kind].function(before, x)]
    if layer is None:
        return inputs[0]
    with blaming(layer.place):
        return _run(Site(build, vertex.name, layer, vertex.drops_weights), *inputs)


def _input_ranks(network: Network) -> dict[str, int]:
    """Infer each input's number of axes from the layers, as the file states no input shapes."""
    ranks: dict[str, int] = {}
    for key, vertex in reversed(network.vertices.items()):
        if vertex.preprocessor:
            rank = vertices.PREPROCESSORS[vertex.preprocessor.kind].rank
        else:
            assert vertex.layer is not None
            rank = next(filter(None, map(_rank, vertex.layer.with_inner())), ranks.get(key))
        if rank:
            ranks.update(dict.fromkeys(vertex.sources, rank))
    return ranks


def _rank(conf: Typed) -> int | None:
    if conf.kind == "globalpooling":
        return 4 if 3 in conf.integers("poolingDimensions", default=[2]) else 3
    return RULES[conf.kind].rank
