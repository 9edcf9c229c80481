"""The machine that notes down what kernels ask for, so that the engine can run it all at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mindlayers._backends.base import IndexRange
from mindlayers._backends.native.formulas import Formula, Node
from mindlayers._backends.native.kernels import KERNELS
from mindlayers._backends.native.library import Declined, Library
from mindlayers._backends.native.machine import FLOAT32, Order, need
from mindlayers._backends.native.recorded_numpy import RecordedNumpy
from mindlayers._backends.native.register import Fresh, Outside, Register
from mindlayers._ir.dims import axis_names, expression_of
from mindlayers.compat.kernel import Context
from mindlayers.compat.tuned.overrides import OVERRIDES

_MOST_OPERANDS = 64  # machine.c has the same limit
RESULT = object()  # stands for a product's own result in the formula that follows it


@dataclass(eq=False)
class Instruction:
    """One call of a kernel. A formula's arrays come after those that are listed."""

    name: str
    arrays: list[Register | None]
    integers: list[Any] = field(default_factory=list)
    reals: list[Any] = field(default_factory=list)
    formula: Node | None = None
    changes: Register | None = None  # the root of an array that it writes in place

    @property
    def registers(self) -> list[Register]:
        """Every array that it reads or writes."""
        given = [*self.arrays, *(self.formula.arrays() if self.formula else ())]
        return [x for x in given if type(x) is Register]

    def operands(self) -> tuple[list[Register | None], list[Any], list[Any]]:
        """The arrays, the integers and the reals, with those of the formula at the end of each."""
        if self.formula is None:
            return self.arrays, self.integers, self.reals
        read = self.formula.arrays() if self.name == "map" else []
        steps, constants = self.formula.numbers(read if self.name == "map" else [RESULT])
        return [*self.arrays, *read], [*self.integers, *steps], [*self.reals, *constants]


class Recorder:
    """Collects instructions. With `is_exact`, they give the same bits as immediate calls."""

    def __init__(self, library: Library, is_exact: bool) -> None:
        self.library, self.is_exact = library, is_exact
        self.numpy = RecordedNumpy(self, is_exact)
        self.instructions: list[Instruction] = []  # those of the op that is being recorded
        self.spoilt: set[Register] = set()
        self._step = 0
        # A reference kernel may run on registers only where an immediate call would run it too.
        self._overrides: dict[str, Callable[..., Any]] = dict.fromkeys(OVERRIDES, _decline)
        self._overrides |= {name: partial(kernel, self) for name, kernel in KERNELS.items()}

    def begin_op(self, precision: str, taped: bool) -> Context:
        """Start on a new list of instructions, and give the context for the op's kernel."""
        self.instructions, self._step = [], self._step + 1
        return Context(self.numpy, precision, taped, self._overrides)

    def close(self) -> None:
        """Forget the registers, which refer back to this, so that their memory is freed at once."""
        vars(self).clear()

    def outside(
        self, source: Any, shape: Sequence[Any], dtype: Any, is_constant: bool, store: Any = None
    ) -> Register:
        return Register(self, shape, dtype, Outside(source, is_constant, store))

    def as_register(self, x: Any) -> Register:
        """An array that a kernel has made on the host becomes a constant."""
        if type(x) is Register:
            need(x.root not in self.spoilt)
            return x
        array = np.asarray(x)
        need(array.dtype.kind in "biuf")
        return self.outside(array, array.shape, array.dtype, True)

    def is_own(self, x: Register) -> bool:
        """Whether the op that is being recorded has made this array, and so may change it."""
        origin = x.root.origin
        return type(origin) is Fresh and origin.step == self._step

    def check_range(self, indices: Any, allowed: IndexRange) -> None:
        ignored = allowed.low if allowed.ignored is None else allowed.ignored
        need(indices.dtype.kind in "iu" and indices.dtype != np.uint64)
        self.run("check_range", (indices,), (allowed.low, allowed.high, ignored))

    def write(
        self, target: Register, name: str, arrays: Sequence[Any], integers: Sequence[Any] = ()
    ) -> None:
        self.run(name, arrays, integers)
        self.instructions[-1].changes = target.root

    def fill(self, y: Register, formula: Node) -> None:
        formula.numbers(list(map(self.as_register, formula.arrays())))  # it may be too long
        self.instructions.append(Instruction("map", [y], formula=formula))

    # What follows makes it a `Machine`.

    def empty(self, shape: Sequence[Any], dtype: Any = FLOAT32, order: Order = ()) -> Register:
        return self._fresh(shape, dtype, Fresh(order, (), self._step))

    def like(
        self, *arrays: Any, shape: Sequence[Any] | None = None, dtype: Any = FLOAT32
    ) -> Register:
        need(len(arrays) < _MOST_OPERANDS)
        origin = Fresh((), tuple(map(self.as_register, arrays)), self._step)
        return self._fresh(arrays[0].shape if shape is None else shape, dtype, origin)

    def _fresh(self, shape: Sequence[Any], dtype: Any, origin: Fresh) -> Register:
        need("?" not in axis_names(map(expression_of, shape)))
        return Register(self, shape, dtype, origin)

    def run(
        self,
        name: str,
        arrays: Sequence[Any],
        integers: Sequence[Any] = (),
        reals: Sequence[Any] = (),
    ) -> None:
        registers = [None if x is None else self.as_register(x) for x in arrays]
        takes_empty = name in ("copy", "check_range")
        need(takes_empty or all(0 not in x.shape for x in registers if x is not None))
        need(all(abs(n) < 2**63 for n in integers if type(n) is int))
        self.instructions.append(Instruction(name, registers, list(integers), list(reals)))

    def map(self, formula: Formula, y: Register, *arrays: Any) -> Register:
        self.fill(y, formula.of(list(map(self.as_register, arrays))))
        return y

    def store_of(self, weight: Any) -> Register | None:
        """The store for a constant weight. A reshape may be a copy, and so has none."""
        origin = weight.root.origin if type(weight) is Register else None
        has_store = type(origin) is Outside and origin.store and "reshape" not in weight.views
        return origin.store() if has_store else None  # type: ignore[misc,union-attr]

    def words_of(self, draw: Any) -> Register:
        need(type(draw) is Register)
        return self.as_register(draw)


def _decline(*_: Any) -> Any:
    raise Declined("")
