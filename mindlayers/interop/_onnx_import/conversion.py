"""Walking a model's nodes in order, folding what is known and recording the rest as a `Graph`."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from mindlayers._backends import host_only
from mindlayers._context import scope
from mindlayers._core.linearize import linearize
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import Input, Tracer
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._errors import FormatError, MindLayersError, TraceError, printable
from mindlayers._layer.graph import Graph
from mindlayers._module.walk import parts_of
from mindlayers.interop._onnx_import import operators, patterns  # noqa: F401
from mindlayers.interop._onnx_import.applying import apply
from mindlayers.interop._onnx_import.call import OPERATORS, Call, Workspace
from mindlayers.interop._onnx_import.inference import name_unknown_sizes
from mindlayers.interop._onnx_import.integer_patterns import kept_narrow, of_dequantized
from mindlayers.interop._onnx_import.model import (
    FAILED,
    AlreadyReported,
    Body,
    GraphInput,
    ItemKind,
    Known,
    Model,
    Node,
    Unsupported,
    Value,
)
from mindlayers.interop._onnx_import.operators.branches import Fork, RanksDiffer
from mindlayers.interop._onnx_import.schemas import OLDEST_OPSET, schema_of
from mindlayers.interop._onnx_import.scopes import Scopes, beyond_parts, of_several_layers
from mindlayers.interop._onnx_import.training import QUANTISED, Answers, prepare

Names = MutableMapping[str, Any]

# What a converter runs into when a node's shapes and attributes contradict one another.
_MISFITS = (ValueError, LookupError, TypeError, ArithmeticError, MemoryError)
_MOST_FORKS = 2
_ADVICE = {
    "ai.onnx.ml.TreeEnsemble": ", as decision trees are not neural networks",
    "com.microsoft.nchwc.": (
        ", as it is laid out for one kind of processor; convert the original file, or optimise it "
        "with ORT_ENABLE_EXTENDED"
    ),
}


class Conversion:
    def __init__(self, model: Model, answers: Answers) -> None:
        self.model = model
        self._differences = prepare(model, answers)
        self._workspace = Workspace(_readers(model.body), self._nested)
        self.names: Names = {}  # the values that the node being converted can see
        self._late_sizes = self._workspace.late_sizes
        self._open_forks = 0
        self._is_quantised = any(cause.startswith(QUANTISED) for cause in self._differences)
        self._scopes = Scopes(model.body.nodes)
        self._problems: dict[tuple[str, str], list[str]] = defaultdict(list)

    def graph(self) -> Graph:
        body = self.model.body
        inputs = {name: Input(shape, dtype, name) for name, shape, dtype in body.inputs}
        # Under a tracer, work on weights is recorded and work on constants is done.
        with host_only(), scope.using(scope.tape, None), scope.using(scope.running, None):
            with scope.using(scope.tracer, Tracer(training=False, inline=False)):
                results = self.run(body, inputs)
                outputs = [self._output(*named) for named in zip(body.outputs, results)]
                if self._problems:
                    raise FormatError(self._report())
                self._late_sizes.resolve(outputs)
            result = outputs[0] if len(outputs) == 1 else tuple(outputs)
            program = linearize(dict(inputs), result)
            spans = self._scopes.spans(program, result)
            blocks = of_several_layers(spans, program)
            names = self._workspace.parts.named(parts_of(program), blocks)
            graph = Graph(inputs, result, names=names, precision=_precision(inputs, names))
        self._workspace.parts.release_unused()
        graph._set_scopes(beyond_parts(spans, program, names))
        graph.metadata.update(self.model.metadata)
        for cause, shows_in in self._differences.items():
            graph._add_training_difference(cause, shows_in)
        return graph

    def run(self, body: Body, inputs: Names) -> list[Value]:
        """The outputs of a graph, which also sees the values of the graphs around it."""
        outer, self.names = self.names, ChainMap(dict(inputs), self.names)
        try:
            for name, (kind, reason) in body.faults.items():
                if name in self._workspace.readers or kind == "input":
                    self._problems[kind, reason].append(repr(name))
                self.names[name] = FAILED
            for name, known in body.initializers.items():
                self._bind(name, known)
            for position, node in enumerate(body.nodes):
                try:
                    self._convert(node)
                except RanksDiffer as choice:
                    return self._fork(choice.call, body.nodes[position + 1 :], body.outputs)
            return [self.names.get(name) for name in body.outputs]
        finally:
            self.names = outer

    def _nested(self, body: Body, inputs: Sequence[Value]) -> list[Value]:
        if len(inputs) != len(body.inputs):
            raise Unsupported(f"expected a graph of {len(inputs)} inputs, found {len(body.inputs)}")
        for name, readers in _readers(body).items():  # those of an operator's definition are new
            self._workspace.readers.setdefault(name, readers)
        outputs = self.run(body, {x.name: value for x, value in zip(body.inputs, inputs)})
        if any(value is FAILED for value in outputs):
            raise AlreadyReported
        return outputs

    def _fork(self, call: Call, later: list[Node], outputs: list[str]) -> list[Value]:
        """Convert what follows an If once for each branch, as they give different ranks."""
        rest = Body(
            [GraphInput(name, None, "") for name in call.node.outputs], {}, later, outputs, {}
        )
        fork = Fork(call, rest)
        try:
            # After too many forks the ranks are left unknown, as each fork doubles the work.
            if self._open_forks >= _MOST_FORKS or not later or self._problems:
                return fork.with_unknown_ranks()
            for taken in False, True:
                if not self._can_follow(fork, taken):
                    return fork.only(not taken)
            self._open_forks += 1
            try:
                return fork.both()
            finally:
                self._open_forks -= 1
        except AlreadyReported:
            pass
        except (MindLayersError, *_MISFITS) as error:
            self._refuse(call.node, str(error))
        return [FAILED] * len(outputs)

    def _can_follow(self, fork: Fork, taken: bool) -> bool:
        """Whether the later nodes fit one branch."""
        self._open_forks += 1
        try:
            with self._late_sizes.of_a_body():
                fork.following(taken)
        except AlreadyReported:
            return False
        finally:
            self._open_forks -= 1
            self._problems.clear()  # they come up again if the other branch has them too
        return True

    def _convert(self, node: Node) -> None:
        opset = node.opset or self.model.opset
        schema = schema_of(node.operator, opset)
        attributes = {**(schema.defaults if schema else {}), **node.attributes}
        inputs = [self.names.get(name) if name else None for name in node.inputs]
        reasons = list(self._objections(node, attributes))
        reasons += [
            f"no earlier node gives its input {name!r}"
            for name in node.inputs
            if name and name not in self.names
        ]
        outputs = [FAILED] * len(node.outputs)
        if not reasons and not any(value is FAILED for value in inputs):
            try:
                call = Call(node.operator, opset, inputs, attributes, node, self._workspace)
                outputs = self._outputs_of(call)
            except AlreadyReported:
                pass
            except TraceError as error:
                reasons.append(f"it needs a shape that is not known on import ({error})")
            except (MindLayersError, *_MISFITS) as error:
                reasons.append(str(error))
        if any(value is FAILED for value in outputs):
            self._check_bodies(node)
        for reason in reasons:
            self._refuse(node, reason)
        if not self._open_forks:
            self._scopes.note(node, inputs, outputs)
        for name, value in zip(node.outputs, outputs):
            self._bind(name, value)

    def _check_bodies(self, node: Node) -> None:
        for inner in (inner for body in node.bodies() for inner in body.all_nodes()):
            for reason in self._objections(inner, inner.attributes):
                self._refuse(inner, reason)

    def _refuse(self, node: Node, reason: str) -> None:
        if (place := f"at node {node.label}") not in self._problems[node.operator, reason]:
            self._problems[node.operator, reason].append(place)

    def _objections(self, node: Node, attributes: dict[str, Any]) -> Iterator[str]:
        """Why a node cannot be imported, whatever its inputs are."""
        rule, opset = OPERATORS.get(node.operator), node.opset or self.model.opset
        schema, oldest = schema_of(node.operator, opset), schema_of(node.operator, OLDEST_OPSET)
        if isinstance(attributes.get("kind"), ItemKind):  # a node that the import has made
            return
        if rule is None:
            advice = (text for start, text in _ADVICE.items() if node.operator.startswith(start))
            yield "this operator is not supported" + next(advice, "")
        elif schema is None:
            yield f"opset {opset} has no such operator"
        elif oldest is not None and schema.version < oldest.version:
            yield f"its definition of opset {opset} is not supported; use {OLDEST_OPSET} or later"
        elif node.faults:
            yield from node.faults
        else:
            for name, allowed in rule.allowed.items():
                if attributes.get(name) is not None and attributes[name] not in allowed:
                    yield f"the attribute {name}={attributes[name]!r} is not supported"
            yield from rule.objections(attributes) if rule.objections else ()

    def _outputs_of(self, call: Call) -> list[Any]:
        is_packed = (isinstance(value, Known) and value.has_4_bits for value in call.inputs)
        if any(is_packed) and not OPERATORS[call.operator].reads_4_bits:
            raise Unsupported("integers of 4 bits are supported only where they are dequantised")
        if (narrow := of_dequantized(call)) is not None:
            return [narrow]
        if self._is_quantised:  # its weights cannot be trained, so floats would gain nothing
            call.inputs = list(map(kept_narrow, call.inputs))
        outputs = apply(call)
        if any(call.wants(position) for position in range(len(outputs), len(call.node.outputs))):
            raise Unsupported(f"outputs after the first {len(outputs)} are not supported")
        name_unknown_sizes(call, outputs)
        if self._workspace.is_new(call, outputs[0]):
            call, outputs[0] = patterns.recognise(call, outputs[0])
            self._workspace.remember(call, outputs[0])
        return outputs

    def _bind(self, name: str, value: Value) -> None:
        # A node in a loop or a branch may be converted again, which makes no new readers.
        if isinstance(value, Known) and (form := f"named {name}") not in value.forms:
            value.forms[form] = True
            value.readers += tuple(self._workspace.readers.get(name, ()))
        if name:
            self.names[name] = value

    def _output(self, name: str, value: Value) -> Any:
        if isinstance(value, Known) and value.has_4_bits:
            self._problems["output", "integers of 4 bits are not supported"].append(repr(name))
        if isinstance(value, Known | Tensor):
            node = Node("", (), (), {}, "", "", [])
            return Call("", 0, [value], {}, node, self._workspace).tensor()
        if value is not FAILED:
            reason = "no node gives it" if value is None else "expected a tensor, found a sequence"
            self._problems["output", reason].append(repr(name))
        return None

    def _report(self) -> str:
        lines = [
            printable(f"{what} {_listed(places)}: {reason}")
            for (what, reason), places in self._problems.items()
        ]
        return "\n  ".join(["the model cannot be imported:", *lines])


def _listed(places: list[str]) -> str:
    if len(places) > 1 and places[0].startswith("at node "):
        return "at nodes " + ", ".join(place.removeprefix("at node ") for place in places)
    return ", ".join(places)


def _readers(body: Body) -> dict[str, list[tuple[Any, ...]]]:
    """How each node reads each value. Nodes that read a weight in one way can share its layout."""
    readers: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    bodies = [body]
    for node in body.all_nodes():
        bodies.extend(node.bodies())
        for position, name in enumerate(node.inputs):
            readers[name].append((node.operator, position, node.attributes.get("transB") or 0))
    for name in (name for inner in bodies for name in inner.outputs):
        readers[name].append(("output",))
    readers.pop("", None)
    return dict(readers)


def _precision(inputs: dict[str, Input], parts: dict[str, Any]) -> str | None:
    """The 16-bit type that the whole model has, if any. A graph would otherwise run in float32."""
    weights = [
        weight
        for part in parts.values()
        for weight in ([part] if isinstance(part, Parameter) else part.parameters())
    ]
    found = {tensor.dtype for tensor in (*inputs.values(), *weights) if tensor.dtype in FLOATS}
    # Without weights a graph follows its inputs, but no NumPy array can bring bfloat16.
    return found.pop() if found == {"bfloat16"} or (weights and found == {"float16"}) else None
