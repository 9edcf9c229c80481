"""Running a module's own code on stand-ins for our symbolic tensors."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from mindlayers import ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Constant, Tensor, as_array
from mindlayers._dtypes import FLOATS
from mindlayers._ir.dims import known
from mindlayers._tree import leaves, map_leaves
from mindlayers.interop._torch import gradients
from mindlayers.interop._torch.aliases import Aliases, View, may_give_views, place_of
from mindlayers.interop._torch.attention import AttentionFinder
from mindlayers.interop._torch.draws import RANDOM
from mindlayers.interop._torch.example import (
    READS_VALUES,
    Unsupported,
    Untranslated,
    dtype_name,
    tensors_in,
)
from mindlayers.interop._torch.functional import FUNCTIONAL, vast_window
from mindlayers.interop._torch.functions import FUNCTIONS, Table, assign, squeezed_axes
from mindlayers.interop._torch.fusing import fused
from mindlayers.interop._torch.packing import Packing
from mindlayers.interop._torch.parts import Parts
from mindlayers.interop._torch.recording import Concessions
from mindlayers.interop._torch.sizes import FreeSize, Sizes
from mindlayers.interop._torch.skipping import Skips


def _size(x: Tensor, dim: int | None = None) -> Any:
    return x.shape if dim is None else x.shape[dim]


def _is_half(value: Any) -> bool:
    return value is torch.float16 or value is torch.bfloat16


def _has_gradient(x: Any) -> bool:
    """Whether a gradient can reach this value."""
    if isinstance(x, Parameter):
        return x.trainable
    return isinstance(x, Tensor) and x._data is None and x.dtype in FLOATS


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
    "requires_grad": lambda x: (
        _has_gradient(x) and (type(x) is Parameter or torch.is_grad_enabled())
    ),
    "layout": lambda x: torch.strided,
    "is_cpu": lambda x: True,
    "nelement": lambda x: x.size,
    "ndimension": lambda x: x.ndim,
    **dict.fromkeys(
        ("is_cuda", "is_meta", "is_quantized", "is_nested", "is_sparse"), lambda x: False
    ),
}
_TABLE = {**FUNCTIONS, **FUNCTIONAL, **RANDOM}
_IN_PLACE = {"iand": "and", "ior": "or", "ixor": "xor", "ipow": "pow", "idiv": "div"}
_RESHAPING = frozenset(("squeeze", "swapaxes", "t", "transpose", "unsqueeze"))
_READS_VALUES = frozenset(("tolist", "numpy", "__array__", "__float__", "__index__", "__int__"))
# Where the values go and how they are laid out does not change them.
_IGNORED = frozenset(("device", "layout", "memory_format", "non_blocking", "out", "pin_memory"))


class Follower(TorchFunctionMode):  # type: ignore[misc]
    """Sees every PyTorch call. Those that involve inputs or weights become calls of our ops."""

    def __init__(
        self, parts: Parts, sizes: Sizes, kinds: dict[Any, gradients.Kind], concessions: Concessions
    ) -> None:
        super().__init__()
        self.follows_constants = concessions.follows_constants
        self.attention = AttentionFinder(concessions.fuses_attention)
        self.skips = Skips(concessions.skips_layers)
        self.parts, self.sizes, self.aliases = parts, sizes, Aliases(concessions.sharing)
        self.kinds = kinds  # of the custom gradients tried so far
        self.values: dict[int, Tensor] = dict(parts.parameters)
        self.written: set[int] = set()  # the tensors that were changed in place
        self.lost_gradients: list[str] = []  # why gradients will differ from PyTorch's
        self.squeezed: set[str] = set()  # the shapes left by `squeeze()` that have free sizes
        self.packing = Packing(self, concessions.keeps_packed_shapes)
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
        self._refresh(value)
        return self.ours(value)

    def _refresh(self, value: Any) -> None:
        """Take each view afresh whose source has been changed in place."""
        aliases = self.aliases
        for leaf in leaves(value) if aliases.outdated or aliases.unreadable else ():
            if id(leaf) in aliases.unreadable:
                raise aliases.unreadable[id(leaf)]
            if id(leaf) in aliases.outdated:
                aliases.outdated.remove(id(leaf))
                view: Any = aliases.view_of(leaf)
                self.bind(leaf, view.take(self.read(view.source)))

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

    def changed(self, tensor: Any, value: Tensor, unseen: bool = False, through: Any = None) -> Any:
        """The effect of an operation in place, on the tensor and on those that share its memory.

        Autograd does not see one under `no_grad` or through `.data`, so the gradient passes it.
        """
        old, view = self.read(tensor), self.aliases.view_of(tensor)
        value = value if value.dtype == old.dtype else ops.astype(value, old.dtype)
        if view is not None and isinstance(view.take, Exception):
            self.aliases.spoil(self.aliases.root_of(tensor), view.take, but=tensor)
        elif view is not None:
            whole = view.written_back(self.read(view.source), value)
            self.changed(view.source, whole, unseen or view.is_detached, tensor)
        if unseen or not torch.is_grad_enabled():
            value = ops.stop_gradient(value)
            value = gradients.with_slope(value, old, 1) if _has_gradient(old) else value
        self.aliases.note_change(tensor, through)
        self.written.add(id(tensor))
        return self.bind(tensor, value)

    def progress(self) -> None:
        self.sizes.needed.clear()  # PyTorch asked for a number, and then did without

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if function is torch.Tensor.where and len(args) > 1:  # `x.where(mask, y)`
            function, args = torch.where, (args[1], args[0], *args[2:])
        if self.packing.handles(name, args):
            return self.packing.follow(name, args)
        if name == "setitem" and self.aliases.is_item(args[2], *args[:2]):
            return None
        if name not in _QUERIES:
            self._refresh((args, kwargs))
        if name not in RANDOM and not self.involves((args, kwargs)):
            result = self._constant(function, args, kwargs)
        elif function.__name__ == "__bool__":
            return self.skips.decide(args[0], self.ours(args[0]))
        elif function.__name__ in _READS_VALUES:
            raise Unsupported(READS_VALUES)
        elif (answer := self.skips.answer_for(name, args)) is not None:
            if not args[1]:  # a chance of zero, as LayerDrop's often is
                return torch.tensor(answer)
            result = self._follow(name, args, kwargs, _TABLE)
            self.skips.note_toss(result, answer)
        else:
            try:
                result = self._follow(name, args, kwargs, _TABLE)
            except Untranslated:
                return self._decomposed(function, args, kwargs)
        if name == "rand" and not self.ours(result).ndim:
            self.skips.draws.add(id(result))
        self._note_views(name, args, kwargs, result, _TABLE)
        return result

    def _note_views(self, name: str, args: Any, kwargs: Any, result: Any, table: Table) -> None:
        if (
            not args
            or name not in table
            or not may_give_views(name, self.ours(args) if name == "getitem" else args)
        ):
            return
        has_gradient, place = torch.is_grad_enabled(), place_of(name)

        def take(position: int, source: Tensor) -> Tensor:
            others, settings = self.ours((args[1:], _heeded(kwargs)))
            view: Tensor = [*leaves(table[name](source, *others, **settings))][position]
            return view if has_gradient else ops.stop_gradient(view)

        is_detached, key = name in ("data", "detach"), args[1] if name == "getitem" else None
        is_whole = is_detached or name in ("alias", "contiguous")
        for position, view in enumerate(tensors_in(result)):
            how = View(args[0], partial(take, position), is_whole, is_detached, place, key)
            self.aliases.add(view, how)

    def _decomposed(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        from mindlayers.interop._torch.decomposing import Decomposition  # it takes a while to load

        with torch._C.DisableTorchFunction():
            return Decomposition(self).run(function, args, kwargs)

    def translated(self, name: str, args: Any, kwargs: dict[str, Any], table: Table) -> Any:
        """Stand-ins for the results of a call, by a table of functions. Raises `Untranslated`."""
        self._refresh((args, kwargs))
        result = self._follow(name, args, kwargs, table)
        self._note_views(name, args, kwargs, result, table)
        return result

    def _constant(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call that involves no input or weight. A cast to 16 bits in it is recorded."""
        result = function(*args, **kwargs)
        if (
            self.follows_constants
            and torch.is_tensor(result)
            and any(map(_is_half, leaves((args, kwargs))))
        ):
            args, kwargs = map_leaves(lambda x: torch.float32 if _is_half(x) else x, (args, kwargs))
            if _is_half(result.dtype) and not any(result is x for x in args):
                exact = self.ours(function(*args, **kwargs))
                return self.stand_in(FUNCTIONS["to"](exact, dtype_name(result.dtype)))
        return result

    def _follow(self, name: str, args: Any, kwargs: dict[str, Any], table: Table) -> Any:
        inputs, settings = self.ours((args, _heeded(kwargs)))
        if name in _QUERIES:
            return self.stand_in(_QUERIES[name](*inputs, **settings))
        self.progress()
        self._note_sizes(name, inputs, settings)
        if name == "tensor" and isinstance(inputs[0], Tensor):  # a copy of a tensor
            name = "as_tensor"
            inputs = (ops.stop_gradient(inputs[0]),)
        if name == "len":
            return inputs[0].shape[0]
        if name in ("setitem", "set data"):
            value = assign(*inputs) if name == "setitem" else inputs[1]
            self.changed(args[0], value, unseen=name == "set data")
            return None
        if name == "set requires_grad":  # a tape follows whatever a weight or an input leads to
            return None
        if name == "register_hook":
            return self._hook(*args)
        if name.endswith("_") and name[:-1] in _RESHAPING:  # the tensor becomes a view of itself
            self.aliases.move(args[0], former := self.stand_in(inputs[0]))
            view = self._follow(name[:-1], (former, *args[1:]), kwargs, table)
            self._note_views(name[:-1], (former, *args[1:]), kwargs, args[0], table)
            return self.bind(args[0], self.ours(view))
        in_place = settings.pop("inplace", False) or name.endswith("_") or name in _IN_PLACE
        translate = table.get(name) or table.get(_IN_PLACE.get(name, name.removesuffix("_")))
        if name == "unfold" and "dilation" in settings:  # that of images, not that of a tensor
            translate = None
        if name == "batch_norm" and table is _TABLE:
            translate = self.parts.batch_norm
        if translate is None:
            raise Untranslated
        try:
            result = translate(*inputs, **settings)
        except TypeError as error:
            raise Untranslated from error
        # Such as a cast to the type that it has: a later change in place must reach both names.
        if inputs and result is inputs[0] and name != "contiguous":
            return args[0]
        result = self.detached_if_asked(self.attention.fused(fused(result)))
        if in_place or kwargs.get("out") is not None:
            return self.changed(args[0] if in_place else kwargs["out"], result)
        if name == "squeeze" and len(inputs) == 1 and not settings and not known(*result.shape):
            self.squeezed.add(str(list(map(self.sizes.rooted, result.shape))))
        return self.stand_in(result)

    def _note_sizes(self, name: str, inputs: Any, settings: dict[str, Any]) -> None:
        """Some functions depend on a size as a comparison or a loop does."""
        if name in ("len", "unbind", "chunk", "split"):
            axis = inputs[1 if name == "unbind" else 2 :] or [settings.get("dim", 0)]
            self.sizes.require(inputs[0].shape[axis[0]])
        if name == "avg_pool2d" and not settings and (side := vast_window(*inputs[1:])):
            if not all(self.sizes.compare(size, "<=", side) for size in inputs[0].shape[-2:]):
                raise Unsupported(f"it averages windows of {side} by {side}")
        elif name in ("squeeze", "squeeze_"):
            for axis in squeezed_axes(*inputs, **settings):
                self.sizes.compare(inputs[0].shape[axis], "!=", 1)

    def _hook(self, tensor: Any, hook: Any) -> Any:
        with self:  # PyTorch leaves a mode while the mode handles a call
            self.bind(tensor, self.ours(self.apply(gradients.Hook, tensor, hook)))
        return torch.utils.hooks.RemovableHandle(OrderedDict())

    def apply(self, function: Any, *args: Any) -> Any:
        """Follow a call of an `autograd.Function`."""
        if function is CheckpointFunction:  # it only trades memory for time
            return args[0](*args[2:])
        if function.__name__ == "_NoopSaveInputs":  # how PyTorch 2.6 keeps a checkpoint's inputs
            return function.forward(*args)
        inputs, kind = self.read(args), self._kind(function, args)
        context, outputs = gradients.forward(function, *args)
        if kind == "slopes":
            try:
                return self._with_slopes(function, context, inputs, outputs)
            except Exception:  # the function's own code may raise anything
                self.progress()
        if kind != "natural":
            self.lost_gradients.append(gradients.lost_gradient(function))
        return outputs

    def _with_slopes(self, function: Any, context: Any, inputs: Any, outputs: Any) -> Any:
        (output,) = (y for y in tensors_in(outputs) if y.is_floating_point())
        ones = (torch.ones_like(y) if y is output else None for y in leaves(outputs))
        slopes = function.backward(context, *ones)
        y = ops.stop_gradient(self.read(output))
        for x, slope in zip(inputs, slopes if isinstance(slopes, tuple) else (slopes,)):
            if slope is not None and _has_gradient(x):
                y = gradients.with_slope(y, x, ops.stop_gradient(self.read(slope)))
        return map_leaves(lambda leaf: self.stand_in(y) if leaf is output else leaf, outputs)

    def _kind(self, function: Any, args: Any) -> gradients.Kind:
        if not torch.is_grad_enabled():
            return "natural"

        def real(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf if known(leaf) else self.sizes.example(leaf)
            return torch.ones(
                [*map(self.sizes.example, leaf.shape)], dtype=getattr(torch, leaf.dtype)
            )

        with torch._C.DisableTorchFunction():
            examples = tuple(real(self.ours(x)) if self.involves(x) else x for x in args)
            key = function, repr([x.ndim if torch.is_tensor(x) else x for x in examples])
            if key not in self.kinds or function is gradients.Hook:
                self.kinds[key] = gradients.kind_of_gradient(function, examples)
        return self.kinds[key]


def _heeded(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _IGNORED}


def _name_of(function: Any) -> str:
    name: str = function.__name__
    if name in ("__get__", "__set__"):
        name = f"{'set ' if name == '__set__' else ''}{function.__self__.__name__}"
    return name[2:-2] if name.startswith("__") else name
