"""Declares ops and dispatches their calls. Every computation on tensors passes through here.

A call is differentiated if a tape is open, recorded if an operand is symbolic, and otherwise
computed at once.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._context import scope
from mindlayers._core import eager, recording
from mindlayers._core.facts import Facts, Pullback, TapedCall
from mindlayers._core.lineage import has_random
from mindlayers._core.narrowing import dtype_in_narrow_layer
from mindlayers._core.op_settings import checked_settings
from mindlayers._core.operands import as_operand, common_dtype, shape_of, write_out
from mindlayers._core.parameter import Parameter
from mindlayers._core.sharing import unborrowed
from mindlayers._core.symbolic import is_symbolic
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, HALVES, RESIDUAL
from mindlayers._errors import InputError, MindLayersError
from mindlayers._ir.dims import known
from mindlayers._tree import leaves, map_leaves
from mindlayers.compat.reference.rounding import convert

OPS: dict[str, Op] = {}  # the ops that files may name


class Op(Facts):
    """An op that can be called on tensors, arrays and numbers. `Facts` lists what it declares."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.is_private:
            assert self.name not in OPS, f"two ops are named {self.name}"
            OPS[self.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _op_named, (self.name,)

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Declare the gradient rule `(result, *inputs, **settings)`, which is written with ops.

        The rule runs with the forward pass. It gives a list with a function `g -> gradient`, or
        None, for each input, or else one `Pullback` for all. What those functions name stays in
        memory until the backward pass has used it. A gradient may be left broadcast.
        """

        def bind(call: TapedCall) -> Pullback:
            given = rule(call.result, *call.operands, **call.settings)
            if callable(given):
                pullback: Pullback = given
                return pullback
            return partial(_each, [f if kept else None for f, kept in zip(given, call.followed)])

        self.gradient_rule = bind
        return rule

    def definition(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Declare the op in terms of other ops, as `(*inputs, **settings)`.

        Nested tapes run this in place of an op whose backward kernel cannot be differentiated.
        It may give `NotImplemented`, which runs the op itself.
        """
        self.in_other_ops = function
        return function

    @cached_property
    def saving(self) -> Op:
        """The form that runs under a tape. It gives the residual as one more result."""

        def function(k: Any, /, *arrays: Any, **settings: Any) -> Any:
            found, residual = self.function(k, *arrays, **settings)
            return (*found, residual) if isinstance(found, tuple) else (found, residual)

        def with_residual(facts: Any, last: Any) -> Any:
            return [*facts, last] if isinstance(facts, list) else [facts, last]

        function.__name__ = f"{self.name}_saving"
        saving = dataclasses.replace(
            self,
            function=function,
            shape=lambda *shapes, **settings: with_residual(self.shape(*shapes, **settings), ()),
            result=lambda dtype, /, **s: with_residual(self.result_dtypes(dtype, s), RESIDUAL),
            batch=None,
            has_residual=False,
            is_private=True,
            is_taped=True,
        )
        saving.name, saving.gradient_rule = self.name, self.gradient_rule
        return saving

    def __call__(self, *inputs: Any, out: Any = None, **settings: Any) -> Tensor:
        """Run on tensors, arrays and numbers, or record the call if anything is symbolic."""
        result: Tensor = self.apply(inputs, settings, out)
        return result

    def several(self, *inputs: Any, **settings: Any) -> tuple[Tensor, ...]:
        """The same call, typed for an op with several results."""
        results: tuple[Tensor, ...] = self.apply(inputs, settings)
        return results

    def apply(self, inputs: Sequence[Any], settings: dict[str, Any], out: Any = None) -> Any:
        try:
            operands = [as_operand(value) for value in inputs]
            if (dtype := scope.rule_dtype.get()) is not None:
                return self._call_in_rule(operands, settings, dtype)
            result = self._call(operands, settings)
            if (padding := scope.padding.get()) is not None and padding.sizes:
                padding.follow(self.name, operands, result)
            return result if out is None else write_out(result, out)
        except MindLayersError as error:
            error._op = error._op or self.name
            raise

    def _call(self, operands: list[Any], settings: dict[str, Any]) -> Any:
        for position, operand in enumerate(operands):
            if operand is None and position not in self.optional_inputs:
                raise InputError("expected an array or a number, found None")
        settings, free = self._checked(settings)
        tape, tracer = scope.tape.get(), scope.tracer.get()
        # A graph under construction has no mode yet, so it records noise and updates for later.
        has_mode = (self.role in ("noise", "update") or self.dropout_rate) and (
            tracer or not any(map(is_symbolic, operands))
        )
        if has_mode and not scope.is_training():
            if not self._keeps_dropout(settings):
                if self.role != "pure":
                    return operands[0] if self.role == "noise" else None
            elif self.in_other_ops is not None and self.role == "pure":
                self.shape(*map(shape_of, operands), **settings)  # so bad input gets its own error
                return self.in_other_ops(*operands, **settings)  # plans must see that it draws
        dtype = self._dtype_for(operands)
        if tape is not None:
            return tape._apply(self, operands, settings, dtype, free)
        if tracer is None and not free and (deferral := scope.deferral.get()) is not None:
            deferred = deferral.collect(self, operands, settings, dtype)
            if deferred is not None:
                return deferred
        return self.evaluate(operands, settings, dtype, free)

    def _keeps_dropout(self, settings: dict[str, Any]) -> bool:
        """Whether this call drops values outside training.

        A rate of 1 never does, as imported models use it to find out whether they are training.
        """
        rate = settings[self.dropout_rate] if self.dropout_rate and scope.keeps_dropout.get() else 0
        return rate not in (0, 1)

    def _call_in_rule(self, operands: list[Any], settings: dict[str, Any], dtype: str) -> Any:
        """Make a call for a gradient rule or a definition, in which all floats have one type."""
        settings, free = self._checked(settings)
        if not self.is_private:
            natural = common_dtype(operands, self.exact, self.domain)
            dtype = dtype if natural in FLOATS else natural
        return self.call_as(dtype, operands, settings, free)

    def call_as(
        self, dtype: str, operands: list[Any], settings: dict[str, Any], free: bool = False
    ) -> Any:
        """Make a call that needs no checks, and compute it in `dtype`."""
        if (tape := scope.tape.get()) is not None:
            return tape._apply(self, operands, settings, dtype, free)
        if scope.tracer.get() is not None:
            return self.evaluate(operands, settings, dtype, free)
        return eager.run_kernel(self, operands, settings, dtype, current_backend())

    def evaluate(
        self, operands: list[Any], settings: dict[str, Any], dtype: str, free: bool = False
    ) -> Any:
        """Record the call or compute it, whatever tape is open. `free` marks symbolic settings."""
        tracer = scope.tracer.get()
        symbolic, depth = recording.ancestry(operands, tracer)
        if tracer is not None:
            if tracer.inline and self.from_shapes is not None:
                shapes = list(map(shape_of, operands))
                if all(shape is not None and known(*shape) for shape in shapes):
                    return self.from_shapes(*shapes)
            free = free or (self.is_private and any(map(is_symbolic, leaves(settings))))
            symbolic = symbolic or bool(depth) or self.role != "pure"
        if symbolic or free:
            return recording.record(self, operands, settings, dtype)
        if self.role == "update":
            scope.tape.get()._postpone(self, list(map(unborrowed, operands)), settings, dtype)
            return None
        result = eager.compute(self, operands, settings, dtype)
        if self.role == "random":  # a graph that uses these values has to draw its own
            depth = 1
        if scope.running.get() is None:
            map_leaves(unborrowed, result)
            if depth and scope.tape.get() is None:
                recording.remember(self, operands, settings, dtype, result, depth)
        return result

    def update(self, operands: list[Any], settings: dict[str, Any], dtype: str) -> None:
        """Compute an op whose role is "update", and give the result to its first operand."""
        target = operands[0]
        if not target._frozen:
            new = self.updated(operands, settings, dtype)
            target._replace(current_backend().unless_faulted(new, target._readable()), target.dtype)

    def updated(self, operands: list[Any], settings: dict[str, Any], dtype: str) -> Any:
        """The array that `update` would give to the first operand."""
        new, stored = eager.compute(self, operands, settings, dtype)._data, operands[0].dtype
        with np.errstate(all="ignore"):
            return convert(current_backend().contexts[stored, False], new, stored)

    def _dtype_for(self, operands: list[Any]) -> str:
        """The type in which this call computes."""
        dtype = common_dtype(operands, self.exact, self.domain)
        running = scope.running.get()
        if running is None:
            return dtype
        if running.custom:
            for operand in operands:
                if isinstance(operand, Parameter):
                    operand._note_use()
                elif isinstance(operand, Tensor) and _is_drawn(operand):
                    for call in running.custom:
                        call.note_draw(operand)
        if running.compute is None or running.compute not in HALVES:
            return dtype
        chosen = dtype_in_narrow_layer(self, operands, dtype, running.compute)
        running.narrowing.spared |= chosen != dtype and chosen == "float32"
        return chosen

    def _checked(self, given: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """Every setting, validated, and whether any is symbolic."""
        if not self.setting_types:
            return given, False
        return checked_settings(self.setting_types, self.defaults, given)


def op(**facts: Any) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op from its kernel. The keywords are the fields of `Facts`."""
    return lambda function: Op(function, **facts)


def _op_named(name: str) -> Op:
    return OPS[name]


def _each(functions: list[Any], g: Any, needs: Sequence[bool]) -> list[Tensor | None]:
    return [f(g) if need and f is not None else None for f, need in zip(functions, needs)]


def _is_drawn(tensor: Tensor) -> bool:
    return not tensor._is_deferred and has_random(tensor._lineage)
