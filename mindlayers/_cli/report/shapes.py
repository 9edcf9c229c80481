"""The shape that each step gives, found by tracing the model where its classes are at hand."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mindlayers._backends import host_only
from mindlayers._cli.report.nodes import Place
from mindlayers._cli.user_code import ADVICE
from mindlayers._core.symbolic import Input, spec_of
from mindlayers._core.tensor import Tensor
from mindlayers._errors import (
    FormatError,
    MindLayersError,
    MissingTypesError,
    SettingError,
    TraceError,
)
from mindlayers._ir.program import Spec
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential, entry_of
from mindlayers._module.raw_routes import raw_readers
from mindlayers._module.tracing import trace_once
from mindlayers._persistence.decoder import build
from mindlayers._persistence.examples import stored_examples
from mindlayers._tree import leaves, map_leaves
from mindlayers.serialization.reader import Document

GivenShape = tuple[int | str, ...]
MODEL_INPUT: Place = ("", "")

_ADVICE = "Pass --shape, as in --shape batch,3,224,224."


@dataclass
class Shapes:
    found: dict[Place, list[Spec]] = field(default_factory=dict)
    note: str = ""


def trace_shapes(document: Document, layers: list[str], given: Sequence[GivenShape]) -> Shapes:
    """Trace the model, whose id is the first of `layers`.

    A failure only leaves shapes out, with a note. It raises if the shapes in `given` do not fit.
    """
    sections: dict[str, Any] = {"layers": [{"$layer": name} for name in layers]}
    if "examples" in document.content:
        sections["examples"] = document.content["examples"]
    with host_only():
        try:
            built = build(document, sections)
        except MissingTypesError:
            return Shapes(
                note=f"Shapes are left out, since the file has layers of unknown classes; {ADVICE}."
            )
        except FormatError as error:
            return Shapes(note=f"Shapes are left out, since the model does not load: {error}")
        shapes = Shapes()
        try:
            model = built["layers"][0]
            args, kwargs = _inputs(model, built.get("examples"), given, shapes)
            if args or kwargs:
                shapes.found[MODEL_INPUT] = _specs((args, kwargs))
                observer = _Observer(dict(zip(layers, built["layers"])), shapes.found)
                trace_once(model, args, kwargs, observer=observer)
        except MindLayersError as error:
            if given and not isinstance(error, TraceError):
                raise SettingError(f"{document.name}: --shape does not fit: {error}") from None
            shapes.note = f"Some shapes are left out: {error}"
        return shapes


def _inputs(
    model: Layer, examples: Any, given: Sequence[GivenShape], shapes: Shapes
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    first = entry_of(model)
    declared = first.inputs if isinstance(first, Graph) else ()
    usual = "int64" if hasattr(first, "num_embeddings") else "float32"
    if given:
        dtypes = [x.dtype for x in declared] + [usual] * len(given)
        return tuple(map(Input, given, dtypes)), {}
    readers = raw_readers(model)
    if len(readers) == max(len(declared), 1):
        shapes.note = "Raw input has the shape in which its layer encodes it."
        return declared or (next(iter(readers.values())).input(),), {}
    if examples is not None and not readers:
        stored = stored_examples(examples)
        shapes.note = "Shapes are those of the examples in the file."
        return map_leaves(_like, stored.inputs), map_leaves(_like, stored.named_inputs)
    if declared:
        return declared, {}
    shape = _implied_shape(model, first)
    if shape is None:
        shapes.note = f"Shapes are left out, since the file does not describe its inputs. {_ADVICE}"
        return (), {}
    shapes.note = "The input's shape is inferred from the model. Pass --shape to set another."
    return (Input(shape, usual),), {}


def _like(leaf: Any) -> Any:
    return Input(leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else leaf


def _implied_shape(model: Layer, first: Layer) -> GivenShape | None:
    match model.metadata:
        case {"preprocessing": {"size": [int(height), int(width)]} as steps}:
            return ("batch", steps.get("channels", getattr(first, "in_channels", 3)), height, width)
    if hasattr(first, "in_channels") and hasattr(first, "weight"):
        rank = first.weight.ndim - 2
        axes = ("length",) if rank == 1 else ("depth", "height", "width")[-rank:]
        return ("batch", first.in_channels, *axes)
    if hasattr(first, "in_features"):
        return ("batch", first.in_features)
    return ("batch", "length") if hasattr(first, "num_embeddings") else None


def _specs(values: Any) -> list[Spec]:
    return [spec_of(leaf) for leaf in leaves(values) if isinstance(leaf, Tensor)]


class _Observer:
    """Records the shapes of each step's first run. It changes the graphs, so give it copies."""

    def __init__(self, layers: dict[str, Layer], found: dict[Place, list[Spec]]) -> None:
        self._names = {id(layer): name for name, layer in layers.items()}
        self._found = found
        self._calls: Counter[str] = Counter()
        for name, layer in layers.items():
            if isinstance(layer, Graph):
                self._watch(name, layer)

    def __call__(self, layers: tuple[Any, ...], outputs: Any) -> None:
        if (name := self._names.get(id(layers[-1]))) is not None:
            self._found.setdefault((name, None), _specs(outputs))
        in_chain = len(layers) > 1 and isinstance(layers[-2], Sequential)
        if in_chain and (chain := self._names.get(id(layers[-2]))) is not None:
            self._found[chain, self._calls[chain]] = _specs(outputs)
            self._calls[chain] += 1

    def _watch(self, name: str, graph: Graph) -> None:
        def watched(position: int, target: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                outputs = target(*args, **kwargs)
                self._found.setdefault((name, position), _specs(outputs))
                return outputs

            return call

        def forward(*args: Any, **kwargs: Any) -> Any:
            names = [declared.name for declared in graph.program.inputs]
            for key, value in [*zip(names, args), *kwargs.items()]:
                self._found.setdefault((name, key), _specs(value))
            return Graph.forward(graph, *args, **kwargs)

        steps = (s._replace(target=watched(i, s.target)) for i, s in enumerate(graph.program.steps))
        vars(graph).update(program=graph.program._replace(steps=tuple(steps)), forward=forward)
