"""Telling the inputs of a model from its layers alone."""

import inspect
from typing import Any

from mindlayers import layers as L
from mindlayers._core.symbolic import Input
from mindlayers._errors import SettingError, TraceError
from mindlayers._ir.dims import Dim
from mindlayers._ir.program import Program, Value
from mindlayers._layer.layer import Layer
from mindlayers._module import precision
from mindlayers._tree import leaves
from mindlayers.interop._onnx_export.signature import BATCH, Signature, free_shape, numbered
from mindlayers.interop._onnx_export.wires import Rules, rules_for

# These take several ranks, and a model that starts with one most likely reads images.
_FOR_IMAGES = (
    L.Flatten, L.GlobalAvgPool, L.GlobalMaxPool, L.GroupNorm, L.PixelShuffle, L.PixelUnshuffle,
)  # fmt: skip
_IMAGE_RANK = 4
ADVICE = (
    'To choose the inputs, call to_onnx(model, path, Input(("batch", 28, 28))), or save '
    "the model with examples= before converting it"
)

# For each op with weights: from its operands' shapes and its settings to the sizes that its first
# operand must have, by axis.
_FIXES: Rules = rules_for(
    {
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
)


def deduce(model: Layer, first: Layer, declared: tuple[Input, ...]) -> Signature:
    """Trace at each rank with every axis free, and see what the weights then require."""
    names = [str(x.name) for x in declared] or numbered(_inputs_needed(first))
    floats = declared[0].dtype if declared else model.precision or precision.implied(model)
    untraceable = None
    for dtype, ranks in (floats or "float32", (2, 3, 4, 5)), ("int64", (2, 3)):
        found: dict[int, Signature] = {}
        for rank in ranks:
            shapes = [free_shape(rank, dtype, name if len(names) > 1 else None) for name in names]
            call = Signature(tuple(Input(shape, dtype) for shape in shapes), {}, names)
            try:
                fixed = _fixed_sizes(call.trace(model))
            except Exception as error:  # a user's forward may object to a shape in any way
                untraceable = untraceable or (call if isinstance(error, TraceError) else None)
                continue
            call = call.with_shapes([tuple(fixed.get(a, a) for a in shape) for shape in shapes])
            if BATCH not in fixed and call.fits(model):
                told = dtype == "int64" or any(axis in fixed for axis in shapes[0])
                found[rank] = call._replace(is_guess=not told)
        if len(found) == 1:
            return found[min(found)]._replace(is_guess=False)
        if _IMAGE_RANK in found and _reads_images(found[_IMAGE_RANK].trace(model)):
            return found[_IMAGE_RANK]
        if found:
            return found[min(found)]
    if untraceable:
        return untraceable  # exporting it says why
    model._check_alive()
    raise SettingError(
        f"the inputs of {model._describe()} cannot be told from its layers, or those do not fit "
        f"together. {ADVICE}"
    )


def _reads_images(traced: Program) -> bool:
    """Whether the first layer that cares about the axes is one for images."""
    for step in traced.steps:
        if any(isinstance(layer, _FOR_IMAGES) for layer in step.layers):
            return True
        spec = step.writes[0].spec
        if step.target in _FIXES or spec.shape != traced.inputs[0].shape:
            break
    return False


def _inputs_needed(layer: Layer) -> int:
    parameters = inspect.signature(layer.forward).parameters.values()
    return max(1, sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters))


def _fixed_sizes(traced: Program) -> dict[str, int]:
    def shape_of(leaf: Any) -> Any:
        return leaf.spec.shape if type(leaf) is Value else getattr(leaf, "_shape", None)

    fixed: dict[str, int] = {}
    for step in traced.steps:
        if step.target in _FIXES and shape_of(next(leaves(step.results))) is not None:
            shapes = list(map(shape_of, step.args))
            for axis, size in _FIXES[step.target](*shapes, **step.kwargs).items():
                free = shapes[0][axis]
                if isinstance(free, Dim) and isinstance(free.expression, str) and type(size) is int:
                    fixed.setdefault(free.expression, size)
    return fixed
