"""Following a function that has no op of ours, through the simpler ones that PyTorch defines it by.

The function runs on PyTorch's fake tensors, which have symbolic sizes and no values, as it would
under `torch.export`. Each operator that it comes down to is translated, or else taken apart too.
What PyTorch assumes about sizes on the way becomes a condition, like a comparison in a module.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from mindlayers import ops
from mindlayers._ir.dims import Dim, larger, smaller
from mindlayers._tree import map_leaves
from mindlayers.interop._torch.example import Unsupported, Untranslated, dtype_name, tensors_in
from mindlayers.interop._torch.operators import OPERATORS
from mindlayers.interop._torch.sizes import FreeSize, NeedsValue, Sizes

_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": larger,
    "Min": smaller,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
_ON_REALS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("Add", "ToFloat"), operator.add),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "FloatPow"), operator.pow),
    "Mul": operator.mul,
}
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Decomposition(TorchDispatchMode):  # type: ignore[misc]
    """One call of a function, on behalf of a `Follower`."""

    def __init__(self, follower: Any) -> None:
        super().__init__()
        self._follower = follower
        self._sizes: Sizes = follower.sizes
        self._facts = ShapeEnv()
        self._fake_mode = FakeTensorMode(shape_env=self._facts, allow_non_fake_inputs=True)
        self._symbols: dict[str, Any] = {}  # by the text of our size
        self._dims: dict[Any, Dim] = {}  # by PyTorch's symbol
        self._stand_ins: dict[int, tuple[Any, Any]] = {}  # each with its fake, by the id of that
        self._open: list[Any] = []  # the operators that are being taken apart

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = _map(self._faked, (args, kwargs))
        with self._fake_mode, enable_python_dispatcher(), self:
            result = function(*given[0], **given[1])
        result = _map(self._unfaked, result)
        for guard in self._facts.guards:
            self._assume(guard.expr)
        for dim in self._dims.values():  # PyTorch takes this for granted
            self._sizes.compare(dim, "!=", 1)
        return result

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        if function.namespace == "prim" or name.startswith(("sym_", "is_", "_assert")):
            return function(*args, **kwargs)
        if function.namespace == "aten" and (
            name in OPERATORS or name.removesuffix("_") in OPERATORS
        ):
            with suppress(Untranslated):
                return self._translated(name, function, args, kwargs)
        simpler = getattr(function, "impl_aten", None) or decomposition_table.get(function)
        result = NotImplemented
        if (key := (function, str(_map(_outline, (args, kwargs))))) not in self._open:
            self._open.append(key)
            with self:
                result = (simpler or function.decompose)(*args, **kwargs)
            self._open.pop()
        if result is NotImplemented:
            raise Unsupported(f"it calls {name}, for which mindlayers has no op")
        return result

    def _translated(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        follower = self._follower
        with _disable_current_modes():
            found = follower.translated(name, *_map(self._unfaked, (args, kwargs)), OPERATORS)
        # Our op holds for all sizes. So PyTorch's gives only the types, and may assume anything.
        with self._facts.suppress_guards():
            fakes = function(*args, **kwargs)
        for fake, stand_in in zip(tensors_in(fakes), tensors_in(found), strict=True):
            if (value := follower.ours(stand_in)).dtype != dtype_name(fake.dtype):
                follower.bind(stand_in, ops.astype(value, dtype_name(fake.dtype)))
        if name.endswith("_") or "out" in kwargs:
            return fakes
        each = iter(tensors_in(found))
        return _map(lambda y: self._faked(next(each)) if torch.is_tensor(y) else y, fakes)

    def _faked(self, leaf: Any) -> Any:
        if isinstance(leaf, FreeSize):
            return self._symbol(leaf.dim)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        value = self._follower.ours(leaf)
        sizes = list(map(self._symbol, value.shape))
        with self._fake_mode:
            fake = torch.empty(sizes, dtype=getattr(torch, value.dtype))
        self._stand_ins[id(fake)] = leaf, fake
        return fake

    def _symbol(self, size: Any) -> Any:
        if not isinstance(size, Dim):
            return size
        if str(size) not in self._symbols:
            if (example := self._sizes.example(size)) < 2:
                self._sizes.require(size)
            source = ConstantSource(f"size_{len(self._symbols)}")
            symbol = self._facts.create_symbol(example, source, DimDynamic.DYNAMIC)
            self._symbols[str(size)] = self._facts.create_symintnode(symbol, hint=example)
            self._dims[symbol] = size
        return self._symbols[str(size)]

    def _unfaked(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.SymFloat) and leaf.node._expr.free_symbols:
            return self._follower.stand_in(self._real(leaf.node._expr))
        if isinstance(leaf, _SYMBOLIC):
            return self._sizes.wrap(self._size(leaf.node._expr))
        if not isinstance(leaf, FakeTensor):
            return leaf
        if id(leaf) in self._stand_ins:
            return self._stand_ins[id(leaf)][0]
        if leaf.constant is None:
            raise Unsupported("it calls a function that makes a tensor without PyTorch's operators")
        return leaf.constant

    def _size(self, expression: Any) -> Any:
        """One of PyTorch's expressions as ours. Sizes in any that we cannot spell are fixed."""
        kind = type(expression).__name__
        if expression in self._dims:
            return self._dims[expression]
        if not expression.free_symbols:
            return int(expression) if expression.is_integer else float(expression)
        if kind in _ON_SIZES and expression.is_integer:
            return reduce(_ON_SIZES[kind], map(self._size, expression.args))
        if (
            kind in ("Pow", "PowByNatural")
            and expression.args[1].is_Integer
            and expression.is_integer
        ):
            return reduce(operator.mul, [self._size(expression.args[0])] * int(expression.args[1]))
        self._fix(expression)
        raise NeedsValue("it needs a size that depends on values")

    def _real(self, expression: Any) -> Any:
        """A fraction that depends on sizes, as a tensor."""
        if expression.is_integer or not expression.free_symbols:
            return ops.full((), self._size(expression), "float64")
        if (function := _ON_REALS.get(type(expression).__name__)) is None:
            return self._size(expression)
        return reduce(function, map(self._real, expression.args))

    def _assume(self, fact: Any) -> None:
        if fact.is_Relational:
            self._sizes.compare(self._size(fact.lhs), fact.rel_op, self._size(fact.rhs))
        elif type(fact).__name__ in ("And", "Or", "Not"):
            for part in fact.args:  # if each part stays as it is, so does the whole
                self._assume(part)
        else:
            self._fix(fact)

    def _fix(self, expression: Any) -> None:
        self._sizes.require(*(self._dims[s] for s in expression.free_symbols if s in self._dims))


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """`map_leaves`, which also goes inside slices, and keeps PyTorch's named results."""
    if type(value).__module__ == "torch.return_types":
        return type(value)([_map(function, item) for item in value])

    def one(leaf: Any) -> Any:
        is_slice = isinstance(leaf, slice)
        return slice(*map(one, (leaf.start, leaf.stop, leaf.step))) if is_slice else function(leaf)

    return map_leaves(one, value)


def _outline(leaf: Any) -> Any:
    return (str(leaf.shape), leaf.dtype) if isinstance(leaf, torch.Tensor) else str(leaf)
