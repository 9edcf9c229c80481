"""Turns elementwise array code into CUDA C, by running it on symbols.

Types follow NumPy's own rules, so the C computes what the reference code does. Code that does
anything but elementwise arithmetic raises while it is traced, and is then run as it is.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers._backends.cuda.bfloat16 import BFLOAT16, is_bfloat16
from mindlayers._backends.cuda.launch import C_TYPES, read
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.rounding import round_to_bfloat16, store_bfloat16

_FOR_ANY_TYPE = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "negative": "-{0}",
    "positive": "{0}",
    "square": "{0} * {0}",
    "absolute": "{0} < 0 ? -{0} : {0}",
    "sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "logical_xor": "!{0} != !{1}",
    "logical_not": "!{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "invert": "~{0}",
}
_NAMED_ALIKE = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "floor", "ceil", "trunc"),
    *("rint", "sin", "cos", "tan", "sinh", "cosh", "tanh", "isnan", "isinf", "isfinite"),
)
_FOR_FLOATS = {
    **_FOR_ANY_TYPE,
    **{name: name + "({0})" for name in _NAMED_ALIKE},
    **{f"arc{n}": "a" + n + "({0})" for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "absolute": "fabs({0})",
    "divide": "{0} / {1}",
    "reciprocal": "1 / {0}",
    "power": "pow({0}, {1})",
    "arctan2": "atan2({0}, {1})",
    "copysign": "copysign({0}, {1})",
    "fmod": "fmod({0}, {1})",
}
_FORMS = {"f": _FOR_FLOATS, "b": {**_FOR_ANY_TYPE, "invert": "!{0}"}}
_HALF, _SINGLE, _BOOL = np.dtype("float16"), np.dtype("float32"), np.dtype("bool")


def variable_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A float16 value is held in a float, and rounded whenever it is computed."""
    return _SINGLE if dtype == _HALF else dtype


class Symbol:
    """Stands for every element of an array at once; or, if `weak`, for a Python float."""

    __array_ufunc__ = None  # NumPy's scalars then leave the arithmetic to us
    ndim = 1

    def __init__(self, code: "Code", name: str, dtype: np.dtype[Any], weak: bool = False) -> None:
        self.code, self.name, self.dtype, self.weak = code, name, dtype, weak
        self.stored = dtype  # of the array that holds it; a float32 symbol may stand for bfloat16

    @property
    def itemsize(self) -> int:
        return self.stored.itemsize

    def astype(self, dtype: Any, copy: bool = True) -> "Symbol":
        return self.code.emit(self.name, np.dtype(dtype))

    def copy(self) -> "Symbol":
        return Symbol(self.code, self.name, self.dtype, self.weak)

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value to branch on")

    def __pow__(self, exponent: Any) -> "Symbol":
        if type(exponent) in (int, float) and exponent == 2:
            return self.code.apply(np.square, self)
        return self.code.apply(np.power, self, exponent)


def _operator(ufunc: np.ufunc, swapped: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        return self.code.apply(ufunc, *((*others, self) if swapped else (self, *others)))

    return method


def _add_operators() -> None:
    either_way = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
    either_way |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
    one_way = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
    one_way |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
    one_way |= {"gt": "greater", "ge": "greater_equal"}
    for method, ufunc in (either_way | one_way).items():
        setattr(Symbol, f"__{method}__", _operator(getattr(np, ufunc)))
    for method, ufunc in (either_way | {"pow": "power"}).items():
        setattr(Symbol, f"__r{method}__", _operator(getattr(np, ufunc), swapped=True))


_add_operators()


class Code:
    """The statements so far. It also serves as `xp` to the code that is traced.

    Numbers become `constants`, which the kernel takes as parameters named `c0`, `c1` and so on,
    so that a new learning rate or slope needs no new kernel.
    """

    ndarray = Symbol

    def __init__(self, prefix: str = "v") -> None:
        self.prefix = prefix
        self.lines: list[str] = []
        self.constants: list[np.generic] = []

    def context(self, precision: str) -> Context:
        overrides = {
            round_to_bfloat16.__name__: self._round_to_bfloat16,
            store_bfloat16.__name__: self._store_bfloat16,
        }
        return Context(self, precision, overrides=overrides, reads_float16=True)

    def text(self) -> str:
        return "\n".join(self.lines)

    def preamble(self) -> str:
        """What the statements need ahead of them."""
        half = "#include <cuda_fp16.h>\n" if "__half" in self.text() else ""
        return half + read("bfloat16.cuh")

    def load(self, expression: str, dtype: np.dtype[Any]) -> Symbol:
        """A symbol for a value that is already of `dtype`."""
        if is_bfloat16(dtype):
            symbol = self.load(expression, _SINGLE)
            symbol.stored = dtype
            return symbol
        name, c_type = f"{self.prefix}{len(self.lines)}", C_TYPES[variable_type(dtype)]
        self.lines.append(f"const {c_type} {name} = ({c_type})({expression});")
        return Symbol(self, name, dtype)

    def emit(self, expression: str, dtype: np.dtype[Any]) -> Symbol:
        return self.load(f"__half((float)({expression}))" if dtype == _HALF else expression, dtype)

    def operand(self, value: Any, dtype: np.dtype[Any]) -> str:
        """The name of a variable that holds `value` as `dtype`."""
        if isinstance(value, Symbol):
            return value.name if value.dtype == dtype else value.astype(dtype).name
        if not isinstance(value, int | float | np.generic):
            raise TypeError(f"expected a symbol or a number, found {type(value).__name__}")
        with np.errstate(over="ignore"):
            self.constants.append(variable_type(dtype).type(dtype.type(value)))
        return f"c{len(self.constants) - 1}"

    def apply(self, ufunc: np.ufunc, *operands: Any, out: Symbol | None = None) -> Symbol:
        *inputs, dtype = ufunc.resolve_dtypes((*map(_type_of, operands), None))
        if len(set(inputs)) > 1:
            raise TypeError("C compares signed with unsigned integers differently")
        form = _FORMS.get(inputs[0].kind, _FOR_ANY_TYPE)[ufunc.__name__]
        result = self.emit(form.format(*map(self.operand, operands, inputs)), dtype)
        if out is None:
            return result
        out.name, out.stored = self.operand(result, out.dtype), out.dtype
        return out

    def __getattr__(self, name: str) -> Any:
        found = getattr(np, name)
        if isinstance(found, np.ufunc):
            return functools.partial(self.apply, found)
        if inspect.isclass(found) and issubclass(found, np.generic):
            return found
        raise AttributeError(f"{name} is not elementwise")

    def asarray(self, x: Any) -> Symbol:
        if not isinstance(x, Symbol):
            raise TypeError("a number has no type until it meets an array")
        return x

    def where(self, condition: Any, yes: Any, no: Any) -> Symbol:
        dtype = np.result_type(*(getattr(value, "dtype", value) for value in (yes, no)))
        names = self.operand(condition, _BOOL), self.operand(yes, dtype), self.operand(no, dtype)
        return self.load("{} ? {} : {}".format(*names), dtype)

    def clip(self, x: Any, low: Any, high: Any) -> Any:
        x = x if low is None else self.apply(np.maximum, x, low)
        return x if high is None else self.apply(np.minimum, x, high)

    def round(self, x: Symbol, decimals: int = 0) -> Symbol:
        if x.dtype.kind != "f" or decimals:
            raise TypeError("only floats are rounded here, and only to whole numbers")
        return self.apply(np.rint, x)

    def _round_to_bfloat16(self, k: Context, x: Symbol) -> Symbol:
        return self.load(f"round_to_bfloat16({self.operand(x, _SINGLE)})", _SINGLE)

    def _store_bfloat16(self, k: Context, x: Symbol) -> Symbol:
        rounded = self._round_to_bfloat16(k, x)
        return rounded if BFLOAT16 is None else self.load(rounded.name, BFLOAT16)


def _type_of(operand: Any) -> Any:
    """A dtype; or `int` or `float`, for a number that takes the type of the array beside it."""
    if isinstance(operand, Symbol) and operand.weak:
        return float
    return _BOOL if type(operand) is bool else getattr(operand, "dtype", type(operand))
