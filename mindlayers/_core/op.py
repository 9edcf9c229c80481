"""Ops: the unit that owns a shape rule and a gradient. Every tensor computation passes here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import repeat
from typing import Any, Literal, get_args, get_type_hints

import numpy as np

from mindlayers._backends import Backend, IndexRange, current_backend
from mindlayers._core import scope
from mindlayers._core.lineage import descent_from, has_weights
from mindlayers._core.narrowing import dtype_in_narrow_layer
from mindlayers._core.op_settings import checked_settings
from mindlayers._core.operands import Domain, as_operand, common_dtype, write_out
from mindlayers._core.parameter import Parameter
from mindlayers._core.sharing import note_views, unborrowed
from mindlayers._core.symbolic import LARGE_CONSTANT, Node, Tracer, held, is_symbolic, spec_of
from mindlayers._core.tape import Backward, Record, Slot, Tape
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import COMPLEXES, HALVES, IN_MEMORY, INEXACT, INTEGERS, Array
from mindlayers._errors import InputError, MindLayersError, TraceError
from mindlayers._ir.dims import Dim, Shape, known
from mindlayers._ir.program import Spec
from mindlayers._tree import leaves, map_leaves
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.rounding import convert
from mindlayers.serialization.fields import FieldType, field_type

OPS: dict[str, Op] = {}

# The most ops that are tracked from a parameter, as in `weight.T`. A graph that uses such a value
# repeats those ops, and so trains the weight. The limit keeps a long loop from holding its history.
_DEEPEST_REMEMBERED = 8


@dataclass(eq=False, repr=False)
class Op:
    """A function `(k, *arrays, **settings)` that gives `(result, backward)`, and its rules.

    `result` is an array, or a tuple of them. `backward` is None where there is no gradient; or a
    list with a function `g -> gradient`, or None, for each input; or one function
    `(g, needs) -> gradients`. `g` is a tuple where `result` is. A gradient may be left broadcast.

    Files store the name and the settings, whose annotations validate them. An input may be None
    only if it is annotated `Array | None`.
    """

    function: Callable[..., tuple[Any, Any]]
    # From the inputs' shapes and the settings to the result's shape (a list of them for several
    # results, None if it depends on values). It raises InputError for bad input.
    shape: Callable[..., Shape | list[Shape] | None]
    domain: Domain = "float"
    # The result's dtype, or a function from `(dtype, **settings)` to it or to a list of them.
    result: str | Callable[..., str | list[str]] | None = None
    # Positions of inputs that keep their own dtype, such as indices, masks and statistics.
    exact: Container[int] = ()
    # From shapes and settings to the range allowed for each input that holds indices.
    indices: Callable[..., Mapping[int, IndexRange]] | None = None
    # "formula": float16 arrives widened, and Python numbers arrive as 0-d arrays.
    # "elementwise": the same, but Python numbers arrive as they are, and plans may fuse it.
    # "kernel": float16 arrives as it is, for a kernel that widens it itself.
    # "movement": values are only moved or picked, so they are neither widened nor rounded.
    style: Literal["formula", "elementwise", "kernel", "movement"] = "formula"
    # "noise": outside training it gives its first input back.
    # "update": its result becomes the value of its first input, a parameter, when a training tape
    # ends well.
    role: Literal["pure", "noise", "update"] = "pure"
    # The result from the inputs' shapes, for an op that reads no values. A trace that knows those
    # shapes takes it as a constant, so that shapes which follow from it are known too.
    from_shapes: Callable[..., Tensor] | None = None
    # Whether moderate inputs can give a result beyond float16's range, as a square or a sum can.
    # Inside a float16 layer such an op computes in float32.
    grows: bool = False
    # Whether it is a product of matrices or a convolution. Inside a 16-bit layer such an op narrows
    # its float32 inputs.
    is_product: bool = False

    def __post_init__(self) -> None:
        self.name = self.function.__name__.lstrip("_")
        assert self.name not in OPS, f"two ops are named {self.name}"
        OPS[self.name] = self
        self.defaults: dict[str, Any] = self.function.__kwdefaults__ or {}
        self.widens = self.style in ("formula", "elementwise")

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _op_named, (self.name,)

    @cached_property
    def setting_types(self) -> dict[str, FieldType]:
        names = inspect.getfullargspec(self.function).kwonlyargs
        hints = get_type_hints(self.function, include_extras=True) if names else {}
        return {name: field_type(hints[name]) for name in names}

    @cached_property
    def optional_inputs(self) -> frozenset[int]:
        names = inspect.getfullargspec(self.function).args[1:]  # the first is the context
        hints = get_type_hints(self.function)
        return frozenset(i for i, n in enumerate(names) if type(None) in get_args(hints.get(n)))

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
            result = self._call([as_operand(value) for value in inputs], settings)
            return result if out is None else write_out(result, out)
        except MindLayersError as error:
            error._op = error._op or self.name
            raise

    def _call(self, operands: list[Any], settings: dict[str, Any]) -> Any:
        for position, operand in enumerate(operands):
            if operand is None and position not in self.optional_inputs:
                raise InputError("expected an array or a number, found None")
        settings, symbolic = self._checked(settings) if self.setting_types else ({}, False)
        tracer = scope.tracer.get()
        # A graph under construction has no mode yet, so it records noise for later.
        if (
            self.role != "pure"
            and not scope.is_training()
            and (tracer is not None or not any(map(is_symbolic, operands)))
        ):
            return operands[0] if self.role == "noise" else None
        dtype = self._dtype_for(operands)
        tape, deferral = scope.tape.get(), scope.deferral.get()
        if deferral is not None and not symbolic and tracer is None and tape is None:
            deferred = deferral.collect(self, operands, settings, dtype)
            if deferred is not None:
                return deferred
        free, remembered = _ancestry(operands, tracer)
        if tracer is not None and tracer.inline and self.from_shapes is not None:
            shapes = list(map(shape_of, operands))
            if all(shape is not None and known(*shape) for shape in shapes):
                return self.from_shapes(*shapes)
        if symbolic or free or (tracer is not None and (remembered or self.role != "pure")):
            return self._record(operands, settings, dtype)
        if self.role == "update":
            assert tape is not None
            operands = list(map(unborrowed, operands))
            tape._updates.append(lambda: self._update(operands, settings, dtype))
            if settings.get("momentum") == 1 and not settings["unbias"]:
                tape._stage(*operands[:2])
            return None
        if tape is not None and tape._new_values:
            operands = list(map(tape._latest, operands))
        result = self._compute(operands, settings, dtype, tape)
        if scope.running.get() is None:
            map_leaves(unborrowed, result)
            if tape is None and 0 < remembered <= _DEEPEST_REMEMBERED:
                specs = map_leaves(spec_of, result)
                Node(self, _held(operands), settings, specs, dtype, depth=remembered).mark(result)
        return result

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
        if running.compute is None or running.compute not in HALVES:
            return dtype
        chosen = dtype_in_narrow_layer(self, operands, dtype, running.compute)
        running.narrowing.spared |= chosen != dtype and chosen == "float32"
        return chosen

    def _checked(self, given: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """Every setting, validated, and whether any is symbolic."""
        return checked_settings(self.setting_types, self.defaults, given)

    def result_dtypes(self, dtype: str, /, settings: dict[str, Any]) -> str | list[str]:
        if self.result is None or isinstance(self.result, str):
            return self.result or dtype
        return self.result(dtype, **settings)

    def _record(self, operands: list[Any], settings: dict[str, Any], dtype: str) -> Any:
        shapes: Any = None
        if not any(isinstance(leaf, Tensor) for leaf in leaves(settings)) and not any(
            isinstance(operand, Tensor) and operand._shape is None for operand in operands
        ):
            try:
                shapes = self.shape(*map(shape_of, operands), **settings)
            except TraceError:
                shapes = None  # the rule needs the value of a free size
        self._check_index_dtypes(operands, shapes is not None, settings)
        dtypes = self.result_dtypes(dtype, settings)
        if isinstance(dtypes, str):
            results: Any = Spec(shapes, dtypes)
        else:
            results = tuple(map(Spec, shapes or [None] * len(dtypes), dtypes))
        tracer = scope.tracer.get()
        node = Node(
            self, _held(operands), settings, results, dtype, tracer.layers if tracer else ()
        )
        if self.role != "update":
            return node.outputs()
        if tracer is not None:
            tracer.updates.append(node)
        return None

    def _check_index_dtypes(
        self, operands: list[Any], shaped: bool, settings: dict[str, Any]
    ) -> Mapping[int, IndexRange]:
        if self.indices is None or not shaped:
            return {}
        ranges = self.indices(*map(shape_of, operands), **settings)
        for position, allowed in ranges.items():
            operand = operands[position]
            found = operand._dtype if isinstance(operand, Tensor) else type(operand).__name__
            if found not in (*INTEGERS, "int", "Dim"):
                raise InputError(f"expected every {allowed.what} to be an integer, found {found}")
        return ranges

    def _compute(
        self, operands: list[Any], settings: dict[str, Any], dtype: str, tape: Tape | None
    ) -> Any:
        shapes = self.shape(*map(shape_of, operands), **settings)
        backend = current_backend()
        ranges = self._check_index_dtypes(operands, True, settings) if self.indices else {}
        for position, allowed in ranges.items():
            indices = operands[position]
            values = indices._data if isinstance(indices, Tensor) else np.asarray(indices)
            backend.check_indices(values, allowed, partial(self._locate, scope.running.get()))
        slots = None
        if tape is not None:
            slots = [
                Slot(v._key, v._shape, v._dtype) if tape._follows(v) else None for v in operands
            ]
            slots = slots if any(slots) else None
        if slots is not None:
            for operand in operands:
                if isinstance(operand, Tensor) and operand._borrowed:
                    operand._borrowed = operand._data is operand._on(backend)
                    unborrowed(operand)
        k = backend.contexts[dtype, slots is not None]
        dtypes = self.result_dtypes(dtype, settings)
        try:
            with np.errstate(all="ignore"):  # a GPU is silent too
                arrays = [self.prepare(backend, k, *item) for item in enumerate(operands)]
                data, backward = self.function(k, *arrays, **settings)
                if isinstance(dtypes, str):
                    result: Any = Tensor._wrap(self.finish(k, data, dtypes), dtypes)
                    assert shapes is None or shapes == result._shape, (self, shapes, result._shape)
                else:
                    parts = zip(data, dtypes, strict=True)
                    result = tuple(Tensor._wrap(self.finish(k, a, name), name) for a, name in parts)
        except OverflowError as error:  # a Python integer that no array can hold
            raise InputError(f"expected numbers that fit the array's type: {error}") from None
        except Exception as error:
            backend.raise_if_out_of_memory(error)
            raise
        several = not isinstance(dtypes, str)
        results = result if several else (result,)
        note_views(backend, results, operands)
        if backward is None:
            return result
        # The operands to which a gradient would pass.
        sources = [
            operand
            for operand, rule in zip(operands, repeat(True) if callable(backward) else backward)
            if rule is not None and isinstance(operand, Tensor) and operand._dtype in INEXACT
        ]
        lineage = descent_from(sources)
        for tensor in results:
            tensor._lineage = lineage if tensor._dtype in INEXACT else None
        if tape is not None and slots is not None:
            outputs = [Slot(t._key, t._shape, t._dtype) for t in results]
            if dtype in COMPLEXES or outputs[0].dtype in COMPLEXES:
                backward = self._refuse_complex
            elif not callable(backward):
                backward = [f if slot else None for f, slot in zip(backward, slots)]
            rule = Backward(backward, several, self.widens)
            sees_all = not tape._watched and None not in slots
            record = Record(
                slots, outputs, rule, backend, () if sees_all else tape._unseen_in(sources)
            )
            tape._record(record, (*operands, *results))
        return result

    def prepare(self, backend: Backend, k: Context, position: int, operand: Any) -> Any:
        """An operand as the function takes it."""
        if operand is None:
            return None
        if isinstance(operand, Tensor):
            array = operand._on(backend)
            if operand._dtype != k.precision and position not in self.exact:
                array = convert(k, array, k.precision)
            return widen(array) if self.widens else array
        if position in self.exact:
            return operand if self.style == "elementwise" else k.xp.full((), operand)
        if k.precision in INTEGERS:
            limits = np.iinfo(k.precision)
            if not limits.min <= operand <= limits.max:
                raise InputError(f"expected a number that fits {k.precision}, found {operand}")
        if self.style == "elementwise":
            return (
                float(operand)
                if k.precision in INEXACT and type(operand) is not complex
                else operand
            )
        array = convert(k, k.xp.full((), operand, IN_MEMORY[k.precision]), k.precision)
        return widen(array) if self.widens else array

    def finish(self, k: Context, data: Array, dtype: str) -> Array:
        """A result of the function, rounded to its declared type."""
        if not isinstance(data, k.xp.ndarray):
            data = k.xp.asarray(data)
        if self.style == "movement" and data.dtype == IN_MEMORY[dtype]:
            return data
        return convert(k, data, dtype)

    def _update(self, operands: list[Any], settings: dict[str, Any], dtype: str) -> None:
        target = operands[0]
        if not target._frozen:
            new = self._compute(operands, settings, dtype, None)._data
            backend = current_backend()
            with np.errstate(all="ignore"):
                new = convert(backend.contexts[target.dtype, False], new, target.dtype)
            target._replace(backend.unless_faulted(new, target._data), target.dtype)

    def _locate(self, running: scope.Running | None, error: MindLayersError) -> None:
        """Say where an error arose, for one that a GPU reports after the call has returned."""
        error._op = self.name
        for layer in reversed(running.layers if running else ()):
            error._passed_through(layer)

    def _refuse_complex(self, *_: Any) -> Any:
        raise InputError(f"{self.name}: gradients do not pass through complex values")


def op(**rules: Any) -> Callable[[Callable[..., tuple[Any, Any]]], Op]:
    """Declare an op. The keywords are the fields of `Op`."""
    return lambda function: Op(function, **rules)


def _op_named(name: str) -> Op:
    return OPS[name]


def _ancestry(operands: list[Any], tracer: Tracer | None) -> tuple[bool, int]:
    """Whether any operand is symbolic, and how many ops lie between a parameter and the result.

    The count is 0 if no parameter is tracked. A trace tracks only parameters themselves, and for a
    plan it treats a large constant like one.
    """
    symbolic, remembered, untracked = False, 0, False
    for operand in operands:
        if isinstance(operand, Parameter):
            operand._check_alive()
            remembered = remembered or 1
        elif isinstance(operand, Tensor):
            if operand._data is None:
                symbolic = True
            elif tracer is not None:
                remembered = remembered or (tracer.for_plan and operand.size >= LARGE_CONSTANT)
            elif operand._origin is not None:
                remembered = max(remembered, operand._origin[0].depth + 1)
            elif has_weights(operand._lineage):
                untracked = True
        elif isinstance(operand, Dim):
            symbolic = True
    return symbolic, 0 if untracked else remembered


def shape_of(operand: Any) -> Shape | None:
    if isinstance(operand, Tensor):
        return operand._shape
    return None if operand is None else ()


def _held(operands: list[Any]) -> tuple[Any, ...]:
    """The operands for a node to keep, with a copy of each array that may change later."""
    tracing = scope.tracer.get() is not None
    return tuple(held(operand, tracing) for operand in operands)
