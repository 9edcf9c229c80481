"""One application of an operator, as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._layer.layer import Layer
from mindlayers.interop._onnx_import.late_sizes import LateSizes
from mindlayers.interop._onnx_import.model import Body, Known, Node, Unsupported, Value
from mindlayers.interop._onnx_import.parts import Parts
from mindlayers.interop._onnx_import.schemas import NEWEST_OPSET, schema_of

Converter = Callable[["Call"], Any]


@dataclass(frozen=True)
class Operator:
    convert: Converter  # gives one value, or a tuple with one for each output
    # The values that an attribute may have, where these are not all. None stands for its absence.
    allowed: Mapping[str, Container[Any]] = field(default_factory=dict)
    # Further reasons to refuse a node, from its attributes alone.
    objections: Callable[[Mapping[str, Any]], Iterable[str]] | None = None
    # Whether it only moves values about, so that it can be applied to free sizes on import.
    moves: bool = False
    # Whether a weight is still that weight afterwards, so that it can be applied on import.
    keeps_weight: bool = False
    # Whether it is recorded even if its inputs are constants, as a random draw or a loop is.
    never_folds: bool = False
    reads_4_bits: bool = False  # whether its inputs may be integers of half a byte


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **rules: Any) -> Callable[[Converter], Converter]:
    """Declare a converter. The keywords are the fields of `Operator`."""

    def register(convert: Converter) -> Converter:
        OPERATORS.update(dict.fromkeys(names, Operator(convert, **rules)))
        return convert

    return register


@dataclass(eq=False)
class Workspace:
    """What all the calls of one model share."""

    readers: dict[str, list[tuple[Any, ...]]]  # for each value's name, how the nodes read it
    # Converts a nested graph for these inputs, and gives its outputs.
    convert_body: Callable[[Body, Sequence[Value]], list[Value]]
    late_sizes: LateSizes = field(default_factory=LateSizes)
    parts: Parts = field(default_factory=Parts)
    sources: dict[int, Call] = field(default_factory=dict)  # by the id of the first output
    _seen: dict[int, Any] = field(default_factory=dict)  # kept alive, so that no id is used twice

    def is_new(self, call: Call, result: Any) -> bool:
        """Whether the call made this tensor, and did not just pass on one that it was given."""
        self._seen.update((id(value), value) for value in call.inputs)
        return isinstance(result, Tensor) and id(result) not in self._seen

    def remember(self, call: Call, result: Any) -> None:
        """Note the call as the source of a new tensor, so that patterns can look back at it."""
        if self.is_new(call, result):
            self.sources[id(result)], self._seen[id(result)] = call, result


@dataclass(eq=False)
class Call:
    operator: str
    opset: int
    inputs: list[Any]  # of Values
    attributes: dict[str, Any]
    node: Node  # for a call that a pattern made up, the last node of the pattern
    workspace: Workspace
    folding: bool = False  # whether the results are worked out now, rather than recorded

    def __getitem__(self, attribute: str) -> Any:
        """An attribute, or its default; None if it has none, or this opset does not have it."""
        return self.attributes.get(attribute)

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def has(self, position: int) -> bool:
        return self.input(position) is not None

    def wants(self, output: int) -> bool:
        """Whether anything reads an output."""
        names = self.node.outputs
        return output < len(names) and bool(self.workspace.readers.get(names[output]))

    def is_read_once(self) -> bool:
        return len(self.workspace.readers.get(self.node.outputs[0], ())) == 1

    def tensor(self, position: int = 0) -> Tensor:
        return self.as_tensor(self.input(position))

    def optional(self, position: int) -> Tensor | None:
        return self.tensor(position) if self.has(position) else None

    def as_tensor(self, value: Value, trainable: bool = True) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if not isinstance(value, Known):
            raise Unsupported(
                f"expected a tensor, found {'none' if value is None else 'a sequence'}"
            )
        if value.is_weight and trainable and not self.folding:
            return self.workspace.parts.parameter(value)
        if value.is_weight and not self.folding:
            return Constant(value.array, value.dtype)  # a copy, as training may change the original
        if "tensor" not in value.forms:
            plain = not value.is_free
            value.forms["tensor"] = (
                Constant._wrap(value.array, value.dtype) if plain else _sizes_tensor(value)
            )
        tensor: Tensor = value.forms["tensor"]
        return tensor

    def operands(self, *positions: int) -> list[Any]:
        """Inputs of one type, with single constants as bare numbers, which read better."""
        values = [self.input(position) for position in positions or range(len(self.inputs))]
        typed = any(isinstance(value, Tensor) for value in values)
        return [
            value.numbers()[0] if typed and _is_number(value) else self.as_tensor(value)
            for value in values
        ]

    def numbers(self, position: int, attribute: str = "") -> list[Any] | None:
        """A list that is an attribute in older opsets and an input in newer ones, if it is given.

        Each item is a number, a free size, or a tensor of no axes if it is only known at run time.
        """
        value = self.input(position)
        if value is None:
            given = self[attribute]
            return None if given is None else list(given) if isinstance(given, tuple) else [given]
        if isinstance(value, Known):
            return value.numbers()
        tensor = self.as_tensor(value)
        if not tensor.shape:
            return [tensor]
        if tensor.ndim > 1 or not isinstance(tensor.shape[0], int):
            raise Unsupported(f"expected input {position} to be a list of a fixed length")
        return [tensor[index] for index in range(tensor.shape[0])]

    def number(self, position: int, attribute: str = "", default: Any = None) -> Any:
        numbers = self.numbers(position, attribute)
        if numbers and len(numbers) > 1:
            raise Unsupported(f"expected input {position} to be one number, found {len(numbers)}")
        return numbers[0] if numbers else default

    def weights(self, *positions: int) -> bool:
        """Whether all of these inputs that are given can be a layer's weights."""
        given = [self.input(position) for position in positions if self.has(position)]
        return all(isinstance(v, Known) and v.is_float and v.array.size for v in given)

    def rearranged(
        self, position: int, form: str, rearrange: Callable[[NDArray[Any]], NDArray[Any]]
    ) -> Known | None:
        """A weight in a layer's layout; None if other nodes need the layout that it has."""
        known = self.input(position)
        if not self.has(position) or not self.weights(position) or len(set(known.readers)) > 1:
            return None
        if form not in known.forms:
            known.forms[form] = known.like(rearrange(known.array))
        result: Known = known.forms[form]
        return result

    def layer(self, kind: type[Layer], **settings: Any) -> Layer:
        """A layer named after this node. Known values among the settings become its parameters."""
        parts = self.workspace.parts
        settings = {
            name: parts.parameter(value) if isinstance(value, Known) else value
            for name, value in settings.items()
        }
        return parts.layer(kind, self.node.scope, settings)

    def made_up(self, operator: str, *inputs: Value, **attributes: Any) -> Call:
        """Another call for the same node, in the newest form of its operator."""
        schema = schema_of(operator, NEWEST_OPSET)
        attributes = {**(schema.defaults if schema else {}), **attributes}
        return Call(operator, NEWEST_OPSET, list(inputs), attributes, self.node, self.workspace)

    def source(self, value: Value, *operators: str) -> Call | None:
        """The call that gave a value, if it is of one of these operators."""
        made = self.workspace.sources.get(id(value))
        return made if made is not None and made.operator in operators else None


def _is_number(value: Value) -> bool:
    return isinstance(value, Known) and not value.ndim and not value.is_weight


def _sizes_tensor(sizes: Known) -> Tensor:
    items = [ops.add(size, 0) for size in sizes.array.flat]
    return cast(ops.reshape(ops.stack(items), sizes.shape) if sizes.ndim else items[0], sizes.dtype)
