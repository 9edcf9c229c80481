"""Follows a model's scores back to the layer that makes them, to learn what they stand for.

Class names are `metadata["classes"]`. A model that has none takes those of a layer inside it, if
every op after that layer keeps the classes as they are. A changed model keeps its names as long as
the same head makes its scores.
"""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import Node, is_symbolic, spec_of
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Shape
from mindlayers._layer import probing
from mindlayers._layer.probing import Call
from mindlayers._layer.scores import KINDS, scores_among
from mindlayers._module.module import Module
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves

# The metadata that describes a model's outputs, and so depends on its head.
ABOUT_OUTPUTS = ("classes", "scores", "target_columns")
_ABOUT_INPUTS = ("columns", "preprocessing")

# The ops that make new features with a weight, and the axis on which they put them.
_HEADS = {"linear": -1, "matmul": -1, "embedding": -1, "conv": 1, "conv_transpose": 1}
# The ops after which the likeliest class is still the likeliest.
_KEEP_ORDER = {"astype", "copy", "stop_gradient", "dropout", "sigmoid", "log", "exp"}
_SOFTMAXES = {"softmax", "log_softmax"}
_RESHAPES = {"reshape", "flatten", "squeeze", "expand_dims"}
_POOLS = {"avg_pool", "adaptive_avg_pool", "max_pool", "adaptive_max_pool", "resize"}


class Meaning(NamedTuple):
    """What is known about the values of a tensor."""

    # The weights of the head, by key, and the ops after it that change what the values mean.
    head: frozenset[int | str] = frozenset()
    classes: Any = None  # the class names that apply
    axis: int | None = None  # the axis of the classes
    is_one_score: bool = False  # the head gives one score, not one for each class
    is_multilabel: bool = False
    reads_input: bool = True


def classes_of(model: Module, call: Call | None = None) -> Any:
    """The class names of the model's scores, or None. Without a `call`, one is guessed."""
    own = model._metadata.get("classes")
    if own is not None or not any("classes" in part._metadata for part in layers_in(model)):
        return own
    return meaning_of(model, call).classes


def meaning_of(model: Module, call: Call | None = None) -> Meaning:
    """What the model's scores stand for."""
    call = call or probing.likeliest_call(model) or Call((Tensor._symbolic(None, "float32"),), {})
    reader = _Reader()
    outputs = reader.outputs_of(model, call)
    if outputs is None:
        return _as_recorded(model, _opaque(model))
    scores = scores_among(outputs)
    found = [reader.meaning(y) for y in leaves(outputs if scores is None else scores)]
    return _as_recorded(model, found[0] if len(found) == 1 else _mixed(found))


def settle_labels(variant: Module, original: Module) -> None:
    """Give a variant the original's metadata about outputs if their head is the same, else none."""
    recorded = {key: original._metadata[key] for key in ABOUT_OUTPUTS if key in original._metadata}
    for key in recorded:
        variant._metadata.pop(key, None)
    if not recorded or meaning_of(original).head != meaning_of(variant).head:
        return
    same_end = original._children()[-1:] == variant._children()[-1:]
    if not same_end and recorded.get("scores") != "multilabel-logits":
        recorded.pop("scores", None)  # A softmax may have come or gone, and the ops will tell.
    variant._metadata.update(copy.deepcopy(recorded))


def describe_cut(piece: Module, whole: Module, same_inputs: bool = True) -> None:
    """Give a piece of a model the metadata on inputs and outputs that still holds for it."""
    about_inputs = {key: whole._metadata[key] for key in _ABOUT_INPUTS if key in whole._metadata}
    if same_inputs:
        piece._metadata.update(copy.deepcopy(about_inputs))
    settle_labels(piece, whole)


def plain_names(classes: Any) -> Any:
    """A copy of the class names that can be compared: a list in place of an array or a tuple."""
    if hasattr(classes, "tolist"):
        return classes.tolist()
    return list(classes) if isinstance(classes, list | tuple | range) else classes


def _opaque(layer: Module) -> Meaning:
    """The meaning for a layer that cannot be traced. Any of its weights may be the head's."""
    return Meaning(frozenset(weight._key for weight in layer.parameters()))


def _mixed(meanings: list[Meaning], *ops: str) -> Meaning:
    head = frozenset(ops).union(*(meaning.head for meaning in meanings))
    return Meaning(head, reads_input=any(meaning.reads_input for meaning in meanings))


def _as_recorded(layer: Module, meaning: Meaning) -> Meaning:
    """Add what a layer's metadata says about its own scores."""
    if (classes := layer._metadata.get("classes")) is not None:
        meaning = meaning._replace(classes=plain_names(classes))
    if (kind := layer._metadata.get("scores")) in KINDS:
        meaning = meaning._replace(is_multilabel=kind == "multilabel-logits")
    return meaning


class _Reader:
    """Walks back from a symbolic tensor, and looks inside a layer only when it gets there."""

    def __init__(self) -> None:
        self._known: dict[tuple[Node, int], Meaning] = {}

    def outputs_of(self, layer: Module, call: Call) -> Any:
        """The layer's symbolic outputs, or None if it cannot be traced."""
        declared = layer._declared_inputs() or ()
        if len(declared) == len(call.args) == 1 and getattr(call.args[0], "_shape", ()) is None:
            call = Call((Node(_as_declared, call.args, {}, spec_of(declared[0])).outputs(),), {})
        return probing.outputs_or_none(layer, call)

    def meaning(self, value: Any) -> Meaning:
        if isinstance(value, Parameter):
            return Meaning(frozenset([value._key] * (value.ndim > 1)), reads_input=False)
        if not isinstance(value, Tensor) or value._origin is None:
            return Meaning(reads_input=isinstance(value, Tensor) and is_symbolic(value))
        if value._origin not in self._known:
            node, place = value._origin
            is_layer = isinstance(node.target, Module)
            found = self._of_layer(node, place) if is_layer else self._of_op(node, value)
            self._known[node, place] = found
        return self._known[value._origin]

    def _of_layer(self, node: Any, place: int) -> Meaning:
        layer = node.target
        outputs = self.outputs_of(layer, Call(node.args, node.kwargs))
        tensors = [leaf for leaf in leaves(outputs) if isinstance(leaf, Tensor)]
        if place >= len(tensors):
            inputs = [] if layer.parameters() else list(map(self.meaning, leaves(node.args)))
            return _as_recorded(layer, _mixed([_opaque(layer), *inputs], type(layer).__name__))
        found = self.meaning(tensors[place])
        return _as_recorded(layer, found) if tensors[place] is scores_among(outputs) else found

    def _of_op(self, node: Any, result: Tensor) -> Meaning:
        if node.target is _as_declared:
            return self.meaning(node.args[0])
        name = node.target.name
        if name == "where" and _blanks_whole_steps(*node.args):
            return self.meaning(node.args[1])
        if name in _HEADS and not (weight := self.meaning(node.args[1])).reads_input:
            width = result._shape[_HEADS[name]] if result._shape else None
            is_one_score = type(width) is int and width == 1
            head = weight.head or _mixed([self.meaning(node.args[0])], name).head
            return Meaning(head, axis=_HEADS[name], is_one_score=is_one_score)
        operands = [leaf for leaf in leaves(node.args) if isinstance(leaf, Tensor)]
        meanings = list(map(self.meaning, operands))
        data = [(x, meaning) for x, meaning in zip(operands, meanings) if meaning.reads_input]
        if not data:
            return _mixed(meanings)
        x, first = data[0]
        agree = all(meaning[1:] == first[1:] for _, meaning in data)
        if agree and (kept := _kept(name, node, x, result, first)) is not None:
            return kept._replace(head=_mixed(meanings).head)
        if repr(x._shape) != repr(result._shape):
            return _mixed(meanings, name)
        return _mixed(meanings, name)._replace(axis=first.axis, is_one_score=first.is_one_score)


def _as_declared(x: Tensor) -> Tensor:
    """Marks a tensor of unknown shape as having the shape that a `Graph` declares for it."""
    return x


def _kept(name: str, node: Node, x: Tensor, result: Tensor, given: Meaning) -> Meaning | None:
    """The meaning after an op that keeps the classes as they are, or None after any other op."""
    if name in _KEEP_ORDER:
        return given._replace(is_multilabel=given.is_multilabel or name == "sigmoid")
    if name in ("add", "subtract", "multiply", "divide"):
        return given if _keeps_order(name, *node.args) else None
    if x._shape is None or result._shape is None:
        is_last = name in _SOFTMAXES and node.kwargs["axis"] in (1, -1)
        return given if is_last or name in ("squeeze", "expand_dims") else None
    rank = len(x._shape)
    axis = (1 if rank == 2 else None) if given.axis is None else given.axis % max(rank, 1)
    if name in _SOFTMAXES:
        over = node.kwargs["axis"] % rank
        is_over_classes = over == axis or (axis is None and over > 0)
        return given._replace(axis=over) if is_over_classes and not given.is_one_score else None
    if name in _RESHAPES and given.is_one_score:
        return given._replace(axis=None)
    moved = None if axis is None else _axis_after(name, node.kwargs, x.shape, result.shape, axis)
    return None if moved is None else given._replace(axis=moved)


def _blanks_whole_steps(condition: Any, _: Any, otherwise: Any) -> bool:
    """Whether a `where` puts a number in place of all of a step's scores, as for padding."""
    shape: Shape = getattr(condition, "_shape", None) or ()
    return len(shape) > 2 and str(shape[-1]) == "1" and _number(otherwise) is not None


def _keeps_order(name: str, first: Any, second: Any) -> bool:
    """Whether this arithmetic adds up an ensemble's scores, or scales or shifts all alike."""
    left, right = _number(first), _number(second)
    if name == "add":
        return all(is_symbolic(v) or _number(v) is not None for v in (first, second))
    if name == "subtract":
        return right is not None
    factor = left if name == "multiply" and right is None else right
    return factor is not None and factor > 0


def _number(operand: Any) -> float | None:
    if isinstance(operand, Tensor) and not is_symbolic(operand) and operand.size == 1:
        operand = operand.item()
    return float(operand) if isinstance(operand, int | float) else None


def _axis_after(
    name: str, settings: dict[str, Any], before: Shape, after: Shape, axis: int
) -> int | None:
    """Where the classes are after an op that leaves their axis whole, or None if it does not."""
    rank = len(before)
    if name in _POOLS:
        return axis if axis == 1 else None
    if name == "transpose":
        order = settings["axes"] or range(rank)[::-1]
        return [a % rank for a in order].index(axis)
    if name == "stack":
        return axis + int(settings["axis"] % (rank + 1) <= axis)
    if name in ("mean", "sum", "max") and settings.get("axis") is not None:
        gone = [a % rank for a in leaves(settings["axis"])]
        lost = sum(a < axis for a in gone) if len(after) < rank else 0
        return None if axis in gone else axis - lost
    if name in _RESHAPES:
        was, now = ([i for i, n in enumerate(shape) if str(n) != "1"] for shape in (before, after))
        is_same = [str(before[i]) for i in was] == [str(after[i]) for i in now]
        return now[was.index(axis)] if is_same and axis in was else None
    if name == "slice" and axis == rank - 1:
        key = settings["key"]
        is_short = "..." not in key and sum(item is not None for item in key) < rank
        return len(after) - 1 if is_short or key[-1] == (None, None, None) else None
    return None
