"""Running a module's own code on stand-ins for our symbolic tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mindlayers import ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.structure import leaves, map_leaves
from mindlayers._core.tensor import Constant, Tensor, as_array
from mindlayers.interop._torch.aliases import Aliases, may_give_views
from mindlayers.interop._torch.example import Unsupported, dtype_name
from mindlayers.interop._torch.functional import FUNCTIONAL
from mindlayers.interop._torch.functions import FUNCTIONS, assign
from mindlayers.interop._torch.sizes import FreeSize, Sizes


def _size(x: Tensor, dim: int | None = None) -> Any:
    return x.shape if dim is None else x.shape[dim]


_QUERIES: dict[str, Callable[..., Any]] = {
    "shape": lambda x: x.shape,
    "size": _size,
    "dim": lambda x: x.ndim,
    "ndim": lambda x: x.ndim,
    "numel": lambda x: x.size,
    "dtype": lambda x: getattr(torch, x.dtype),
    "device": lambda x: torch.device("cpu"),
    "is_floating_point": lambda x: "float" in x.dtype,
    "is_complex": lambda x: "complex" in x.dtype,
    "is_contiguous": lambda x, **_: True,
    **dict.fromkeys(("is_cuda", "is_nested", "is_sparse", "requires_grad"), lambda x: False),
}
_TABLE = {**FUNCTIONS, **FUNCTIONAL}
_IN_PLACE = {"iand": "and", "ior": "or", "ixor": "xor", "ipow": "pow", "idiv": "div"}
_READS_VALUES = frozenset(
    ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__index__", "__int__")
)
# Where the values live and how they are laid out does not change them.
_PLACEMENT = frozenset(("device", "layout", "memory_format", "non_blocking", "pin_memory"))


class Follower(TorchFunctionMode):  # type: ignore[misc]
    """Sees every PyTorch call. Those that involve inputs or weights become calls of our ops."""

    def __init__(self, parameters: dict[int, Parameter], sizes: Sizes) -> None:
        super().__init__()
        self.sizes, self.aliases = sizes, Aliases()
        self.values: dict[int, Tensor] = dict(parameters)
        self._alive: list[Any] = []  # so that no id is used twice

    def stand_in(self, value: Any) -> Any:
        """An empty tensor for each of ours, and a `FreeSize` for each free size."""

        def one(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return self.sizes.wrap(leaf)
            with torch._C.DisableTorchFunction():
                return self.bind(torch.empty(0), leaf)

        return map_leaves(one, value)

    def bind(self, tensor: Any, value: Tensor) -> Any:
        self._alive.append(tensor)
        self.values[id(tensor)] = value
        return tensor

    def ours(self, value: Any) -> Any:
        def one(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                if id(leaf) in self.values:
                    return self.values[id(leaf)]
                with torch._C.DisableTorchFunction():
                    return Constant(as_array(leaf), dtype_name(leaf.dtype))
            if isinstance(leaf, slice):
                return slice(*map(one, (leaf.start, leaf.stop, leaf.step)))
            if isinstance(leaf, torch.dtype):
                return dtype_name(leaf)
            return leaf.dim if isinstance(leaf, FreeSize) else leaf

        return map_leaves(one, value)

    def read(self, value: Any) -> Any:
        """`ours`, for tensors whose values are about to be used."""
        self.aliases.require_current(value)
        return self.ours(value)

    def involves(self, value: Any) -> bool:
        return any(
            self.involves((leaf.start, leaf.stop, leaf.step))
            if isinstance(leaf, slice)
            else isinstance(leaf, FreeSize) or id(leaf) in self.values
            for leaf in leaves(value)
        )

    def detached_if_asked(self, result: Any) -> Any:
        """A result as `torch.no_grad()` leaves it."""
        if torch.is_grad_enabled():
            return result
        return map_leaves(lambda x: ops.stop_gradient(x) if isinstance(x, Tensor) else x, result)

    def changed(self, tensor: Any, value: Tensor) -> Any:
        """The effect of an operation in place."""
        old = self.ours(tensor)
        if isinstance(old, Parameter):
            raise Unsupported("it changes a weight or a buffer in place")
        self.aliases.note_change(tensor)
        return self.bind(tensor, value if value.dtype == old.dtype else value.astype(old.dtype))

    def progress(self) -> None:
        if self.sizes.has_reversed:
            raise Unsupported("it goes on for either answer")
        self.sizes.needed.clear()  # PyTorch asked for a number, and then did without

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if name == "setitem":
            self.aliases.note_assignment(*args)
        if name not in _QUERIES:
            self.aliases.require_current((args, kwargs))
        if not self.involves((args, kwargs)):
            result = function(*args, **kwargs)
        elif function.__name__ in _READS_VALUES:
            raise Unsupported("it reads a tensor's values")
        else:
            result = self._follow(name, args, kwargs)
        if args and may_give_views(name, args):
            self.aliases.share(args[0], result)
            if name == "getitem":
                self.aliases.note_item(args[0], args[1], result)
        return result

    def _follow(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs, settings = self.ours((args, kwargs))
        settings = {key: value for key, value in settings.items() if key not in _PLACEMENT}
        if name in _QUERIES:
            return self.stand_in(_QUERIES[name](*inputs, **settings))
        self.progress()
        if name in ("len", "unbind", "chunk", "split"):
            axis = inputs[1 if name == "unbind" else 2 :] or [settings.get("dim", 0)]
            self.sizes.require(inputs[0].shape[axis[0]])
        if name == "len":
            return inputs[0].shape[0]
        if name == "setitem":
            self.changed(args[0], assign(*inputs))
            return None
        in_place = settings.pop("inplace", False) or name.endswith("_") or name in _IN_PLACE
        translate = _TABLE.get(name) or _TABLE.get(_IN_PLACE.get(name, name.removesuffix("_")))
        if translate is None:
            raise Unsupported(f"it calls {name}")
        try:
            result = self.detached_if_asked(translate(*inputs, **settings))
        except TypeError as error:
            raise Unsupported(f"it calls {name} with arguments that we do not have") from error
        if in_place:
            return self.changed(args[0], result)
        # Such as a cast to the type that it has: a later change in place must reach both names.
        may_be_copy = name == "contiguous" and self.aliases.is_shared(args[0])
        is_same = inputs and result is inputs[0] and not may_be_copy
        return args[0] if is_same else self.stand_in(result)


def _name_of(function: Any) -> str:
    name: str = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    return name[2:-2] if name.startswith("__") else name
