"""Joining a module's steps in inference and in training into steps that serve both.

Steps that both modes make are made once. Where such a step, or an output, gets another value in
each mode, it chooses between the two as it runs. So each mode computes exactly what was recorded.
"""

from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

from mindlayers import layers, ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import Node, spec_of
from mindlayers._core.tensor import Tensor
from mindlayers._ir.program import Program, Step, Value
from mindlayers._tree import leaves, map_leaves
from mindlayers.interop._torch.draws import is_training

_NOISE = layers.Dropout, layers.Dropout2d


def outline(value: Any) -> str:
    """A text that is the same for values that could take each other's place."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return leaf.spec
        if isinstance(leaf, Parameter):
            return id(leaf)
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.dtype, hash(leaf.numpy().tobytes())
        return leaf

    return repr(map_leaves(describe, value))


class Merger:
    def __init__(self, inputs: list[Tensor], target_of: Callable[[Any], Any]) -> None:
        self.inputs, self.target_of = inputs, target_of
        self.nodes: list[Node] = []  # every step, whether or not an output needs it
        self._in_inference: dict[int, Tensor] = {}  # by id: what noise gives when it is off
        self._is_training = is_training()
        # By id, the results of noise that only training applies, to a value that only it has.
        self._movable: set[int] = set()

    def merge(self, inference: Program, training: Program) -> Any:
        """Make the calls on the symbolic inputs, and give the outputs."""
        modes = self._modes = _Mode(inference, self.inputs), _Mode(training, self.inputs)
        keys = [[_key(step) for step in mode.steps] for mode in modes]
        matcher = SequenceMatcher(None, keys[0], keys[1], autojunk=False)
        for tag, start, end, other_start, other_end in matcher.get_opcodes():
            steps = modes[0].steps[start:end], modes[1].steps[other_start:other_end]
            if tag == "equal":
                for pair in zip(*steps):
                    self._call(list(zip(modes, pair)))
                continue
            for mode, own in zip(modes, steps):
                for step in own:
                    self._call([(mode, step)])
        return self._chosen(*(mode.resolve(mode.trace.outputs) for mode in modes))

    def _call(self, calls: list[tuple["_Mode", Step]]) -> None:
        given = [mode.resolve((step.args, step.kwargs)) for mode, step in calls]
        args, kwargs = self._chosen(given[0], given[-1])
        mode, step = calls[-1]
        specs = map_leaves(lambda r: r.spec if type(r) is Value else r, step.results)
        self.nodes.append(node := Node(self.target_of(step.target), args, kwargs, specs))
        results = node.outputs()
        for mode, step in calls:
            pairs = zip(leaves(step.results), leaves(results))
            mode.values.update((slot.index, y) for slot, y in pairs if type(slot) is Value)
        if getattr(step.target, "role", None) == "noise" or isinstance(step.target, _NOISE):
            self._in_inference[id(results)] = rest = self._at_rest(args[0])
            shared = map(self._at_rest, self._modes[0].values.values())
            if len(calls) == 1 and not any(rest is value for value in shared):
                self._movable.add(id(results))

    def _at_rest(self, value: Any) -> Any:
        return self._in_inference.get(id(value), value)

    def _chosen(self, inference: Any, training: Any) -> Any:
        """The same containers, whose tensors are those of the mode in which they are used."""
        others = leaves(inference)

        def choose(leaf: Any) -> Any:
            other = next(others)
            if not isinstance(leaf, Tensor) or leaf._data is not None:
                return leaf  # settings, weights and constants are equal where steps match
            if self._at_rest(leaf) is self._at_rest(other):
                return leaf
            if id(leaf) in self._movable and self._choose_before_noise(leaf, other):
                return leaf
            return ops.where(self._is_training, leaf, other)

        return map_leaves(choose, training)

    def _choose_before_noise(self, noisy: Any, other: Any) -> bool:
        """Make the choice ahead of a dropout, so that `keep_dropout` can switch that on alone."""
        node = noisy._origin[0]
        is_later = other._origin is not None and other._origin[0].serial > node.serial
        if is_later or outline(spec_of(noisy)) != outline(spec_of(other)):
            return False
        chosen: Any = self._chosen(other, node.args[0])
        if chosen is not node.args[0]:
            chosen._origin[0].serial = node.serial - 0.5  # steps run in the order of these numbers
        node.args = (chosen, *node.args[1:])
        self._movable.remove(id(noisy))
        self._in_inference[id(noisy)] = self._at_rest(other)
        return True


class _Mode:
    def __init__(self, trace: Program, inputs: list[Tensor]) -> None:
        self.trace, self.steps = trace, trace.steps
        self.values = dict(enumerate(inputs))

    def resolve(self, value: Any) -> Any:
        return map_leaves(lambda x: self.values[x.index] if type(x) is Value else x, value)


def _key(step: Step) -> tuple[int, str]:
    # Attention applies its dropout only in training anyway.
    settings = {name: value for name, value in step.kwargs.items() if name != "dropout_p"}
    return id(step.target), outline((step.args, settings, step.results))
