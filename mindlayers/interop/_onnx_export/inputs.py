"""The inputs of the exported graph: their names, types, and fixed and free sizes."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from mindlayers._core import calling, precision
from mindlayers._core.dims import Dim, Shape
from mindlayers._core.graph import Graph
from mindlayers._core.layer import Layer
from mindlayers._core.op import Op
from mindlayers._core.program import Trace, Value
from mindlayers._core.sequential import Sequential
from mindlayers._core.structure import leaves, map_leaves, named_leaves
from mindlayers._core.symbolic import Input, is_symbolic
from mindlayers._core.tensor import Tensor
from mindlayers._core.tracing import trace
from mindlayers._errors import SettingError

_BATCH = "batch"
_AXES = (
    (_BATCH, "features"),
    (_BATCH, "sequence", "length"),
    (_BATCH, "channels", "height", "width"),
    (_BATCH, "channels", "depth", "height", "width"),
)
_ID_AXES = ((_BATCH, "sequence"), (_BATCH, "height", "width"))

# For each op with weights: from its operands' shapes and its settings to the sizes that its first
# operand must have, by axis.
_FIXES: dict[str, Callable[..., Mapping[int, Any]]] = {
    "linear": lambda x, weight, *_: {-1: weight[1]},
    "matmul": lambda x, other: {-1: other[-2:][0]},
    "conv": lambda x, weight, *_, groups, **__: {1: weight[1] * groups},
    "conv_transpose": lambda x, weight, *_, **__: {1: weight[0]},
    **dict.fromkeys(
        ("batch_norm", "batch_norm_training", "group_norm", "instance_norm"),
        lambda x, weight, *_, **__: {1: weight[0]} if weight else {},
    ),
    **dict.fromkeys(
        ("layer_norm", "rms_norm"),
        lambda *_, normalized_shape, **__: dict(
            enumerate(normalized_shape, -len(normalized_shape))
        ),
    ),
    **dict.fromkeys(
        ("rnn", "gru", "lstm"), lambda x, lengths, hidden, weight, *_, **__: {-1: weight[1]}
    ),
}


class Signature(NamedTuple):
    """The arguments of a call, and a name for each tensor among them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: list[str]

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def trace(self, model: Layer) -> Trace:
        return trace(model, self.args, self.kwargs)

    def with_shapes(self, shapes: list[Shape]) -> "Signature":
        each = iter(shapes)

        def reshaped(leaf: Any) -> Any:
            return Input(next(each), leaf.dtype) if isinstance(leaf, Tensor) else leaf

        return Signature(*map_leaves(reshaped, (self.args, self.kwargs)), self.names)  # type: ignore[call-arg]

    def fits(self, model: Layer) -> bool:
        return self.ops(model) is not None

    def ops(self, model: Layer) -> list[Any] | None:
        """The ops that the model runs for this call, or None if it refuses."""
        model._check_alive()
        try:
            return [step.target for step in self.trace(model).program.steps]
        except Exception:  # a user's forward may object to a shape in any way
            return None


def signatures(model: Layer, examples: Any) -> Iterator[Signature]:
    """The calls to try exporting, with the most free axes first."""
    first = _leading(model)
    declared = first.inputs if isinstance(first, Graph) else ()
    if examples is not None:
        yield from _from_examples(model, _given(examples, declared), declared)
    elif declared and all(x._shape is not None for x in declared):
        yield Signature(declared, {}, [str(x.name) for x in declared])
    elif isinstance(first, Graph) and not declared:
        yield Signature((), {}, [])
    else:
        yield _deduced(model, first, declared)


def _leading(model: Layer) -> Layer:
    while isinstance(model, Sequential) and len(model):
        model = model[0]
    return model


def _given(examples: Any, declared: tuple[Input, ...]) -> Signature:
    if isinstance(examples, Mapping):
        args, kwargs = calling.as_inputs((), dict(examples))
    else:
        listed = isinstance(examples, list) and all(hasattr(x, "dtype") for x in examples)
        several = listed or isinstance(examples, tuple)
        args, kwargs = calling.as_inputs(tuple(examples) if several else (examples,), {})
    positional = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
    defaults = [x.name for x in declared] if len(declared) == len(positional) else None
    named = [
        *zip(defaults or _numbered(len(positional)), positional),
        *((path, leaf) for path, leaf in named_leaves(kwargs) if isinstance(leaf, Tensor)),
    ]
    names = [str(getattr(leaf, "name", None) or default) for default, leaf in named]
    if not names or (type(examples) is tuple and all(type(x) is int for x in examples)):
        raise SettingError(f"example_inputs: expected arrays or Inputs, found {examples!r:.80}")
    if len(set(names)) < len(names):
        raise SettingError(f"example_inputs: expected distinct names, found {names}")
    for name, (_, leaf) in zip(names, named):
        if leaf._shape is None:
            raise SettingError(f"example_inputs: ONNX needs the rank of {name!r}, found None")
    return Signature(args, kwargs, names)


def _numbered(count: int) -> list[str]:
    return ["input"] if count == 1 else [f"input_{i}" for i in range(count)]


def _from_examples(
    model: Layer, given: Signature, declared: tuple[Input, ...]
) -> Iterator[Signature]:
    tensors = given.tensors
    arrays = [i for i, x in enumerate(tensors) if not is_symbolic(x) and x.ndim]
    if arrays and (ops := given.ops(model)) is not None:
        own = {x.name: x._shape for x in declared}
        if len(arrays) == len(tensors) and all(own.get(name) for name in given.names):
            yield given.with_shapes([own[name] or () for name in given.names])
        size = tensors[arrays[0]].shape[0]
        for batched in [i for i in arrays if tensors[i].shape[0] == size], arrays[:1]:

            def with_batch(batch: Any, batched: list[int] = batched) -> Signature:
                return given.with_shapes(
                    [
                        (batch, *x.shape[1:]) if i in batched else x.shape
                        for i, x in enumerate(tensors)
                    ]
                )

            # Shape rules let a free size pass, so only another fixed one shows that it may vary.
            varies = any(with_batch(other).ops(model) == ops for other in (size + 1, 2 * size))
            if varies and with_batch(_BATCH).fits(model):
                yield with_batch(_BATCH)
    yield given


def _deduced(model: Layer, first: Layer, declared: tuple[Input, ...]) -> Signature:
    """Trace at each rank with every axis free, and see what the weights then require."""
    names = [str(x.name) for x in declared] or _numbered(_inputs_needed(first))
    floats = declared[0].dtype if declared else model.precision or precision.implied(model)
    for dtype, ranks in (floats or "float32", _AXES), ("int64", _ID_AXES):
        found = []
        for axes in ranks:
            shapes = [
                (_BATCH, *(f"{name}_{axis}" if len(names) > 1 else axis for axis in axes[1:]))
                for name in names
            ]
            call = Signature(tuple(Input(shape, dtype) for shape in shapes), {}, names)
            if call.fits(model):
                fixed = _fixed_sizes(call.trace(model))
                call = call.with_shapes([tuple(fixed.get(a, a) for a in shape) for shape in shapes])
                told = dtype == "int64" or any(axis in fixed for axis in shapes[0])
                found += [(call, told)] if _BATCH not in fixed and call.fits(model) else []
        if len(found) == 1 or (found and all(told for _, told in found)):
            return found[0][0]
        if found:
            break
    raise SettingError(
        f"the shape of the input of {model._describe()} cannot be told from its layers. Give an "
        'array or an Input, as in to_onnx(model, path, Input(("batch", 3, 224, 224))), or save '
        "the model as a Graph of such an Input"
    )


def _inputs_needed(layer: Layer) -> int:
    parameters = inspect.signature(layer.forward).parameters.values()
    return max(1, sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters))


def _fixed_sizes(traced: Trace) -> dict[str, int]:
    def shape_of(leaf: Any) -> Any:
        return (
            traced.specs[leaf.index].shape if type(leaf) is Value else getattr(leaf, "_shape", None)
        )

    fixed: dict[str, int] = {}
    for step in traced.program.steps:
        assert isinstance(step.target, Op)
        if step.target.name in _FIXES and shape_of(next(leaves(step.results))) is not None:
            shapes = list(map(shape_of, step.args))
            for axis, size in _FIXES[step.target.name](*shapes, **step.kwargs).items():
                free = shapes[0][axis]
                if isinstance(free, Dim) and isinstance(free.expression, str) and type(size) is int:
                    fixed.setdefault(free.expression, size)
    return fixed
