"""Undoing what exporters do to ties: they merge equal tensors, and copy a weight to reshape it."""

from collections import defaultdict
from typing import Any

import numpy as np

from mindlayers.interop._onnx_import import formulas, origins
from mindlayers.interop._onnx_import.flow import Flow, Read
from mindlayers.interop._onnx_import.model import Known

_SAMPLE = 16


def tie(flow: Flow, name: str, original: str) -> bool:
    """Make the readers of `name` read `original`, if that has the same values in some layout."""
    copy, source = flow.stored[name].array, flow.stored[original].array
    turned = _is_transposed(copy, source)
    if turned is None:
        return False
    for read in list(flow.reads[name]):
        value = flow.add(read.node, "Transpose", original) if turned else original
        if copy.shape != (source.T if turned else source).shape:
            value = flow.add(read.node, "Reshape", value, copy.shape)
        flow.redirect(read, value)
    return True


def _is_transposed(copy: Any, source: Any) -> bool | None:
    """Whether `copy` is `source` transposed, or False if untransposed. None if it is neither."""
    if copy.size == source.size and copy.dtype == source.dtype:
        for turned in (True, False) if source.shape == copy.shape[::-1] else (False, True):
            # A vector or a symmetric matrix fits both ways, and only a matrix needs turning.
            turned &= source.ndim > 1 and not (source.shape == copy.shape and _equal(copy, source))
            if _equal(copy, source.T if turned else source):
                return turned
    return None


def _equal(first: Any, second: Any) -> bool:
    return bool(np.array_equal(first.reshape(second.shape), second))


def overlap(first: Known, second: Known) -> bool:
    """Whether two tensors have so many values in common that they are parts of one."""
    small, large = sorted((first.array, second.array), key=np.size)
    if small.itemsize < 4 or formulas.is_plain(small):
        return False
    return bool(np.isin(small.flat[:: small.size // _SAMPLE + 1], large).mean() > 0.25)


class Ties:
    """Works out which weights are tied. `answer` is the user's `tied`, for the doubtful cases."""

    def __init__(self, flow: Flow, exporter: str, answer: bool | None) -> None:
        self.flow, self.exporter, self.answer = flow, exporter, answer
        self.unsure: dict[str, bool] = {}  # for each tensor in doubt, whether it is now shared
        # Parameters with equal random values under two names come from a copied module.
        self._copied = {
            name.rpartition(".")[0]
            for alias, source in flow.aliases.items()
            if not origins.is_made_up(alias) and not formulas.is_plain(flow.stored[alias].array)
            for name in (alias, source)
        }

    def follow_aliases(self) -> None:
        """Tie each Identity of a weight to it, except in PyTorch's files, where it is a copy."""
        if self.exporter != "pytorch":
            for alias, source in self.flow.aliases.items():
                if not formulas.is_plain(self.flow.stored[alias].array):
                    tie(self.flow, alias, source)

    def part_merged(self) -> None:
        """Give each layer its own copy of the zeros and ones that several layers start with."""
        flow, merges = self.flow, self.exporter == "tf2onnx"
        if self.exporter == "pytorch" and flow.aliases:
            return  # the file names all that was merged, so what it shares is tied
        for name, known in list(flow.stored.items()):
            if not known.is_weight or len(flow.reads[name]) < 2:
                continue
            layers: dict[Any, list[Read]] = defaultdict(list)
            for read in flow.reads[name]:
                is_unnamed = not read.node.scope and (merges or self.exporter == "pytorch")
                layers[read.node if is_unnamed else read.node.scope].append(read)
            if len(layers) < 2 or not formulas.is_plain(known.array):
                continue
            if merges or not self._asked(name, False):
                for reads in list(layers.values())[1:]:
                    own = flow.store(known.like(known.array, name=""))
                    for read in reads:
                        flow.redirect(read, own)

    def join_copies(self) -> None:
        """Tie each tensor that an exporter folded from a weight to that weight again."""
        flow = self.flow
        weights = [name for name, known in flow.stored.items() if known.is_weight]
        earlier: dict[Any, list[str]] = defaultdict(list)
        for name in sorted(weights, key=origins.is_made_up):
            if not flow.reads[name]:
                continue
            known = flow.stored[name]
            # Reshaping and transposing leave the first and the last value where they are.
            twins = earlier[known.array.size, known.array.flat[0], known.array.flat[-1]]
            nearest = sorted(twins, key=lambda twin: self._scope(twin) != self._scope(name))
            if not origins.is_made_up(known.name) or not any(self._join(name, t) for t in nearest):
                twins.append(name)

    def lost(self) -> list[str]:
        """The folded weights that cannot be tied again: masked ones, and slices of another."""
        flow, lost = self.flow, []
        by_start: dict[Any, str] = {}
        for name, known in sorted(flow.stored.items(), key=lambda item: -item[1].array.size):
            if not known.is_weight or not flow.reads[name] or formulas.is_plain(known.array):
                continue
            whole = flow.stored[by_start.setdefault(known.array.flat[0], name)]
            is_slice = whole.array.size > known.array.size and overlap(whole, known)
            is_masked = known.ndim > 1 and formulas.share_of_zeros(known.array) > 0.2
            lost += [name] * (name.startswith("onnx::") and (is_slice or is_masked))
        return lost

    def _join(self, name: str, twin: str) -> bool:
        flow, known = self.flow, self.flow.stored[name]
        (node, position), (other, place) = flow.reads[name][0], flow.reads[twin][0]
        if formulas.is_plain(known.array):
            again = (node.scope, node.operator, position) == (other.scope, other.operator, place)
            return again and node.repeat != other.repeat and tie(flow, name, twin)
        turned = _is_transposed(known.array, flow.stored[twin].array)
        if turned is None:
            return False
        if not node.scope or node.scope != other.scope:
            if self.answer is False or node.scope in self._copied:
                return False
            # Copying a module keeps the layout, and makes all its other parameters equal too.
            may_be_copied = not turned and not self._has_own_values(node.scope)
            if may_be_copied and (self._copied or not self._asked(name, True)):
                return False
        return tie(flow, name, twin)

    def _scope(self, name: str) -> str:
        return self.flow.reads[name][0].node.scope

    def _has_own_values(self, scope: str) -> bool:
        return any(
            name.rpartition(".")[0] == scope != "" and not formulas.is_plain(known.array)
            for name, known in self.flow.stored.items()
        )

    def _asked(self, name: str, likely: bool) -> bool:
        if self.answer is None:
            self.unsure[name] = likely
        return likely if self.answer is None else self.answer


def collapse_repeats(flow: Flow, name: str) -> Known:
    """Store once what an exporter repeated along an axis, as it does a class token in a batch."""
    known = flow.stored[name]
    shape, is_uniform = known.shape, formulas.is_uniform(known.array)
    for axis in range(min(known.ndim - 1, 1) if is_uniform else known.ndim):
        first = known.array.take([0], axis)
        if (known.array == first).all():
            known.array = first
    if known.shape != shape:
        for read in list(flow.reads[name]):
            flow.redirect(read, flow.add(read.node, "Expand", name, shape))
    return known
