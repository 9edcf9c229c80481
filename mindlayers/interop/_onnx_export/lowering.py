"""From a traced program to ONNX nodes: types, shapes and names around each op's rule."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mindlayers._core.body import Body
from mindlayers._core.op import Op
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import COMPLEXES, HALVES, INTEGERS
from mindlayers._errors import FormatError, InputError, SettingError, TraceError, printable
from mindlayers._ir.dims import Dim, Shape
from mindlayers._ir.program import Spec, Step, Value
from mindlayers._layer.layer import Layer
from mindlayers._module.walk import walk
from mindlayers._tree import leaves, map_leaves, named_leaves
from mindlayers.interop._onnx_export import (
    complexes,
    control,
    detection,
    elementwise,
    indexing,
    losses,
    networks,
    quantized,
    recurrent,
    reductions,
    resizing,
    shaping,
    tables,
    windows,
)
from mindlayers.interop._onnx_export.complexes import Pair
from mindlayers.interop._onnx_export.signature import Signature
from mindlayers.interop._onnx_export.training import how_it_trains
from mindlayers.interop._onnx_export.wires import (
    MADE_UP,
    Builder,
    Rules,
    Unexportable,
    Wire,
    ops_named,
)
from mindlayers.layers._columns import Columns
from mindlayers.ops._axes import as_tuple
from mindlayers.ops._creation import _arange
from mindlayers.ops._norms import _batch_norm
from mindlayers.ops._padding import _pad
from mindlayers.ops._resizing import _resize

_FAMILIES = (
    complexes, control, detection, elementwise, indexing, losses, networks, quantized, recurrent,
    reductions, resizing, shaping, windows,
)  # fmt: skip
RULES: Rules = {op: rule for family in _FAMILIES for op, rule in family.RULES.items()}

# These stay in float16, as do ops that only move values. The rest compute in float32 and round.
_SAFE_IN_FLOAT16 = ops_named(
    "conv conv_transpose linear matmul layer_norm softmax astype "
    "add subtract multiply relu gelu silu sigmoid tanh"
)
# Settings that may be floats which the graph computes.
_COMPUTED = {_arange: ("start", "stop", "step"), _resize: ("scale", "region"), _pad: ("value",)}
_TAKE_SETS_OF_AXES = ops_named(
    "sum prod mean max min any all logsumexp norm var std cumsum cumprod flip squeeze expand_dims"
)
_TENSORS = Value, Tensor, Wire, Pair
_MOST_LISTED = 5
_NO_COMPLEX = "ONNX Runtime has no complex tensors, so pass the real and imaginary parts apart"


def lower(model: Layer, signature: Signature, readers: Mapping[str, Columns]) -> Builder:
    """`readers` has the layer that reads each input that is a table, by the input's name."""
    return _Lowering(model, signature).graph(signature.names, readers)


class _Lowering:
    def __init__(self, model: Layer, signature: Signature) -> None:
        self.model, self.traced = model, signature.trace(model)
        self.builder = Builder()
        self.momenta, self.builder.differences = how_it_trains(model, signature, self.traced)
        self.paths = {id(part): path for path, part in walk(model)}
        self.values: dict[int, Wire | Pair] = {}
        self.stored: dict[int, Wire | Pair] = {}
        self.faults: dict[str, dict[str, None]] = {}  # for each reason, the places

    def graph(self, input_names: list[str], readers: Mapping[str, Columns]) -> Builder:
        for name, value in zip(input_names, self.traced.values):
            self._input(value.index, name, value.spec, readers.get(name))
        for step in self.traced.steps:
            layer = next((x for x in reversed(step.layers) if id(x) in self.paths), self.model)
            self.builder.scope = path = self.paths[id(layer)]
            try:
                self._step(step)
            except (Unexportable, TraceError) as error:
                place = layer._describe() + (f" at {path!r}" if path else "")
                self._refuse(f"{step.target.name}: {error}", place)
                self._carry_on(step)
        self.builder.scope = ""
        for name, leaf in self._named_outputs():
            self._output(name, leaf)
        if self.faults:
            raise FormatError("cannot be exported:\n" + "\n".join(self._fault_lines()))
        return self.builder

    def _refuse(self, reason: str, place: str) -> None:
        self.faults.setdefault(reason, {})[place] = None

    def _fault_lines(self) -> list[str]:
        lines = []
        for reason, places in self.faults.items():
            more = len(places) - _MOST_LISTED
            listed = ", ".join([*places][:_MOST_LISTED]) + f" and {more} more" * (more > 0)
            lines.append(printable(f"  {reason} ({listed})"))
        return lines

    def _carry_on(self, step: Step) -> None:
        """Stand in for the results of a refused step, so that later faults are found too."""
        for result in leaves(step.results):
            self._stand_in(result.index, result.spec)

    def _stand_in(self, index: int, spec: Spec) -> None:
        if spec.shape is not None:
            self.values[index] = complexes.cast(Wire(self.builder, "bool", spec.shape), spec.dtype)

    def _input(self, index: int, name: str, spec: Spec, reader: Columns | None) -> None:
        assert spec.shape is not None
        wire = Wire(self.builder, _outside(spec.dtype), spec.shape)
        if reader is not None:
            wire = tables.table_input(self.builder, reader, spec.shape[0])
            self.builder.columns[name] = reader._raw_columns()
        wire.name = name
        self.builder.inputs.append(wire)
        for axis, size in enumerate(spec.shape):
            if isinstance(size, Dim) and isinstance(size.expression, str):
                self.builder.axes.setdefault(size.expression, wire.size(axis))
        if spec.dtype in COMPLEXES:
            self._refuse(_NO_COMPLEX, f"input {name!r}")
            self._stand_in(index, spec)
        else:
            wire = wire if reader is None else tables.encoded(wire, reader)
            self.values[index] = wire.to(spec.dtype)

    def _named_outputs(self) -> list[tuple[str, Any]]:
        outputs = self.traced.outputs
        found = [(path, leaf) for path, leaf in named_leaves(outputs) if leaf is not None]
        if not found:
            raise FormatError("cannot be exported: the model returns no tensor")
        if isinstance(outputs, dict):
            return [(path or "output", leaf) for path, leaf in found]
        match self.model.metadata:
            case {"onnx": {"outputs": [*names]}} if len(names) == len(found):
                return [(str(name) or "output", leaf) for name, (_, leaf) in zip(names, found)]
        single = len(found) == 1
        return [("output" if single else f"output_{i}", leaf) for i, (_, leaf) in enumerate(found)]

    def _output(self, name: str, leaf: Any) -> None:
        if not isinstance(leaf, Value | Tensor | Dim | int | float | complex):
            self._refuse(f"expected a tensor, found {type(leaf).__name__}", f"output {name!r}")
        elif self._exists(leaf):
            wire = self._wire(leaf)
            if isinstance(wire, Pair):
                self._refuse(_NO_COMPLEX, f"output {name!r}")
            else:
                self.builder.outputs.append((name, wire.to(_outside(wire.dtype))))

    def _exists(self, leaf: Any) -> bool:
        return not isinstance(leaf, Value) or leaf.index in self.values

    def _wire(self, leaf: Any) -> Wire | Pair:
        if isinstance(leaf, Value):
            return self.values[leaf.index]
        if isinstance(leaf, Wire | Pair):
            return leaf
        if isinstance(leaf, Dim):
            return self.builder.scalar(leaf)
        if not isinstance(leaf, Tensor):
            return self._stored(np.asarray(leaf), None, "")
        if id(leaf) not in self.stored:
            name = self.paths.get(id(leaf), "parameter") if isinstance(leaf, Parameter) else ""
            wire = self.stored[id(leaf)] = self._stored(leaf._host_view(), leaf.dtype, name)
            if isinstance(leaf, Parameter) and isinstance(wire, Wire) and not leaf._buffer:
                wire.role = "weight" if leaf.trainable else "frozen"
        return self.stored[id(leaf)]

    def _stored(self, array: Any, dtype: str | None, name: str) -> Wire | Pair:
        if array.dtype.kind == "c":
            real = self._constant(array.real, None, name and f"{name}.real")
            return Pair(real, self._constant(array.imag, None, name and f"{name}.imag"))
        return self._constant(array, dtype, name)

    def _constant(self, array: Any, dtype: str | None, name: str) -> Wire:
        if not name:
            return self.builder.constant(array, dtype)
        wire = Wire(self.builder, dtype or array.dtype.name, array.shape, array)
        wire.name = name
        return wire

    def _step(self, step: Step) -> None:
        if step.target not in RULES:
            raise Unexportable("ONNX has no counterpart")
        if all(map(self._exists, step.reads)):  # or else it follows from a step that is refused
            shapes = [value.spec.shape for value in step.writes]
            wires = self._call(step, step.args, step.kwargs, shapes)
            self.values.update((value.index, wire) for value, wire in zip(step.writes, wires))

    def _body(self, body: Body, inputs: Sequence[Any]) -> list[Wire]:
        """Write a body's nodes. Its shapes are inferred again, with the sizes of this graph."""

        def call(step: Step, op: Op, args: Any, kwargs: dict[str, Any]) -> list[Any]:
            if op not in RULES:
                raise Unexportable(f"ONNX has no counterpart of {op.name}")
            return self._call(step, args, kwargs, [None] * len(step.writes))

        return list(map(self._real_wire, body.run(inputs, call)))

    def _real_wire(self, leaf: Any) -> Wire:
        wire = self._wire(leaf)
        if isinstance(wire, Pair):
            raise Unexportable(_NO_COMPLEX)
        return wire.to(_outside(wire.dtype))

    def _call(self, step: Step, args: Any, kwargs: dict[str, Any], shapes: list[Any]) -> list[Any]:
        """The results of one op, in their declared types and with their shapes."""
        op, dtype = step.target, step.dtype
        assert dtype is not None
        place = next((i for i, x in enumerate(args) if self._has_open_rank(x)), None)
        if place is not None and not op.is_control:
            return self._for_each_rank(step, list(args), place, kwargs, shapes)
        if op in _TAKE_SETS_OF_AXES and any(
            isinstance(a, _TENSORS) for a in leaves(kwargs["axis"])
        ):
            return self._for_each_axis(step, args, kwargs, shapes)
        all_tensors = all(leaf is None or isinstance(leaf, _TENSORS) for leaf in args)
        stays = op.style == "movement" or (op in _SAFE_IN_FLOAT16 and all_tensors)
        working = "float32" if dtype in HALVES and not (stays and dtype == "float16") else dtype
        settings = {
            name: map_leaves(partial(self._setting, op, name), value)
            for name, value in kwargs.items()
        }
        if op.is_control:
            operands = [x if isinstance(x, Dim) else self._real_wire(x) for x in args]
            settings["dtypes"] = list(map(_outside, settings["dtypes"]))
        else:
            operands = [self._operand(op, *item, dtype, working) for item in enumerate(args)]
        if op.is_control:
            made = RULES[op](self.builder, self._body, *operands, **settings)
        elif any(isinstance(operand, Pair) for operand in operands):
            made = complexes.apply(op, RULES[op], operands, settings)
        elif op is _batch_norm:
            made = RULES[op](*operands, **settings, momentum=self.momenta.get(id(args[1])))
        else:
            # An op with no operands gets a number instead, through which to reach the graph.
            made = RULES[op](*(operands or [self.builder.scalar(0, working)]), **settings)
        if None in shapes and not op.is_control:
            shapes = _late_shapes(op, operands, settings) or shapes
        wires = made if isinstance(made, tuple | list) else [made]
        results = [
            complexes.cast(wire.shaped(shape), value.spec.dtype)
            for value, wire, shape in zip(step.writes, wires, shapes, strict=True)
        ]
        if not all(isinstance(y, Pair) or y.ranks for y in results):
            raise Unexportable("the number of axes of its result depends on the input")
        return results

    def _for_each_axis(
        self, step: Step, args: Any, kwargs: dict[str, Any], shapes: list[Any]
    ) -> list[Wire]:
        named = map_leaves(partial(self._setting, step.target, "axis"), kwargs["axis"])
        axes = as_tuple(named)
        rank = len(self._wire(args[0]).shape) + len(axes) * (step.target.name == "expand_dims")

        if step.target.name == "squeeze":  # other axes than the chosen ones cannot be dropped
            x = self._real_wire(args[0]).op("Squeeze", axes)
            return [x.shaped((None,) * (rank - len(axes))).to(step.writes[0].spec.dtype)]

        def call(chosen: tuple[int, ...]) -> list[Wire]:
            axis = chosen if isinstance(named, tuple) else chosen[0]
            return list(
                map(self._real_wire, self._call(step, args, kwargs | {"axis": axis}, shapes))
            )

        made = control.for_each_choice(self.builder.vector(axes).shaped((len(axes),)), rank, call)
        return [y.to(value.spec.dtype) for y, value in zip(made, step.writes)]

    def _has_open_rank(self, leaf: Any) -> bool:
        wire = self._wire(leaf) if isinstance(leaf, Value | Wire) else None
        return isinstance(wire, Wire) and wire.sizes is None

    def _for_each_rank(
        self, step: Step, args: list[Any], place: int, kwargs: dict[str, Any], shapes: list[Any]
    ) -> list[Wire]:
        x = self._real_wire(args[place])

        def call(ranked: Wire) -> list[Wire]:
            given = [ranked if leaf is args[place] else leaf for leaf in args]
            return list(map(self._real_wire, self._call(step, given, kwargs, shapes)))

        def fits(rank: int) -> bool:
            try:
                self.builder.subgraph([], partial(control.for_each_rank, x, [rank], call))
            except (InputError, SettingError, IndexError):
                return False
            return True

        if not (ranks := list(filter(fits, sorted(x.ranks, reverse=True)))):
            raise Unexportable("it fits no number of axes that its input can have")
        made = control.for_each_rank(x, ranks, call)
        return [y.to(value.spec.dtype) for y, value in zip(made, step.writes)]

    def _operand(self, op: Op, position: int, leaf: Any, dtype: str, working: str) -> Any:
        if leaf is None:
            return None
        wire = self._wire(leaf)
        if position in op.exact:
            return complexes.cast(wire, _outside(wire.dtype))
        if isinstance(leaf, _TENSORS) or op.style != "elementwise":
            wire = complexes.cast(wire, dtype)
        return complexes.cast(wire, working)

    def _setting(self, op: Op, name: str, leaf: Any) -> Any:
        """Prepare a setting for a rule. Integers that the graph computes become free sizes."""
        if not isinstance(leaf, _TENSORS):
            return leaf
        wire = self._wire(leaf)
        whole = wire.dtype in INTEGERS
        if isinstance(wire, Pair) or not (whole or name in _COMPUTED.get(op, ())):
            raise Unexportable(f"expected a fixed {name}, found one that the model computes")
        flat = wire.to("int64" if whole else "float64").reshape([-1])

        def item(place: int) -> Any:
            value = flat.cut(0, place, place + 1)
            return self.builder.new_size(value) if whole else value.squeeze(0)

        places = np.arange(np.prod([*map(int, wire.shape)], dtype=int)).reshape(wire.shape)
        return _tuples(map_leaves(item, places.tolist()))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _outside(dtype: str) -> str:
    """The type of the file's inputs and outputs. bfloat16 becomes float32, as in `predict`."""
    return "float32" if dtype == "bfloat16" else dtype


def _late_shapes(op: Op, operands: list[Any], settings: dict[str, Any]) -> list[Any] | None:
    """Shapes that the trace lacks, now that every rank is known. None if the rule must say."""
    if op is _pad:  # its fill has no bearing on the shape
        settings = {**settings, "value": 0}
    if any(isinstance(leaf, Wire) for leaf in leaves(settings)):
        return None
    try:
        found = op.shape(*(x and x.shape for x in operands), **settings)
    except TraceError:
        return None
    if found is None:
        return None
    # Shape rules take free sizes to be positive, which a computed setting need not be.
    doubtful = any(MADE_UP in str(leaf) for leaf in leaves(settings))

    def trusted(shape: Shape) -> Shape:
        return tuple(None if doubtful and MADE_UP in str(size) else size for size in shape)

    return list(map(trusted, found if isinstance(found, list) else [found]))
