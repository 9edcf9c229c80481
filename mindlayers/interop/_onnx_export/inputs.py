"""The inputs of the exported graph: their names, types, and fixed and free sizes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from mindlayers._core.symbolic import Input, is_symbolic
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers._ir.dims import Dim
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._layer.portable import PortableLayer
from mindlayers._layer.sequential import entry_of
from mindlayers._module import calling
from mindlayers._module.walk import walk
from mindlayers._tree import leaves, named_leaves
from mindlayers.interop._onnx_export.deduction import deduce
from mindlayers.interop._onnx_export.signature import BATCH, Signature, free_shape, numbered

_Place = tuple[int, int]  # an input and one of its axes


def signatures(model: Layer, examples: Any, free_all: bool) -> Iterator[Signature]:
    """The calls to try exporting, with the most free axes first.

    With `free_all`, any axis of the examples is free if the model allows, not only the first.
    """
    for call in _candidates(model, examples, free_all):
        fixed = _fixed_by_parts(model, call)
        if fixed and any(isinstance(leaf, Input) for leaf in leaves(examples)):
            sizes = " and ".join(f"{axis} = {size}" for axis, size in fixed.items())
            raise SettingError(
                f"example_inputs: a part of the model was built for {sizes}, so give that size "
                "in place of the free axis"
            )
        yield _with_axes(call, fixed) if fixed else call


def _fixed_by_parts(model: Layer, call: Signature) -> dict[Dim, int]:
    """The free axes that a graph inside the model takes at one size only.

    A graph checks its inputs' sizes when it runs, and the exported file would have no such check.
    """
    parts = [part for _, part in walk(model) if isinstance(part, Graph | PortableLayer)]
    programs = [
        program
        for part in parts
        for program in (
            [part.program] if isinstance(part, Graph) else (c.inference for c in part.calls)
        )
    ]
    shapes = [x.shape for x in call.tensors]
    declared = [[x.shape or () for x in program.inputs] for program in programs]
    sizes = {n for own in declared if own != shapes for n in leaves(own) if type(n) is int and n}
    fixed = {}
    for axis in dict.fromkeys(size for size in leaves(shapes) if isinstance(size, Dim)):
        tried = sorted({other for size in sizes for other in (size, size + 1, 2 * size)})
        fitting = list(islice((n for n in tried if _with_axes(call, {axis: n}).fits(model)), 2))
        if len(fitting) == 1 and fitting[0] in sizes:
            fixed[axis] = fitting[0]
    return fixed


def _with_axes(call: Signature, sizes: Mapping[Dim, int]) -> Signature:
    return call.with_shapes([tuple(sizes.get(n, n) for n in x.shape) for x in call.tensors])


def _candidates(model: Layer, examples: Any, free_all: bool) -> Iterator[Signature]:
    first = entry_of(model)
    declared = first.inputs if isinstance(first, Graph) else ()
    if examples is not None:
        yield from _from_examples(model, _given(model, examples, declared), declared, free_all)
    elif declared and all(x._shape is not None for x in declared):
        yield Signature(declared, {}, [str(x.name) for x in declared])
    elif isinstance(first, Graph) and not declared:
        yield Signature((), {}, [])
    else:
        yield deduce(model, first, declared)


def _given(model: Layer, examples: Any, declared: tuple[Input, ...]) -> Signature:
    if isinstance(examples, Mapping):
        args, kwargs = calling.as_inputs(model, (), dict(examples))
    else:
        listed = isinstance(examples, list) and all(hasattr(x, "dtype") for x in examples)
        several = listed or isinstance(examples, tuple)
        args, kwargs = calling.as_inputs(model, tuple(examples) if several else (examples,), {})
    positional = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
    defaults = [x.name for x in declared] if len(declared) == len(positional) else None
    named = [
        *zip(defaults or numbered(len(positional)), positional),
        *((path, leaf) for path, leaf in named_leaves(kwargs) if isinstance(leaf, Tensor)),
    ]
    names = [str(getattr(leaf, "name", None) or default) for default, leaf in named]
    if not names or (type(examples) is tuple and all(type(x) is int for x in examples)):
        raise SettingError(f"example_inputs: expected arrays or Inputs, found {examples!r:.80}")
    if len(set(names)) < len(names):
        raise SettingError(f"example_inputs: expected distinct names, found {names}")
    for name, (_, leaf) in zip(names, named):
        if leaf._shape is None:
            raise SettingError(
                f"example_inputs: {name!r} has no shape, but ONNX needs its number of axes; give "
                'one, as in Input(("batch", 4))'
            )
    return Signature(args, kwargs, names)


def _from_examples(
    model: Layer, given: Signature, declared: tuple[Input, ...], free_all: bool
) -> Iterator[Signature]:
    tensors = given.tensors
    arrays = [i for i, x in enumerate(tensors) if not is_symbolic(x) and x.ndim]
    if arrays and given.fits(model):
        own = {x.name: x._shape for x in declared}
        if len(arrays) == len(tensors) and all(own.get(name) for name in given.names):
            yield given.with_shapes([own[name] or () for name in given.names])
        size = tensors[arrays[0]].shape[0]
        others = _other_free_axes(model, given) if free_all else {}
        for batched in [i for i in arrays if tensors[i].shape[0] == size], arrays[:1]:
            batch = dict.fromkeys(((i, 0) for i in batched), BATCH)
            if _varies(model, given, list(batch), size + 1, 2 * size):
                for free in [batch | others] * bool(others) + [batch]:
                    if (call := _resized(given, free)).fits(model):
                        yield call
    yield given


def _other_free_axes(model: Layer, given: Signature) -> dict[_Place, str]:
    """Names for the axes after the batch that may vary. Inputs that agree on one vary together."""
    tensors, several = given.tensors, len(given.names) > 1
    groups: dict[tuple[int, int], list[_Place]] = defaultdict(list)
    for i, x in enumerate(tensors):
        for axis in range(1, x.ndim):
            groups[axis, x.shape[axis]].append((i, axis))
    names: dict[_Place, str] = {}
    for (axis, size), places in groups.items():
        if _varies(model, given, places, 2 * size, *[size // 2] * (size > 3)):
            x, owner = tensors[places[0][0]], given.names[places[0][0]]
            name = free_shape(x.ndim, x.dtype, owner if several else None)[axis]
            names.update((place, name) for place in places)
    return names


def _varies(model: Layer, given: Signature, places: list[_Place], *sizes: int) -> bool:
    """Whether these axes may vary. Other fixed sizes are tried, as a free size always passes."""
    ops = given.ops(model)
    return any(_resized(given, dict.fromkeys(places, size)).ops(model) == ops for size in sizes)


def _resized(given: Signature, sizes: Mapping[_Place, int | str]) -> Signature:
    return given.with_shapes(
        [
            tuple(sizes.get((i, axis), size) for axis, size in enumerate(x.shape))
            for i, x in enumerate(given.tensors)
        ]
    )
