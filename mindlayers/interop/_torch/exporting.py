"""The way round for modules whose code cannot be followed: PyTorch's ONNX exporter.

Weights and buffers are exported as inputs. The exporter then cannot fold, merge or rename them, and
the model feeds its own parameters in, so ties, frozen weights and buffers stay what they were.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from mindlayers._context import scope
from mindlayers._core.linearize import linearize
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import Tracer
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._errors import MindLayersError
from mindlayers._ir.dims import Dim, larger, smaller
from mindlayers._ir.program import Program, Step
from mindlayers._layer.layer import Layer
from mindlayers._tree import leaves, map_leaves
from mindlayers.interop._onnx_import import from_onnx
from mindlayers.interop._torch.conditions import Condition
from mindlayers.interop._torch.example import Unsupported, copied, tensors_in
from mindlayers.interop._torch.gradients import (
    applied,
    intercepting_functions,
    kind_of_gradient,
    lost_gradient,
)
from mindlayers.interop._torch.original import Original
from mindlayers.interop._torch.parts import Parts
from mindlayers.interop._torch.recording import (
    Concessions,
    Draft,
    Recording,
    kind_of,
    only_tensors,
)
from mindlayers.ops._norms import _batch_norm


class Exporting:
    def __init__(self, original: Original, parts: Parts, containers: list[Layer]) -> None:
        self.original, self.parts = original, parts
        self.concessions = Concessions()
        # PyTorch's tensors by their first names.
        state = {**dict(parts.root.named_parameters()), **dict(parts.root.named_buffers())}
        self.state = {name: x for name, x in state.items() if id(x) in parts.parameters}
        self._lost_gradients: list[str] = []
        example = original.example
        self._rows = example.like("batch") if "batch" in example.sizes else frozenset()
        if self._calls(training=False) != self._calls(training=True):
            self.concessions.inference_only[kind_of(parts.root)] = (
                "it went through PyTorch's exporter, which leaves out its code for training"
            )

    def resting(self) -> list[Any]:
        return list(self.parts.root.modules()) if self.concessions.inference_only else []

    def _enter(self, training: bool) -> None:
        """Our norms, attention and recurrent layers have modes that the exported ones lack."""
        layers = [m for m in self.parts.root.modules() if id(m) in self.parts.layers]
        self.original.enter(training, [m for m in layers if not isinstance(m, nn.Dropout)])

    def _calls(self, training: bool) -> list[str]:
        """PyTorch's calls in one mode, apart from plain dropout, which export keeps."""
        self._enter(training)
        try:
            with _Listing() as listing, intercepting_functions(self._apply), torch.enable_grad():
                self.original.example.call(self.parts.root, copied(self.original.example.arguments))
        except Exception as error:  # the module's own code may raise anything
            return [str(error)]
        return list(listing.calls)

    def _apply(self, function: Any, *args: Any) -> Any:
        """Note a function whose own gradient matters, as the exporter keeps only its forward."""
        with torch._C.DisableTorchFunction():
            if function is not CheckpointFunction and kind_of_gradient(function, args) != "natural":
                self._lost_gradients.append(lost_gradient(function))
        return applied(function, *args)

    def concede(self, error: Exception) -> None:
        """The exporter has trouble with free axes of size 1, so those are given up."""
        ones = {axis for axis, size in self.original.example.sizes.items() if size == 1}
        for axes in ones - self._rows, ones:
            if not axes <= self.concessions.fixed_axes:
                self.concessions.fixed_axes |= axes
                return
        raise Unsupported(str(error)) from error

    def _sizes(self) -> dict[str, int]:
        """The sizes to export at. One row becomes two, or the exporter would insist on one."""
        sizes = self.original.example.sizes
        return {**sizes, **{a: max(sizes[a], 2) for a in self._rows - self.concessions.fixed_axes}}

    def draft(self) -> Draft:
        while True:
            try:
                # Each mode may depend on sizes in its own way, though their steps are the same.
                conditions = []
                for training in [False] + [True] * (not self.concessions.inference_only):
                    exported = self._export(training)
                    conditions += self._conditions(exported.exported_program)
                trace = self._imported(exported.model_proto)
            except (Unsupported, MindLayersError) as error:
                self.concede(error)
            else:
                root = self.parts.root
                return Draft(
                    {id(root): Recording(root, trace, conditions, self._lost_gradients)}, {}
                )

    def _export(self, training: bool) -> Any:
        example, root, names = self.original.example, self.parts.root, list(self.state)
        self._enter(training)
        for module in root.modules():
            module.training |= isinstance(module, nn.Dropout) and bool(self.resting())

        class Function(nn.Module):  # type: ignore[misc]
            def forward(self, inputs: list[Any], state: list[Any]) -> list[Any]:
                given = iter(copied(inputs))  # the exporter adds outputs for changed inputs
                arguments = map_leaves(
                    lambda x: next(given) if torch.is_tensor(x) else x, example.arguments
                )
                weights = dict(zip(names, copied(state)))
                with _Respelling():
                    return tensors_in(torch.func.functional_call(root, weights, arguments))

        fixed, auto = self.concessions.fixed_axes, torch.export.Dim.AUTO
        free = [
            {place: auto for place, axis in enumerate(axes) if axis not in fixed}
            for axes in example.axes.values()
        ]
        given = (
            copied(tensors_in(example.variant(self._sizes()))),
            [x.detach() for x in self.state.values()],
        )
        try:
            with _quietly():
                return torch.onnx.export(
                    Function().eval(),
                    given,
                    dynamo=True,
                    dynamic_shapes=(free, [None] * len(names)),
                    verbose=False,
                )
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise Unsupported(f"PyTorch could not export it: {cause}") from error

    def _conditions(self, program: Any) -> list[Condition]:
        """What the exporter assumed about sizes. An axis is fixed where we cannot say that."""
        example, fixed = self.original.example, self.concessions.fixed_axes
        places = {node.name: node for node in program.graph.nodes}
        values = [places[name].meta["val"] for name in program.graph_signature.user_inputs]
        sizes = {
            axis: size.node._expr if isinstance(size, torch.SymInt) else size
            for axes, value in zip(example.axes.values(), values)
            for axis, size in zip(axes, value.shape)
        }
        fixed |= {axis for axis, size in sizes.items() if isinstance(size, int)}
        if not (free := [axis for axis in sizes if axis not in fixed]):
            return []
        facts = values[0].fake_mode.shape_env
        sizes = {axis: facts.replace(sizes[axis]) for axis in free}
        ranges = {axis: facts.bound_sympy(size) for axis, size in sizes.items()}
        fixed |= {axis for axis, bounds in ranges.items() if bounds.is_singleton()}
        symbols = {size: axis for axis, size in reversed(sizes.items()) if size.is_Symbol}
        assumed = [guard.expr for guard in facts.guards]
        assumed += [check.expr for check in facts.deferred_runtime_asserts.get(None, ())]
        while True:
            ours = {s: example.sizes[a] if a in fixed else Dim(a) for s, a in symbols.items()}
            try:
                relations = [_relation(facts.replace(fact), ours) for fact in assumed]
                for axis in set(free) - fixed:
                    relations.append((Dim(axis), "==", _size(sizes[axis], ours)))
                    limits = (">=", ranges[axis].lower), ("<=", ranges[axis].upper)
                    relations += [(Dim(axis), r, int(n)) for r, n in limits if n.is_Integer]
                    if self._sizes()[axis] != 1:  # the exporter takes this for granted
                        relations.append((Dim(axis), "!=", 1))
                return [Condition.of(*relation) for relation in relations]
            except _Inexpressible as error:
                axes = {symbols.get(symbol) for symbol in error.args[0].free_symbols}
                fixed |= (axes - fixed - {None}) or set(free)  # type: ignore[arg-type]
                if fixed >= set(free):
                    return []

    def _imported(self, proto: Any) -> Program:
        inputs: Any = self.concessions.inputs(self.original.example)
        state = [self.parts.parameters[id(x)] for x in self.state.values()]
        graph = from_onnx(proto, tied=False, dropout="training").freeze()
        tracer = Tracer(training=True, inline=True)
        with scope.using(scope.tracer, tracer):
            found = leaves(graph.forward(*inputs.values(), *state))
            outputs = map_leaves(
                lambda y: next(found) if torch.is_tensor(y) else y, self.original.outputs
            )
        if not all(isinstance(leaf, Tensor) for leaf in leaves(outputs)):
            outputs = only_tensors(outputs)
        program = linearize(inputs, outputs)
        own = set(map(id, state))

        def constant(leaf: Any) -> Any:
            """Whatever the importer took for a weight is none, as all weights were inputs."""
            return Constant(leaf) if isinstance(leaf, Parameter) and id(leaf) not in own else leaf

        steps = tuple(
            self._with_layer(s._replace(args=map_leaves(constant, s.args))) for s in program.steps
        )
        outputs = map_leaves(constant, program.outputs)
        return program._replace(steps=steps, outputs=outputs)

    def _with_layer(self, step: Step) -> Step:
        """A call of a standard batch norm's own layer, which also trains, in place of its op."""
        if step.target is _batch_norm:
            for layer in self.parts.layers.values():
                if getattr(layer, "running_mean", None) is step.args[1]:
                    return Step(layer, step.args[:1], {}, step.results)
        return step


class _Listing(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not nn.functional.dropout:
            shown = map_leaves(lambda x: x.shape if torch.is_tensor(x) else x, (args, kwargs))
            self.calls.append(f"{function.__name__}{shown}")
        return function(*args, **(kwargs or {}))


class _Respelling(TorchFunctionMode):  # type: ignore[misc]
    """Puts the losses that the exporter gets wrong in terms that it gets right."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function is nn.functional.cross_entropy and (share := kwargs.pop("label_smoothing")):
            logits, labels = args
            if kwargs["weight"] is not None or labels.is_floating_point():
                raise Unsupported("the exporter drops label_smoothing")
            logs = logits.log_softmax(1)
            smoothed = logs * (1 - share) + logs.mean(1, keepdim=True) * share
            return nn.functional.nll_loss(smoothed, labels, **kwargs)
        if function is nn.functional.binary_cross_entropy:
            # PyTorch limits the gradient near 0 and 1, where that of the logarithms becomes NaN.
            x, still = args[0], args[0].detach()
            slope = (still * (1 - still) * 1e12).clamp(max=1)
            args = torch.where(slope > 0, still + (x - still) * slope, still), args[1]
        return function(*args, **kwargs)


class _Inexpressible(Exception):
    """A sympy expression that our sizes cannot spell."""


_OPERATORS: dict[str, Any] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Max": larger,
    "Min": smaller,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // b),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % b),
}


def _is_fixed(expression: Any, symbols: dict[Any, Any]) -> bool:
    return all(type(symbols.get(symbol)) is int for symbol in expression.free_symbols)


def _relation(fact: Any, symbols: dict[Any, Any]) -> tuple[Any, str, Any]:
    if _is_fixed(fact, symbols):  # it held for the example
        return 0, "==", 0
    if fact.is_Relational:
        return _size(fact.lhs, symbols), fact.rel_op, _size(fact.rhs, symbols)
    raise _Inexpressible(fact)


def _size(expression: Any, symbols: dict[Any, Any]) -> Any:
    kind = type(expression).__name__
    if expression in symbols:
        return symbols[expression]
    if expression.is_integer and _is_fixed(expression, symbols):
        return int(expression.subs({s: symbols[s] for s in expression.free_symbols}))
    if kind in _OPERATORS:
        return reduce(_OPERATORS[kind], (_size(part, symbols) for part in expression.args))
    if kind == "Pow" and expression.exp.is_Integer and expression.exp > 0:
        return reduce(_OPERATORS["Mul"], [_size(expression.base, symbols)] * int(expression.exp))
    raise _Inexpressible(expression)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's remarks are about its own insides."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
