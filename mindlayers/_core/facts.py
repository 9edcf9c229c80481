"""Everything that is known about an op: its kernel, shapes, types, gradient and batch rule."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args, get_type_hints

import numpy as np

from mindlayers._backends import Backend, IndexRange, current_backend
from mindlayers._compact import Compact
from mindlayers._core.operands import Domain, shape_of
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import HALVES, IN_MEMORY, INEXACT, INTEGERS, RESIDUAL, Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference.rounding import convert, store_bfloat16
from mindlayers.serialization.fields import FieldType, field_type

# Takes the result's gradient, and which inputs need one, and gives a gradient or None for each
# input. The first argument is a tuple for an op with several results.
Pullback: TypeAlias = Callable[[Any, Sequence[bool]], Sequence[Tensor | None]]

# A compact weight with fewer values is simply widened, and a plan may keep that copy.
_LEAST_COMPACT = 1 << 14


def compact_form(operand: Any, dtype: str | None) -> Compact | None:
    """A large weight in its compact form, or None if a call in `dtype` has no need to widen it."""
    if not isinstance(operand, Tensor) or operand._is_deferred:
        return None
    if type(data := operand._data) is not Compact:
        if operand._dtype != "float16" or not isinstance(operand, Parameter) or data is None:
            return None
        is_read_as_it_is = dtype == "float16" and current_backend().reads_float16
        if is_read_as_it_is or data.ndim < 2 or not data.flags.c_contiguous:
            return None
        data = Compact(data)
    return data if data.values.size >= _LEAST_COMPACT else None


class TapedCall(NamedTuple):
    """A call of an op under a tape, from which the op's gradient rule keeps what it needs."""

    result: Any
    residual: Tensor | None
    operands: Sequence[Any]
    settings: dict[str, Any]
    dtype: str
    followed: Sequence[bool]  # for each operand, whether any tape follows it


@dataclass(eq=False, repr=False)
class Facts:
    """A kernel `(k, *arrays, **settings)`, which gives an array or several, and its rules.

    Files store the name and the settings, whose annotations validate them. An input may be None
    only if it is annotated `Array | None`.
    """

    function: Callable[..., Any]
    # Gives the result's shape from the inputs' shapes and the settings: a list of shapes for
    # several results, or None if it depends on values. It raises InputError for bad input.
    shape: Callable[..., Shape | list[Shape] | None]
    domain: Domain = "float"
    # The result's dtype, or a function from `(dtype, **settings)` to it or to a list of them.
    result: str | Callable[..., str | list[str]] | None = None
    # Positions of inputs that keep their own dtype, such as indices, masks and statistics.
    exact: Collection[int] = ()
    # Positions of weights that the kernel also takes as a `Compact`. Elsewhere one is widened.
    compact: Collection[int] = ()
    # Gives the range allowed for each input that holds indices, from shapes and settings.
    indices: Callable[..., Mapping[int, IndexRange]] | None = None
    # "formula": float16 arrives widened, and Python numbers arrive as 0-d arrays.
    # "elementwise": the same, but Python numbers arrive as they are, and a back end may fuse it.
    # "kernel": float16 arrives as it is, for a kernel that widens it itself.
    # "movement": values are only moved or picked, so they are neither widened nor rounded.
    style: Literal["formula", "elementwise", "kernel", "movement"] = "formula"
    # "noise": outside training it gives its first input back.
    # "random": it draws new values at every call, in inference too.
    # "update": its result becomes the value of its first input, a parameter, when a training tape
    # ends well.
    role: Literal["pure", "noise", "random", "update"] = "pure"
    # For an op that has dropout, the setting that gives its rate. `keep_dropout` switches it on.
    dropout_rate: str | None = None
    # Tells whether a call treats each sample on its own, so that a batch can be run in parts.
    # Elementwise ops need not give one. With None, the batch stays whole.
    batch: batching.Rule | None = None
    # Gives the result from the inputs' shapes, for an op that reads no values. A trace that knows
    # those shapes takes it as a constant, so that shapes which follow from it are known too.
    from_shapes: Callable[..., Tensor] | None = None
    # Whether the setting `shape` is only the result's shape, and so may hold the batch size.
    takes_shape: bool = False
    # Whether moderate inputs can give a result beyond float16's range, as a square or a sum can.
    # Inside a float16 layer such an op computes in float32.
    grows: bool = False
    # Whether it is a product of matrices or a convolution. Inside a 16-bit layer such an op narrows
    # its float32 inputs.
    is_product: bool = False
    # Whether the kernel gives `(result, residual)`. The residual is a tuple that only the op's
    # backward kernel reads, such as a dropout mask. It is wanted only if `k.taped` is true.
    has_residual: bool = False
    # Positions of float inputs to which no gradient passes, although the op has a gradient rule.
    no_gradient: Collection[int] = ()
    # Private ops appear only in gradients and compiled programs. Files cannot name them, and their
    # settings are not validated.
    is_private: bool = False
    # Whether its kernel is told that a backward pass may follow.
    is_taped: bool = False
    # Whether its settings hold sub-programs, which it runs by itself.
    is_control: bool = False

    def __post_init__(self) -> None:
        self.name: str = self.function.__name__.lstrip("_")
        self.defaults: dict[str, Any] = self.function.__kwdefaults__ or {}
        self.widens = self.style in ("formula", "elementwise")
        if self.batch is None and self.style == "elementwise":
            self.batch = batching.broadcast
        # None means that a tape treats the result as a constant.
        self.gradient_rule: Callable[[TapedCall], Pullback] | None = None
        # The op written with other ops, for a gradient that is itself differentiated.
        self.in_other_ops: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @cached_property
    def input_names(self) -> list[str]:
        return inspect.getfullargspec(self.function).args[1:]  # the first is the context

    @cached_property
    def setting_types(self) -> dict[str, FieldType]:
        names = [] if self.is_private else inspect.getfullargspec(self.function).kwonlyargs
        hints = get_type_hints(self.function, include_extras=True) if names else {}
        return {name: field_type(hints[name]) for name in names}

    @cached_property
    def optional_inputs(self) -> frozenset[int]:
        hints = get_type_hints(self.function)
        names = enumerate(self.input_names)
        return frozenset(i for i, name in names if type(None) in get_args(hints.get(name)))

    def result_dtypes(self, dtype: str, /, settings: dict[str, Any]) -> str | list[str]:
        if self.result is None or isinstance(self.result, str):
            return self.result or dtype
        return self.result(dtype, **settings)

    def index_ranges(
        self, operands: Sequence[Any], settings: dict[str, Any]
    ) -> Mapping[int, IndexRange]:
        """The range allowed for each operand that holds indices, which must be integers."""
        if self.indices is None:
            return {}
        ranges = self.indices(*map(shape_of, operands), **settings)
        for position, allowed in ranges.items():
            operand = operands[position]
            found = operand._dtype if isinstance(operand, Tensor) else type(operand).__name__
            if found not in (*INTEGERS, "int", "Dim"):
                raise InputError(f"expected every {allowed.what} to be an integer, found {found}")
        return ranges

    def gradient_sources(self, operands: Sequence[Any]) -> list[Tensor]:
        """The operands to which a gradient would pass."""
        return [
            operand
            for position, operand in enumerate(operands)
            if isinstance(operand, Tensor)
            and operand._dtype in INEXACT
            and position not in self.no_gradient
        ]

    def compact_operand(self, position: int, operand: Any, dtype: str | None) -> Compact | None:
        """The operand as a `Compact`, if that is how the kernel gets it in a call in `dtype`."""
        if position not in self.compact or (found := compact_form(operand, dtype)) is None:
            return None
        fits = dtype in ("float32", found.kind) or (found.kind == "int8" and dtype in HALVES)
        return found if fits else None

    def widens_bfloat16(self, k: Context, dtype: str) -> bool:
        """Whether an operand of `dtype` may be a two-byte array that this kernel cannot take."""
        readers = k.bfloat16_readers
        return dtype == "bfloat16" and bool(readers) and self.name not in readers

    def prepare(self, backend: Backend, k: Context, position: int, operand: Any) -> Any:
        """An operand in the form that the kernel takes."""
        if operand is None:
            return None
        if isinstance(operand, Tensor):
            if self.compact and self.compact_operand(position, operand, k.precision):
                held = operand._held_on(backend)
                return held if type(held) is Compact else Compact(held)
            array, dtype = operand._on(backend), operand._dtype
            if dtype != k.precision and position not in self.exact:
                array, dtype = _rounded(k, array, k.precision), k.precision
            widens = self.widens_bfloat16(k, dtype) if dtype == "bfloat16" else self.widens
            return widen(array) if widens else array
        if position in self.exact:
            return operand if self.style == "elementwise" else k.xp.full((), operand)
        if k.precision in INTEGERS:
            limits = np.iinfo(k.precision)
            if not limits.min <= operand <= limits.max:
                raise InputError(f"expected a number that fits {k.precision}, found {operand}")
        if self.style == "elementwise":
            is_real = k.precision in INEXACT and type(operand) is not complex
            return float(operand) if is_real else operand
        array = convert(k, k.xp.full((), operand, IN_MEMORY[k.precision]), k.precision)
        return widen(array) if self.widens else array

    def run(self, k: Context, /, *arrays: Any, **settings: Any) -> Any:
        """Run the kernel on prepared operands, and give its results without any residual."""
        found = self.function(k, *arrays, **settings)
        return found[0] if self.has_residual else found

    def finish(self, k: Context, data: Array, dtype: str) -> Array:
        """One result of the kernel, rounded to its declared type."""
        if dtype == RESIDUAL:
            return data
        if not isinstance(data, k.xp.ndarray):
            data = k.xp.asarray(data)
        is_ready = self.style == "movement" and data.dtype == IN_MEMORY[dtype]
        # What an op had to be given wide, such as the parts that it joins, is narrowed again.
        if is_ready and not (k.bfloat16_readers and self.widens_bfloat16(k, dtype)):
            return data
        return _rounded(k, data, dtype)


def _rounded(k: Context, array: Array, dtype: str) -> Array:
    if dtype != "bfloat16":
        return convert(k, array, dtype)
    return array if array.dtype.char == "E" else store_bfloat16(k, array)
