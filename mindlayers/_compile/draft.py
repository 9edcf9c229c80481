"""A traced program while passes rewrite it."""

from collections import Counter
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mindlayers._backends import Backend
from mindlayers._core.linearize import Trace
from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor
from mindlayers._ir.program import Spec, Value
from mindlayers._tree import leaves

T = TypeVar("T")


@dataclass(eq=False)
class Call:
    op: Op
    args: list[Any]  # Values, constant Tensors, numbers and None
    settings: dict[str, Any]
    dtype: str
    results: list[Value]
    # Set by a pass that has fused or prepared the call: it takes one array for each of `args`.
    run: Callable[..., Any] | None = None

    def reads(self) -> list[Value]:
        return [leaf for leaf in leaves((self.args, self.settings)) if isinstance(leaf, Value)]

    def is_plain(self, *names: str) -> bool:
        """Whether this is one of the named ops, untouched and with settings that are known."""
        dynamic = any(isinstance(leaf, Value) for leaf in leaves(self.settings))
        return self.run is None and not dynamic and (not names or self.op.name in names)


@dataclass
class Draft:
    calls: list[Call]
    specs: list[Spec]
    inputs: int
    outputs: Any
    backend: Backend
    # Folded and packed weights, which a model's plans for other shapes share. It holds them weakly.
    shared: MutableMapping[Hashable, Any]
    kept: list[Any] = field(default_factory=list)

    @staticmethod
    def of(trace: Trace, backend: Backend, shared: MutableMapping[Hashable, Any]) -> "Draft":
        calls = []
        for step, node in zip(trace.program.steps, trace.nodes):
            assert isinstance(step.target, Op) and node.dtype is not None
            results = list(leaves(step.results))
            calls.append(Call(step.target, list(step.args), step.kwargs, node.dtype, results))
        program = trace.program
        return Draft(
            calls, list(trace.specs), len(program.inputs), program.outputs, backend, shared
        )

    def spec(self, operand: Any) -> Spec:
        if isinstance(operand, Value):
            return self.specs[operand.index]
        return Spec(operand.shape, operand.dtype) if isinstance(operand, Tensor) else Spec((), "")

    def new_value(self, spec: Spec) -> Value:
        self.specs.append(spec)
        return Value(len(self.specs) - 1)

    def sole_readers(self) -> dict[Value, Call]:
        """The call that reads each value, for the values that nothing else needs."""
        reads = [(value, call) for call in self.calls for value in call.reads()]
        counts = Counter(value for value, _ in reads)
        counts.update(leaf for leaf in leaves(self.outputs) if isinstance(leaf, Value))
        return {value: call for value, call in reads if counts[value] == 1}

    def once(self, make: Callable[[], T], *recipe: Any) -> T:
        """`make()`, or what an earlier plan made from the same recipe of constants and settings."""
        key = tuple(("tensor", r._key) if isinstance(r, Tensor) else repr(r) for r in recipe)
        made: T | None = self.shared.get(key)
        if made is None:
            made = self.shared[key] = make()
        self.kept.append(made)
        return made


def is_constant(*operands: Any) -> bool:
    return not any(isinstance(operand, Value) for operand in operands)
