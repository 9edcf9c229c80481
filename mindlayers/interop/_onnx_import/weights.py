"""Telling weights from constants in a file that keeps no record of which is which."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindlayers.interop._onnx_import import formulas, origins
from mindlayers.interop._onnx_import.flow import MOVES, NESTING, Flow
from mindlayers.interop._onnx_import.model import Known, Node
from mindlayers.interop._onnx_import.uses import Role, Use, gives_angles, uses_of


class Verdict(NamedTuple):
    is_weight: bool
    is_sure: bool


WEIGHT, CONSTANT = Verdict(True, True), Verdict(False, True)
LIKELY_WEIGHT, LIKELY_CONSTANT = Verdict(True, False), Verdict(False, False)


class Judge:
    def __init__(self, flow: Flow, exporter: str) -> None:
        self.flow, self.exporter = flow, exporter
        # Some exporters, such as Paddle's, write every weight as a Constant node.
        self._has_only_literals = flow.literals.issuperset(flow.stored.keys() - flow.aliases)
        self._learned: set[str] = set()  # the values that a weight has gone into

    def decide(self, tensors: dict[str, Known]) -> list[str]:
        """Mark the weights among `tensors`, and give the names of those that could be either."""
        flow, unsure = self.flow, []
        uses = {name: list(uses_of(flow, name, known)) for name, known in tensors.items()}
        users: dict[Node, list[str]] = defaultdict(list)
        for name, found in uses.items():
            for use in found:
                users[use.node].append(name)
        verdicts: dict[str, Verdict] = {}
        for node in flow.nodes:
            # A kernel is decided before its bias, which has fewer axes.
            for name in sorted(users[node], key=lambda name: -tensors[name].ndim):
                if name not in verdicts:
                    verdicts[name] = self._verdict(name, tensors[name], uses[name])
                    tensors[name].is_weight = verdicts[name].is_weight
                    unsure += [name] * (not verdicts[name].is_sure)
                if verdicts[name].is_weight:
                    self._learned.update(node.outputs)
            if node.operator in NESTING or not self._is_raw(node):
                self._learned.update(flow.data.intersection(node.outputs))
        # A module's own tensor that meets no data is given as an output, whatever it is.
        unused = (name for name in tensors if not uses[name])
        return unsure + [name for name in unused if self._is_own(flow.aliases.get(name, name))]

    def _is_raw(self, node: Node) -> bool:
        """Whether a node is part of the preprocessing, which comes before the first weight."""
        return self._learned.isdisjoint(filter(None, (*node.inputs, *node.outputs)))

    def _verdict(self, name: str, known: Known, uses: list[Use]) -> Verdict:
        if not known.array.size:
            return CONSTANT
        verdicts = [self._by_use(known, use) for use in uses]
        verdict = next(
            v for v in (WEIGHT, LIKELY_WEIGHT, LIKELY_CONSTANT, CONSTANT) if v in verdicts
        )
        if self.flow.aliases.get(name, name) not in self.flow.literals:
            return verdict
        if self.exporter == "pytorch":  # it writes every parameter as an initializer
            return CONSTANT
        if self._has_only_literals and origins.is_variable(name):
            return verdict
        is_open = verdict == WEIGHT or self._has_only_literals
        return verdict if is_open and not formulas.is_uniform(known.array) else CONSTANT

    def _by_use(self, known: Known, use: Use) -> Verdict:
        name, values, (role, node) = known.name, known.array, use
        is_state = self._is_state(name)
        if role is Role.SETTING or (origins.is_literal(name) and role is not Role.FILTER):
            return CONSTANT
        if role is Role.STATISTIC and self._is_raw(node):
            return CONSTANT
        if formulas.is_uniform(values) and origins.is_made_up(name) and not is_state:
            is_trained_bias = (
                role is Role.BIAS and values.ndim and values.size == 1 and values.any()
            )
            return WEIGHT if is_trained_bias else CONSTANT
        if role is Role.FILTER:
            return self._filter(known, node)
        if role is Role.BIAS and (values.ndim or origins.is_variable(name)):
            is_filling = self._is_raw(node) and not values.any()
            if is_filling or np.isinf(values).any():
                return CONSTANT
            return LIKELY_WEIGHT if self._is_own(name) and values.any() else WEIGHT
        if formulas.hides_scores(values):
            return CONSTANT
        if formulas.is_mask(values) and node.operator not in ("GRU", "LSTM", "RNN"):
            return CONSTANT
        if role is Role.PART:
            return WEIGHT
        if not formulas.is_uniform(values) and formulas.follows_a_formula(values, False):
            is_table = values.squeeze().ndim > 1
            return CONSTANT if is_table or not self._is_declared(name) else LIKELY_CONSTANT
        if origins.is_variable(name) or origins.is_from_batch_norm(name + node.label):
            return WEIGHT
        return self._term(known, use)

    def _is_state(self, name: str) -> bool:
        """Whether a tensor is, or was folded from, a parameter or a buffer of a PyTorch module."""
        is_folded = name.startswith("onnx::")
        return self.exporter == "pytorch" and (is_folded or not origins.is_made_up(name))

    def _is_own(self, name: str) -> bool:
        """Whether it has a name that PyTorch's layers do not give, so that it may be a buffer."""
        is_standard = re.search(r"(weight|bias)[^.]*$|parametrizations\.", name)
        return self.exporter == "pytorch" and not origins.is_made_up(name) and not is_standard

    def _is_in_own_code(self, node: Node) -> bool:
        """Whether a product shares its module with other work, which that of a Linear does not."""
        return "/" in node.label and any(
            other.operator not in (*MOVES, "Constant", "MatMul") or other.scope != node.scope
            for other in self.flow.nodes
            if node.scope in ("", other.scope) or other.scope.startswith(f"{node.scope}.")
        )

    def _is_declared(self, name: str) -> bool:
        return origins.is_variable(name) or self._is_state(name)

    def _filter(self, known: Known, node: Node) -> Verdict:
        name, biases = known.name, self._biases(node)
        # A folded convolution may be a fixed filter with the bias of a batch norm.
        if not name.startswith("onnx::Conv") and not all(map(formulas.is_plain, biases)):
            return LIKELY_WEIGHT if self._is_own(name) else WEIGHT
        # PyTorch's own layers call their matrices "weight", and have no such buffers.
        is_layers = "weight" in name.rpartition(".")[2] or (name.startswith("onnx::") and biases)
        if formulas.follows_a_formula(known.array, node.operator.startswith("Conv")):
            return LIKELY_CONSTANT if is_layers or origins.is_variable(name) else CONSTANT
        if not is_layers and gives_angles(self.flow, node):
            return LIKELY_CONSTANT  # frequencies, which are seldom learned
        # A module's own matrix is as often a fixed projection, filter or adjacency matrix.
        is_turned = name.startswith("onnx::MatMul") and not biases  # which has cost it its name
        is_own = self._is_own(name) or (is_turned and self._is_in_own_code(node))
        return LIKELY_WEIGHT if is_own else WEIGHT

    def _biases(self, product: Node) -> list[NDArray[Any]]:
        flow = self.flow
        sums = [node for node, _ in flow.reads[product.outputs[0]] if node.operator == "Add"]
        names = [product.input(2), *(name for node in sums for name in node.inputs)]
        found = [flow.stored[name].array for name in names if name in flow.stored]
        return [bias for bias in found if bias.ndim and bias.squeeze().ndim < 2]

    def _term(self, known: Known, use: Use) -> Verdict:
        """A factor or a summand that is no evident part of a layer."""
        name, values, (role, node) = known.name, known.array, use
        is_raw, is_single = self._is_raw(node), values.size == 1
        if self.exporter == "skl2onnx" or (self.exporter == "tf2onnx" and (is_raw or is_single)):
            return CONSTANT  # their learned terms are biases or variables, which are settled by now
        if role is Role.TABLE:
            may_be_waves = self._is_state(name) and 0.9 < abs(values).max() <= 1
            may_be_waves &= not formulas.is_uniform(values)
            return LIKELY_CONSTANT if may_be_waves or formulas.has_repeats(values) else WEIGHT
        if role is Role.NUMBER or (is_raw and (is_single or origins.is_made_up(name))):
            return LIKELY_CONSTANT if self._is_state(name) else CONSTANT
        return LIKELY_CONSTANT if role is Role.STATISTIC else LIKELY_WEIGHT
