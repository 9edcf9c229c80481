"""Everything that running a module can change, noted so that it can be put back.

The module itself is run rather than a copy, because its hooks and lambdas refer to the original.
Meanwhile its tensors use copies of their memory, so the user's values are never written to.
"""

import operator
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mindlayers._tree import join

# How many helper objects and closures are followed from a module, one behind the other.
_DEEPEST = 2


class _Kept(NamedTuple):
    name: str
    tensor: Any
    own: Any  # the user's values
    lent: Any  # the copy that the tensor uses meanwhile
    requires_grad: bool
    grad: Any
    hooks: dict[int, Any]
    version: int


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    state: Any


class Snapshot:
    def __init__(self, module: Any) -> None:
        self.tensors: dict[int, _Kept] = {}  # by id
        self._containers: list[tuple[str, Any, Any]] = []  # each with its name and its items
        self._generators: list[_Generator] = []
        self._copies: dict[int, Any] = {}  # by the address of the user's memory
        self._seen: set[int] = set()
        self.volatile: set[int] = set()  # the tensors that have been found changed
        on_gpu = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._visit("", (module, random, np.random, torch.default_generator, *on_gpu), 0)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self._keep_tensor(name, value)
        elif access := state_access(value):
            self._generators.append(_Generator(*access, access[0]()))
        elif type(value) is np.ndarray and value.flags.writeable:
            self._containers.append((name, value, value.copy()))
        elif isinstance(value, dict):
            self._containers.append((name, value, dict(value)))
            for key, item in list(value.items()):
                self._visit(_named(name, key), item, depth)
        elif isinstance(value, list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._containers.append((name, value, list(value)))
            for item in list(value):
                self._visit(name, item, depth)
        elif isinstance(value, nn.Module):
            self._visit(name, vars(value), 0)
        elif depth < _DEEPEST:
            for inner in _insides(value):
                self._visit(name, inner, depth + 1)

    def _keep_tensor(self, name: str, tensor: Any) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_inference():
            return
        own, storage = tensor.data, tensor.untyped_storage()
        if storage.data_ptr() not in self._copies:  # tensors that share memory go on sharing it
            self._copies[storage.data_ptr()] = storage.clone()
        lent = torch.empty(0, dtype=own.dtype, device=own.device).set_(
            self._copies[storage.data_ptr()], own.storage_offset(), own.shape, own.stride()
        )
        grad, hooks = tensor.grad if tensor.is_leaf else None, dict(tensor._backward_hooks or {})
        self.tensors[id(tensor)] = _Kept(
            name, tensor, own, lent, tensor.requires_grad, grad, hooks, tensor._version
        )

    def changed_tensors(self) -> list[str]:
        written = {key for key, kept in self.tensors.items() if not _equal(kept.lent, kept.own)}
        self.volatile |= written
        return [
            kept.name
            for key, kept in self.tensors.items()
            if key in written or not kept.tensor.is_set_to(kept.lent)
        ]

    def holds_first(self, key: int, now: Any) -> bool:
        """Whether `now` has the first values of the tensor with this id.

        Reading every weight around every pass would take longer than the passes. So a tensor that
        `changed_tensors` has never found changed, and whose version stands, is only sampled.
        """
        kept = self.tensors[key]
        if key in self.volatile or now.data_ptr() != kept.lent.data_ptr():
            return _equal(now, kept.own)
        if kept.tensor._version != kept.version or now.shape != kept.own.shape:
            return _equal(now, kept.own)
        return _equal(_sample(now), _sample(kept.own))

    def changes(self) -> list[str]:
        """The dotted names of the tensors and attributes that are not as they were."""
        names = self.changed_tensors()
        for name, container, items in self._containers:
            if isinstance(container, dict):
                keys = (k for k in {**items, **container} if container.get(k) is not items.get(k))
                names += [_named(name, key) for key in keys]
            elif not _holds(container, items):
                names.append(name)
        return list(dict.fromkeys(names))

    def has_drawn(self) -> bool:
        """Whether a random number generator has moved on, be it PyTorch's, NumPy's or Python's."""
        return any(spelt(get()) != spelt(state) for get, _, state in self._generators)

    def numbers(self) -> Iterator[tuple[dict[Any, Any], Any, Any]]:
        """Each attribute that holds one number now: its dict, its key and the number."""
        for _, container, _ in self._containers:
            for key, value in container.items() if isinstance(container, dict) else ():
                if type(value) in (int, float):
                    yield container, key, value
                elif isinstance(value, torch.Tensor) and value.numel() == 1:
                    yield container, key, value.item()

    def restore_tensors(self, ids: Collection[int]) -> None:
        for kept in (self.tensors[key] for key in ids if key in self.tensors):
            if not self.holds_first(id(kept.tensor), kept.lent):
                kept.lent.untyped_storage().copy_(kept.own.untyped_storage())
            _reattach(kept, kept.lent, None)

    def restore(self) -> None:
        """Put everything back as it was, ready for another run."""
        self.restore_tensors(self.tensors)
        self._restore_the_rest()

    def _restore_the_rest(self) -> None:
        for _, container, items in self._containers:
            if _holds(container, items):
                continue
            if isinstance(container, np.ndarray):
                container[...] = items
            else:
                container.clear()
                (container.update if hasattr(container, "update") else container.extend)(items)
        for _, set_state, state in self._generators:
            set_state(state)

    def give_back(self) -> None:
        for kept in self.tensors.values():
            _reattach(kept, kept.own, kept.grad)
        self._restore_the_rest()


@contextmanager
def preserved(module: Any) -> Iterator[Snapshot]:
    """However the block runs the module, it is as it was afterwards."""
    with ExitStack() as stack:
        ordinary: dict[int, Any] = {}  # for tensors made in inference mode, which autograd refuses
        for holder in (d for m in module.modules() for d in (m._parameters, m._buffers)):
            for name, x in holder.items():
                if x is not None and x.is_inference():
                    stack.callback(holder.__setitem__, name, x)
                    copy = x.detach().clone()
                    copy = nn.Parameter(copy, x.requires_grad) if type(x) is nn.Parameter else copy
                    holder[name] = ordinary.setdefault(id(x), copy)
        snapshot = Snapshot(module)
        stack.callback(snapshot.give_back)
        for kept in snapshot.tensors.values():
            # Autograd would otherwise refuse a backward pass that the user has yet to make.
            version = torch.autograd.grad_mode._unsafe_preserve_version_counter(kept.tensor)
            stack.enter_context(version)
        snapshot.restore()
        yield snapshot


def _reattach(kept: _Kept, data: Any, grad: Any) -> None:
    tensor = kept.tensor
    tensor.data = data
    if tensor.is_leaf:
        tensor.grad = grad
        if tensor.requires_grad != kept.requires_grad:
            tensor.requires_grad = kept.requires_grad
    for key in (tensor._backward_hooks or {}).keys() - kept.hooks.keys():
        del tensor._backward_hooks[key]


def _named(path: str, key: Any) -> str:
    is_part = isinstance(key, str) and key not in ("_modules", "_parameters", "_buffers")
    return join(path, key) if is_part else path


def _insides(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, FunctionType):
        cells = [cell for cell in value.__closure__ or () if cell != type(cell)()]
        return [cell.cell_contents for cell in cells]
    is_shared = isinstance(value, type | ModuleType)
    return [vars(value)] if hasattr(value, "__dict__") and not is_shared else []


def state_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to read and set the state of a random number generator."""
    if value is random or type(value) is random.Random:
        return value.getstate, value.setstate
    if value is np.random or isinstance(value, np.random.RandomState | torch.Generator):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None


def spelt(state: Any) -> str:
    return repr(state.tolist() if isinstance(state, torch.Tensor) else state)


def _sample(tensor: Any) -> Any:
    is_large = tensor.numel() > 2**14 and tensor.is_contiguous()
    return tensor.view(-1)[:: (tensor.numel() >> 8) | 1] if is_large else tensor


def _equal(first: Any, second: Any) -> bool:
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype == torch.float32 and first.is_cpu and second.is_cpu:
        # NumPy compares several times as quickly as PyTorch.
        bits = (x.detach().view(torch.int32).numpy() for x in (first, second))
        return bool(np.array_equal(*bits))
    return bool(first.equal(second) or ((first == second) | (second != second)).all())


def _holds(container: Any, items: Any) -> bool:
    if isinstance(container, np.ndarray):
        return bool(container.tobytes() == items.tobytes())
    if isinstance(container, dict):
        if not container or not items:  # as most of a module's dicts of hooks are
            return len(container) == len(items)
        container, items = [*container, *container.values()], [*items, *items.values()]
    return len(container) == len(items) and all(map(operator.is_, container, items))
