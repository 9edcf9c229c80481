"""Low-rank adaptation: fine-tuning that trains two thin matrices beside each chosen weight."""

import copy
import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from mindlayers._context import scope
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor, own_copy
from mindlayers._errors import SettingError
from mindlayers._ir.program import UNKNOWN, Program, Step, Value, value_maker
from mindlayers._layer.graph import Graph
from mindlayers._layer.graph_scopes import moved, positions_of
from mindlayers._layer.layer import Layer
from mindlayers._layer.rebuilding import carry_over, every_name, rebuild, renumbered
from mindlayers._module import drawn
from mindlayers._module.walk import layers_in, parts_of
from mindlayers._tree import join, leaves, map_leaves
from mindlayers.layers._attention import MultiheadAttention
from mindlayers.layers._lora import PROJECTIONS, WITH_ADAPTER, LoRAWeight, LowRank

Model = TypeVar("Model", bound=Layer)

# A key of the metadata: the names of the weights that were frozen before `add_lora` froze them all.
_FROZEN_BEFORE = "frozen_before_lora"
_WITHOUT_ADAPTER = {adapted: plain for plain, adapted in WITH_ADAPTER.items()}


def add_lora(
    model: Model, targets: str | Sequence[str], rank: int = 8, alpha: float | None = None
) -> Model:
    """Make a frozen copy of the model, with trainable low-rank adapters that start out as zero.

    `targets` are patterns for dotted names, such as `"*.query"`. They may name `Linear` layers,
    convolutions, embeddings, a `MultiheadAttention` or its "query", "key" or "value", and matrices
    that a `Graph` reads directly. Each such weight acts as
    `weight + alpha / rank * lora_b @ lora_a`, and `alpha` defaults to `rank`.

    The model itself is left as it is. The copy's frozen weights take no more memory.

    >>> from mindlayers import Sequential, layers as L
    >>> tuned = add_lora(Sequential({"fc": L.Linear(64, 64)}), "fc", rank=2)
    >>> [name for name, weight in tuned.named_parameters().items() if weight.trainable]
    ['fc.lora_a', 'fc.lora_b']
    """
    if not isinstance(model, Layer):
        raise SettingError(f"add_lora: expected a model, found {model!r:.60}")
    if any(isinstance(layer, LowRank) for layer in layers_in(model)):
        raise SettingError(
            "add_lora: the model has adapters already: list all the targets in one call, or "
            "call merge_lora first"
        )
    layers, bare = _chosen(model, targets)
    frozen = {weight: _twin(weight, frozen=True) for weight in model.parameters()}
    settings = {"rank": rank, "alpha": rank if alpha is None else alpha}
    adapters: dict[Parameter, LoRAWeight] = {}  # Layers that share a weight share its adapter too.

    def adapter_for(weight: Parameter) -> LoRAWeight:
        if weight not in adapters:
            adapters[weight] = _new(LoRAWeight, weight, weight_shape=weight.shape, **settings)
        return adapters[weight]

    def finish(original: Layer, layer: Any) -> Layer:
        if isinstance(layer, Graph):
            # It holds the adapters of the layers inside it, and those of its own chosen matrices.
            own = [frozen[weight] for weight in bare.get(id(original), ())]
            inside = set(layer.parameters())
            held = {w: adapter for w, adapter in adapters.items() if adapter.lora_b in inside}
            return _with_adapted_reads(layer, held | {w: adapter_for(w) for w in own})
        if id(original) not in layers:
            return layer  # type: ignore[no-any-return]
        cls, values = WITH_ADAPTER[type(layer)], layer._values()
        if isinstance(layer, MultiheadAttention):
            chosen = tuple(name for name in PROJECTIONS if name in layers[id(original)])
            maker = _new(cls, layer.parameters()[0], **values, **settings, projections=chosen)
        else:
            maker = adapter_for(layer.weight)
        own_values = {k: v for k, v in maker._values().items() if k in cls._fields}
        adapted = carry_over(cls._restore(own_values | values), layer, {})
        drawn.inherit(adapted, maker)
        return adapted  # type: ignore[no-any-return]

    variant: Model = rebuild(model, frozen, {}, finish, every_layer=True)
    if before := [name for name, weight in model.named_parameters().items() if weight._frozen]:
        variant.metadata[_FROZEN_BEFORE] = before
    return variant


def merge_lora(model: Model) -> Model:
    """Make a plain model in which each adapter is added into its weight. `model` stays as it is.

    The new model's weights are trainable, except those that were frozen before `add_lora`.
    """
    if not isinstance(model, Layer) or not any(isinstance(x, LowRank) for x in layers_in(model)):
        raise SettingError("merge_lora: expected a model with adapters, as add_lora gives")
    stays_frozen = {
        layer[name]
        for layer in layers_in(model)
        for name in layer.metadata.get(_FROZEN_BEFORE, ())
        if name in layer
    }
    twins = {weight: _twin(weight, weight in stays_frozen) for weight in model.parameters()}
    merged: dict[object, Parameter] = {}  # by the adapter, which several layers may share

    def folded(adapter: Any, weight: Parameter, values: Tensor) -> Parameter:
        key = adapter.lora_b if isinstance(adapter.lora_b, Parameter) else (id(adapter), weight)
        if key not in merged:
            merged[key] = Parameter(values.numpy(), weight.dtype, trainable=not weight._frozen)
        return merged[key]

    def finish(original: Layer, layer: Any) -> Layer:
        layer.metadata.pop(_FROZEN_BEFORE, None)
        if isinstance(layer, Graph):
            return _with_merged_reads(layer, folded)
        if (cls := _WITHOUT_ADAPTER.get(type(layer))) is None:
            return layer  # type: ignore[no-any-return]
        values = {name: value for name, value in layer._values().items() if name in cls._fields}
        for name, adapted in layer._adapted_weights().items():
            values[name] = folded(layer, values[name], adapted)
        return carry_over(cls._restore(values), layer, {})  # type: ignore[no-any-return]

    with scope.using(scope.tape, None):
        plain: Model = rebuild(model, twins, {}, finish, every_layer=True)
    return plain


def _chosen(
    model: Layer, targets: str | Sequence[str]
) -> tuple[dict[int, set[str]], dict[int, list[Parameter]]]:
    """What the patterns choose, by `id`: layers with their projections, and graphs' matrices."""
    patterns = [targets] if isinstance(targets, str) else targets
    if not isinstance(patterns, list | tuple | set) or set(map(type, patterns)) != {str}:
        raise SettingError(f"add_lora: expected a pattern or a list of them, found {targets!r:.60}")
    offers = [("", model), *every_name(model)]
    choices = [choice for path, part in offers for choice in _choices(path, part)]
    layers: dict[int, set[str]] = {}
    bare: dict[int, list[Parameter]] = {}
    for pattern in patterns:
        # "*.query" also matches a "query" that is at the top of the model.
        spellings = pattern, pattern.removeprefix("*.")
        found = [c for c in choices if any(fnmatchcase(n, p) for n in c[0] for p in spellings)]
        if not found:
            known = list(dict.fromkeys(names[0] for names, _, _ in choices))
            raise SettingError(
                f"add_lora: {pattern!r} matches no Linear, convolution, embedding or attention "
                f"projection; the model has {known[:12]}" + " and more" * (len(known) > 12)
            )
        for _, layer, what in found:
            if isinstance(what, Parameter):
                bare.setdefault(id(layer), []).append(what)
            else:
                layers.setdefault(id(layer), set()).add(what)
    return layers, bare


def _choices(path: str, layer: Any) -> list[tuple[list[str], Layer, str | Parameter]]:
    """Each adapter that this part could get, after the names by which a pattern may choose it."""
    if type(layer) is MultiheadAttention:
        whole = [path, join(path, "in_proj_weight")]
        spelt = {name: (name, f"{name[0]}_proj", f"{name[0]}_proj_weight") for name in PROJECTIONS}
        return [([*(join(path, n) for n in spelt[p]), *whole], layer, p) for p in PROJECTIONS]
    if type(layer) in WITH_ADAPTER:
        return [([path, join(path, "weight")], layer, "weight")]
    if not isinstance(layer, Graph):
        return []
    read = set(map(id, parts_of(layer.program)))
    names = {key: join(path, key) for key in layer._members}
    return [
        ([names[key].removesuffix(".weight"), names[key], *[path] * (key == "weight")], layer, part)
        for key, part in layer._members.items()
        if id(part) in read and isinstance(part, Parameter) and part._is_weight()
        if part.ndim > 1 and 1 not in (part.shape[0], math.prod(part.shape[1:]))
    ]


def _twin(weight: Parameter, frozen: bool) -> Parameter:
    """A separate parameter with the same values. They share memory until one of them changes."""
    if weight._buffer:
        twin = copy.copy(weight)
    else:
        twin = Parameter._wrap(weight._held(), weight.dtype)
        twin._lent = weight._lent = True
    twin._frozen = frozen
    return twin


def _new(cls: Any, like: Parameter, /, **settings: Any) -> Any:
    """A layer with new adapters of the type of `like`, so that the model's precision stays."""
    layer = cls.__new__(cls)
    layer._construct(settings, fresh=True)
    for adapter in leaves((layer.lora_a, layer.lora_b)):
        adapter._replace(own_copy(adapter._readable(), like.dtype), like.dtype)
    return layer


def _with_adapted_reads(graph: Graph, adapters: dict[Parameter, LoRAWeight]) -> Graph:
    """The graph with an adapter's step before each direct read of that adapter's weight."""
    used = set(parts_of(graph.program))
    read = [weight for weight in adapters if weight in used]
    if not read:
        return graph
    names = {weight: name for name, weight in graph.named_parameters().items()}
    new_value = value_maker(graph.program)
    steps = [Step(adapters[weight], (weight,), {}, new_value(UNKNOWN)) for weight in read]
    results = {id(step.args[0]): step.results for step in steps}
    later, outputs = map_leaves(lambda leaf: results.get(id(leaf), leaf), graph.program[1:])
    program = renumbered(Program(graph.program.inputs, (*steps, *later), outputs))
    parts = {**graph.parts, **{f"{names[weight]}_lora": adapters[weight] for weight in read}}
    return _regraphed(graph, parts, program, range(len(steps), len(program.steps)))


def _with_merged_reads(
    graph: Graph, folded: Callable[[Any, Parameter, Tensor], Parameter]
) -> Graph:
    """The graph without its adapters' steps, reading the merged weights in their place."""
    steps = [step for step in graph.program.steps if isinstance(step.target, LoRAWeight)]
    if not steps:
        return graph
    parts = {key: part for key, part in graph.parts.items() if not isinstance(part, LoRAWeight)}
    results: dict[int, Any] = {}
    for step in steps:
        [weight] = step.args
        merged = results[step.results.index] = folded(
            step.target, weight, step.target.forward(weight)
        )
        parts.update({key: merged for key, part in parts.items() if part is weight})
    kept = tuple(step for step in graph.program.steps if not isinstance(step.target, LoRAWeight))
    body = map_leaves(
        lambda leaf: results.get(leaf.index, leaf) if type(leaf) is Value else leaf,
        (kept, graph.program.outputs),
    )
    positions = positions_of([not isinstance(s.target, LoRAWeight) for s in graph.program.steps])
    return _regraphed(graph, parts, renumbered(Program(graph.program.inputs, *body)), positions)


def _regraphed(
    graph: Graph, parts: dict[str, Any], program: Program, positions: Sequence[int | None]
) -> Graph:
    """The graph with a new program, in which its steps are at these `positions`."""
    scopes = moved(graph.scopes, positions)
    values = {**graph._values(), "parts": parts, "program": program, "scopes": scopes}
    return carry_over(Graph._restore(values), graph, {})  # type: ignore[no-any-return]
