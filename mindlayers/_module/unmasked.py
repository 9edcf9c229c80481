"""Refuses a built-in layer that gets padded sequences without their mask.

A `Sequential` hands the mask on by itself. In a user's `forward` or a graph that is easily
forgotten, and each answer would then depend on the other rows of its batch. The check looks only at
shapes and at where a tensor came from, so it also holds in a compiled program, and for one row.
"""

from collections.abc import Callable
from typing import Any

from mindlayers._context import scope
from mindlayers._context.padding import Padding
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._module import masks
from mindlayers._module.masks import LENGTHS, MASK, PADDING, POOLING, RECURRENT
from mindlayers._module.module import Module
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_MIXING = (*POOLING, *RECURRENT, "TransformerEncoderLayer")
_HOW_TO_PASS = {
    MASK: "attention_mask=mask",
    LENGTHS: "lengths=mask.sum(axis=1)",
    PADDING: "src_key_padding_mask=(mask == 0)",
}


def is_watched(layer: Module) -> bool:
    """Whether a call of this layer may start padding, or mix it in."""
    if "watches padding" not in layer._cache:
        layer._cache["watches padding"] = layer._type in (*_MIXING, "Tokenizer") or _may_forget(
            layer
        )
    found: bool = layer._cache["watches padding"]
    return found


def _may_forget(layer: Module) -> bool:
    parts = layers_in(layer)
    return any(map(masks.is_opaque, parts)) and any(part._type in _MIXING for part in parts)


def watching(layer: Module, args: Arguments, kwargs: Keywords, run: Callable[[], Any]) -> Any:
    """Run the layer by `run`. Note any padding, and refuse a layer that would mix it in."""
    padding = scope.padding.get()
    if layer._type not in (*_MIXING, "Tokenizer") or layer._is_custom:
        if padding is None:
            scope.padding.set(padding := Padding())
        if masks.is_opaque(layer):
            _note_padded(padding, inputs_by_name(layer, args, kwargs))
        return run()
    if padding is None:
        return run()
    if layer._type == "Tokenizer":
        _note_padded(padding, outputs := run())
        return outputs
    given = inputs_by_name(layer, args, kwargs)
    if _is_meant(layer, kwargs) or not _lacks_mask(padding, layer, given):
        return run()
    fault = (
        f"{layer._describe()} gets padded sequences but not their mask, so the padding would "
        "change its answers. Call it, or the Sequential that it is in, with "
        f"{_HOW_TO_PASS[masks.mask_argument(layer) or MASK]}. If these steps have no padding, give "
        "a mask of ones"
    )
    if layer._type not in RECURRENT or getattr(layer, "bidirectional", False):
        raise InputError(fault)
    outputs = run()  # The padding comes after the real steps, so only the last state has seen it.
    for state in leaves(outputs[1]):
        padding.spoilt[state._key] = fault
    return outputs


def inputs_by_name(layer: Module, args: Arguments, kwargs: Keywords) -> dict[Any, Any]:
    if len(args) == 1 and not kwargs and type(args[0]) is dict and MASK in args[0]:
        return args[0]
    return dict(zip(masks.argument_names(layer), args)) | kwargs


def _note_padded(padding: Padding, given: dict[Any, Any]) -> None:
    """Note that the first of these inputs is padded, if a mask or lengths come with it."""
    names = (MASK, LENGTHS, PADDING)
    if any(isinstance(given.get(name), Tensor) for name in names):
        inputs = (value for name, value in given.items() if name not in names)
        first = next(leaves(given.get("input_ids", next(inputs, None))), None)
        if isinstance(first, Tensor) and len(first._shape or ()) > 1:
            padding.add(first, first.shape[:2])


def _is_meant(layer: Module, kwargs: Keywords) -> bool:
    """Whether a graph passes the mask by name. A converted graph may pass None on purpose."""
    running = scope.running.get()
    callers = running.layers[-2:-1] if running else ()
    return masks.mask_argument(layer) in kwargs and any(c._held_programs() for c in callers)


def _lacks_mask(padding: Padding, layer: Module, given: dict[Any, Any]) -> bool:
    if given.get(masks.mask_argument(layer)) is not None:
        return False
    if given.get("src_mask") is not None or given.get("is_causal"):
        return False
    x = given.get("x", given.get("src"))
    if isinstance(x, tuple) and layer._type == "LastStep":
        return False  # It takes a recurrent layer's state, which is checked by itself.
    x = next(leaves(x.get("last_hidden_state") if isinstance(x, dict) else x), None)
    if not isinstance(x, Tensor) or len(x._shape or ()) != 3:
        return False
    return x.shape[:2] in padding.sizes.get(x._key, ())
