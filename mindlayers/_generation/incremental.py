"""Rewrites the program of a whole sequence into one that computes only its new positions.

A value that follows from the tokens is computed for the new positions alone. Where an op needs it
whole, as attention needs its keys, those rows are written to a buffer that holds the earlier ones.
A value that follows only from the length, such as a table of rotations, is computed for the
length of the buffers, and its rows are looked up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mindlayers.ops  # noqa: F401 (importing it declares the ops)
from mindlayers._compile.matching import is_pure, spec_of_operand
from mindlayers._compile.write_cache import write_cache
from mindlayers._core.op import OPS, Op
from mindlayers._generation.positions import (
    COUNT,
    LENGTH,
    Uncacheable,
    has_length,
    operand_axes,
    position_axes,
    shortened,
)
from mindlayers._ir.dims import Dim, Shape
from mindlayers._ir.program import Program, Spec, Step, Value, value_maker
from mindlayers._tree import map_leaves

_WHOLE = (None, None, None)
_STATE_INPUTS = {"rnn": (2,), "gru": (2,), "lstm": (2, 9)}


class Buffer(NamedTuple):
    value: Value
    axis: int  # of the positions


class State(NamedTuple):
    """What a recurrent layer carries from one call to the next."""

    value: Value
    first: Any
    next: Value


class Witness(NamedTuple):
    """An attention mask or weights, checked at each call so that no position sees a later one."""

    value: Value
    queries: int  # the axis of the new positions
    keys: int
    is_added: bool = False  # whether it is added to scores. Otherwise zero or false hides a key


def _shape(operand: Any) -> Shape:
    shape = spec_of_operand(operand).shape
    if shape is None:
        raise Uncacheable("a shape depends on values")
    return shape


def _identity(step: Step) -> Any:
    """What two steps share if they compute the same."""

    def plain(leaf: Any) -> Any:
        is_plain = leaf is None or type(leaf) in (Value, Dim, bool, int, float, str)
        return leaf if is_plain else {"object": id(leaf)}

    return step.target, repr(map_leaves(plain, (step.args, step.kwargs))), step.dtype


def _without_repeats(program: Program) -> Program:
    """Compute once what each layer works out for itself, such as a mask or a table of rotations."""
    firsts: dict[Any, Step] = {}
    same: dict[Value, Value] = {}

    def substitute(leaf: Any) -> Any:
        return same.get(leaf, leaf) if type(leaf) is Value else leaf

    for step in program.steps:
        args, kwargs = map_leaves(substitute, (step.args, step.kwargs))
        step = step._replace(args=args, kwargs=kwargs)
        first = firsts.setdefault(_identity(step) if is_pure(step) else len(firsts), step)
        same.update(zip(step.writes, first.writes))
    return Program(program.inputs, tuple(firsts.values()), substitute(program.outputs))


class Incremental:
    """The old steps and the new ones in one list. Only those that lead to `logits` are needed."""

    def __init__(self, program: Program, ids: Value) -> None:
        program = _without_repeats(program)
        self.steps = list(program.steps)
        self.buffers: list[Buffer] = []
        self.states: list[State] = []
        self.witnesses: dict[Witness, None] = {}
        self._new_value = value_maker(program)
        self._makers = {value: step for step in program.steps for value in step.writes}
        self._emitted: dict[Any, Any] = {}
        self._rewritten: dict[Value, tuple[Step, Value, int]] = {}  # how a value's rows were made
        self._cached: dict[Value, Value] = {}
        self.ids = self._new_value(Spec(shortened(_shape(ids), 1, COUNT), ids.spec.dtype))
        self.positions = self._new_value(Spec((COUNT,), "int64"))
        self._rows: dict[tuple[Value, int], Value] = {(ids, 1): self.ids}
        self._from_tokens = {ids}
        for step in program.steps:
            if not self._from_tokens.isdisjoint(step.reads):
                self._from_tokens.update(step.writes)
                for value in step.writes:  # in order, so that the recursion stays shallow
                    if len(axes := position_axes(value.spec.shape)) == 1:
                        self.rows(value, axes[0])
        self.logits = self._last_row(program.outputs)

    def _follows_tokens(self, operand: Any) -> bool:
        return type(operand) is Value and operand in self._from_tokens

    def rows(self, value: Value, axis: int) -> Value:
        """The value at the new positions along an axis."""
        if (value, axis) not in self._rows:
            step, shape = self._makers[value], _shape(value)
            follows_tokens = value in self._from_tokens
            is_square = len(position_axes(shape)) > 1  # too large to be worth a table
            axes = operand_axes(step, shape, axis) if follows_tokens or is_square else None
            if axes is not None:
                self._rewrite(step, value, axis, axes)
            elif follows_tokens or shape[axis] != LENGTH:
                raise Uncacheable(f"{step.target.name} may mix positions")
            else:
                self._rows[value, axis] = self._call("take", value, self.positions, axis=axis)
        return self._rows[value, axis]

    def whole(self, operand: Any) -> Any:
        """The operand at all positions so far. Later ones hold zeros, if it follows from tokens."""
        if not self._follows_tokens(operand):
            return operand
        if operand not in self._cached:
            axes = position_axes(shape := _shape(operand))
            if len(axes) != 1 or shape[axes[0]] != LENGTH:
                raise Uncacheable(
                    "a value that sums up the whole sequence is used at each position"
                )
            self.buffers.append(buffer := Buffer(self._new_value(operand.spec), axes[0]))
            rows = self.rows(operand, buffer.axis)
            self._cached[operand] = self._call(
                write_cache, buffer.value, rows, self.positions, axis=buffer.axis
            )
        return self._cached[operand]

    def _rewrite(self, step: Step, value: Value, axis: int, axes: Sequence[int | None]) -> None:
        name = step.target.name
        if name == "attention":
            self._rows[value, axis] = self._attention(step, axes[3])
            return
        args = [self.whole(x) if a is None else self.rows(x, a) for x, a in zip(step.args, axes)]
        if name in ("tril", "triu"):
            self._rows[value, axis] = self._triangle(step, args[0], axis)
            return
        if name == "masked_softmax" and step.kwargs["is_causal"]:
            if axis != len(_shape(value)) - 2:
                raise Uncacheable("a causal softmax has its positions on another axis")
            args[1] = self._causal(args[1], _shape(value)[-1])
            step = step._replace(kwargs={"is_causal": False})
        places = _STATE_INPUTS.get(name, ())
        for place, last in zip(places, step.writes[1:]):
            args[place] = self._new_value(last.spec)
        results = self._copy(step, args, axis, COUNT)
        self._rows.update(((old, axis), new) for old, new in zip(step.writes, results))
        for place, last in zip(places, results[1:]):
            first = step.args[place]
            if first is None:
                settings: dict[str, Any] = {"shape": last.spec.shape, "dtype": last.spec.dtype}
                first = self._call("full", 0.0, computes_in=last.spec.dtype, **settings)
            elif spec_of_operand(first).dtype != last.spec.dtype or self._follows_tokens(first):
                raise Uncacheable("a recurrent layer starts from a state that cannot be kept")
            self.states.append(State(args[place], first, last))
        if not self._note_sums(step, args, results[0], axes) and not places:
            self._rewritten[value] = step, results[0], axis

    def _note_sums(
        self, step: Step, args: list[Any], result: Value, axes: Sequence[int | None]
    ) -> bool:
        """If the step sums over positions, have the weights of that sum checked at each call."""
        name, shapes = step.target.name, [spec_of_operand(x).shape or () for x in args]
        if name in ("softmax", "masked_softmax"):
            weights, keys = result, step.kwargs.get("axis", -1) % len(_shape(result))
            if not has_length(_shape(result)[keys]):
                return False
        elif name == "matmul" and has_length(shapes[0][-1]):
            place = 0 if axes[0] is not None else 1
            weights, keys = args[place], len(shapes[place]) - 1 - place
        elif name == "einsum":
            inputs, _, output = step.kwargs["equation"].replace(" ", "").partition("->")
            summed = [
                (letter, place, term.index(letter))
                for place, term in enumerate(inputs.split(","))
                for letter, size in zip(term, shapes[place])
                if letter not in output and has_length(size)
            ]
            if not summed:
                return False
            _, place, keys = max(summed, key=lambda found: axes[found[1]] is not None)
            weights = args[place]
            if len({letter for letter, _, _ in summed}) > 1:
                raise Uncacheable("einsum sums over two axes of positions")
        else:
            return False
        self._witness(weights, keys, is_added=False)
        return True

    def _witness(self, weights: Any, keys: int, is_added: bool) -> None:
        shape = spec_of_operand(weights).shape or ()
        queries = [axis for axis, size in enumerate(shape) if size == COUNT]
        if len(queries) != 1 or shape[keys] != LENGTH:
            raise Uncacheable("every position reads the later ones too")
        self.witnesses[Witness(weights, queries[0], keys % len(shape), is_added)] = None

    def _attention(self, step: Step, mask_axis: int | None) -> Value:
        query, key, value, mask = step.args
        shape, keys = _shape(query), _shape(key)[-2]
        query = self.rows(query, len(shape) - 2)
        mask = self.whole(mask) if mask_axis is None else self.rows(mask, mask_axis)
        if step.kwargs["is_causal"]:
            mask = self._causal(mask, keys)
        if has_length(keys):
            self._witness(mask, -1, is_added=spec_of_operand(mask).dtype != "bool")
        settings = {**step.kwargs, "is_causal": False, "computes_in": step.dtype}
        (shared_key, group), (shared_value, other) = self._unrepeated(key), self._unrepeated(value)
        if group == 1 or group != other or mask is None:
            return self._call(
                "attention", query, self.whole(key), self.whole(value), mask, **settings
            )
        # The heads that share their keys become further rows of one head, so nothing is repeated.
        folded = shape[0], shape[1] // group, group * COUNT
        sizes = (1,) * (4 - len(_shape(mask))) + _shape(mask)
        if sizes[1] != 1:
            mask = self._call("broadcast_to", mask, shape=(*sizes[:2], COUNT, sizes[3]))
            mask = self._call("reshape", mask, shape=(sizes[0], *folded[1:], sizes[3]))
        elif sizes[2] != 1:
            mask = self._call("tile", mask, reps=(group, 1))
        query = self._call("reshape", query, shape=(*folded, shape[3]))
        key, value = self.whole(shared_key), self.whole(shared_value)
        mixed = self._call("attention", query, key, value, mask, **settings)
        return self._call("reshape", mixed, shape=(*shape[:2], COUNT, _shape(value)[3]))

    def _unrepeated(self, heads: Any) -> tuple[Any, int]:
        """Keys or values before each head was repeated, and the number of repeats."""
        step = self._makers.get(heads) if type(heads) is Value else None
        if step and step.target.name == "repeat" and len(_shape(heads)) == 4:
            repeats, axis = step.kwargs["repeats"], step.kwargs["axis"]
            if type(repeats) is int and axis in (1, -3):
                return step.args[0], repeats
        return heads, 1

    def _ordered(self, comparison: str, keys: Any, offset: int = 0) -> Value:
        """A matrix that compares each key's position with each new position, plus an offset."""
        settings = {"start": -offset, "stop": keys - offset, "step": 1, "dtype": "int64"}
        columns = self._call("arange", computes_in="float32", **settings)
        return self._call(comparison, columns, self._call("expand_dims", self.positions, axis=1))

    def _causal(self, mask: Any, keys: Any) -> Value:
        seen = self._ordered("less_equal", keys)
        if mask is None:
            return seen
        if (dtype := spec_of_operand(mask).dtype) == "bool":
            return self._call("logical_and", seen, mask)
        return self._call("where", seen, mask, -math.inf, computes_in=dtype)

    def _triangle(self, step: Step, rows: Value, axis: int) -> Value:
        if axis != len(_shape(rows)) - 2 or _shape(rows)[axis] != COUNT:
            raise Uncacheable(f"{step.target.name} has its positions on another axis")
        comparison = "less_equal" if step.target.name == "tril" else "greater_equal"
        kept = self._ordered(comparison, _shape(rows)[-1], step.kwargs["diagonal"])
        return self._call("where", kept, rows, False, computes_in=step.dtype)

    def _last_row(self, logits: Any) -> Value:
        """The logits of the last position. The steps at the end run for that position alone."""
        if logits not in self._from_tokens or _shape(logits)[1:2] != (LENGTH,):
            raise Uncacheable("the model does not score each position")
        chain, cut = [(logits, 1)], 0
        while (made := self._rewritten.get(chain[-1][0])) is not None:
            step = made[0]
            read = [x for x in step.reads if position_axes(x.spec.shape)]
            if len(set(read)) != 1 or len(axes := position_axes(_shape(read[0]))) != 1:
                break
            if type(step.results) is not Value:
                break
            chain.append((read[0], axes[0]))
            cut = len(chain) - 1 if _shape(read[0])[axes[0]] == LENGTH else cut
        value, axis = chain[cut]
        rows = self.rows(value, axis)
        key = (*(_WHOLE,) * axis, (COUNT - 1, None, None))
        last = self._call("slice", rows, key=key, result=shortened(_shape(value), axis, 1))
        for later, axis in reversed(chain[:cut]):
            step = self._rewritten[later][0]
            args = [last if type(x) is Value and x == value else x for x in step.args]
            value, [last] = later, self._copy(step, args, axis, 1)
        return last

    def _copy(self, step: Step, args: Sequence[Any], axis: int, length: Any) -> list[Value]:
        """Add the step again, with other operands and `length` positions along an axis."""

        def spec_of(value: Value) -> Spec:
            shape = _shape(value)
            is_cut = axis < len(shape) and has_length(shape[axis])
            return Spec(shortened(shape, axis, length), value.spec.dtype) if is_cut else value.spec

        specs, settings = map_leaves(spec_of, step.results), dict(step.kwargs)
        if "shape" in settings:
            settings["shape"] = specs.shape
        if "key" in settings:  # the rule has seen that it keeps every position
            settings["key"] = tuple(
                _WHOLE if type(item) is tuple and has_length(*item) else item
                for item in settings["key"]
            )
        return self._emit(step._replace(args=tuple(args), kwargs=settings, results=specs))

    def _call(
        self,
        op: str | Op,
        *args: Any,
        computes_in: str | None = None,
        result: Shape | None = None,
        **settings: Any,
    ) -> Value:
        """Add a step. By default it computes in the type of its first operand."""
        op = OPS[op] if isinstance(op, str) else op
        dtype, settings = computes_in or spec_of_operand(args[0]).dtype, op.defaults | settings
        shapes = [None if x is None else _shape(x) for x in args]
        shape: Any = result or op.shape(*shapes, **settings)
        spec = Spec(shape, str(op.result_dtypes(dtype, settings)))
        return self._emit(Step(op, args, settings, spec, dtype))[0]

    def _emit(self, step: Step) -> list[Value]:
        """Add a step whose results are still specs, unless an equal one has been added."""
        if (key := _identity(step)) not in self._emitted:
            self.steps.append(
                step := step._replace(results=map_leaves(self._new_value, step.results))
            )
            self._emitted[key] = step.writes
        found: list[Value] = self._emitted[key]
        return found
