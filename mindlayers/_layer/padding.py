"""Runs a `Sequential` on padded sequences, and passes their mask from layer to layer.

The mask comes with the input, or in a dict that a layer such as `Tokenizer` gives. It goes to each
layer that has an argument for it, until a layer's output has no axis of steps any more.
"""

from collections.abc import Sequence
from typing import Any

from mindlayers import ops
from mindlayers._context import scope
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import INEXACT
from mindlayers._errors import InputError
from mindlayers._ir.dims import differ
from mindlayers._module import masks
from mindlayers._module.masks import LENGTHS, MASK, PADDING, POOLING, RECURRENT, in_order
from mindlayers._module.module import Module
from mindlayers._module.ragged import VALUES
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves

_IDS = "input_ids"


def may_be_padded(model: Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """Whether a call of a `Sequential` may have to do with padding."""
    if "knows padding" not in model._cache:
        model._cache["knows padding"] = any(
            masks.mask_argument(layer) or layer._type in (*masks.EMBEDDINGS, "Tokenizer")
            for layer in in_order(model)
        )
    return model._cache["knows padding"] or bool(named) or (bool(inputs) and _has_mask(inputs[0]))


def run_chain(model: Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """What a `Sequential` gives. In an output for each step, the padding is zero."""
    chain = model._chain()
    inputs, named, mask = _with_mask_apart(model, inputs, named)
    was_given = mask is not None
    for position, layer in enumerate(chain):
        has_seen_mask = False
        if inputs and _has_mask(x := inputs[0]) and _follows_dict(model, layer, x):
            mask, names = x[MASK], layer._positional_inputs()
            if VALUES in x or (masks.takes_steps(layer) and names[:1] != [_IDS]):
                inputs = (x[VALUES if VALUES in x else _IDS], *inputs[1:])
            else:  # the layer takes the dict, whole or by name
                has_seen_mask = names[:1] != [_IDS] or masks.mask_argument(layer) == MASK
                inputs = inputs if has_seen_mask else (x[_IDS], *inputs[1:])
        if position:
            inputs = (_for_next_layer(inputs[0], chain[:position], layer),)
        if has_seen_mask or not inputs:
            outputs = layer(*inputs, **named)
        else:
            outputs = _called(layer, inputs, named, mask)
        if mask is not None and not any(map(_has_steps, leaves(outputs))):
            mask = None
        inputs, named = (outputs,), {}
    outputs = inputs[0]
    if chain[-1]._chain() and _has_mask(outputs) and VALUES in outputs:  # from an inner Sequential
        outputs, mask = outputs[VALUES], outputs[MASK]
    return outputs if mask is None else _finished(model, outputs, mask, was_given)


def _has_mask(value: Any) -> bool:
    return type(value) is dict and MASK in value and (VALUES in value or _IDS in value)


def _has_steps(value: Any) -> bool:
    """Whether an output is still a sequence: of vectors, or of ids."""
    return isinstance(value, Tensor) and value.ndim >= (3 if value.dtype in INEXACT else 2)


def _holds(model: Module, *kinds: str) -> bool:
    return any(layer._type in kinds for layer in layers_in(model))


def _follows_dict(model: Module, layer: Module, given: dict[str, Any]) -> bool:
    """Whether the chain should take the mask out of this dict, or pass the dict on whole."""
    first = in_order(layer)[0]
    if not masks.is_opaque(first):
        return VALUES in given or first._type != "Identity"
    is_told = VALUES in given and masks.takes_steps(in_order(model)[0])
    return is_told or _holds(model, "Tokenizer", *POOLING)


def _with_mask_apart(
    model: Module, inputs: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], Tensor | None]:
    """Take a mask out of the named inputs, unless it is only meant for the first layer."""
    name = next((n for n in (MASK, LENGTHS, PADDING) if isinstance(named.get(n), Tensor)), None)
    if name is None:
        return inputs, named, None
    layers = in_order(model)
    is_plain = not any(map(masks.is_opaque, layers[: 1 if name == MASK else None]))
    if not _holds(model, *POOLING) and (name == PADDING or not is_plain):
        return inputs, named, None
    others = {key: value for key, value in named.items() if key != name}
    if not inputs:
        first = next((n for n in (*model._positional_inputs()[:1], _IDS) if n in others), None)
        if first is None:
            return inputs, named, None
        inputs = (others.pop(first),)
    given = named[name]
    if name == LENGTHS:
        given = ops.arange(inputs[0].shape[1]) < ops.expand_dims(given, 1)
    elif name == PADDING:
        given = ops.equal(given, 0)
    return inputs, others, given if name == MASK else given.astype("int64")


def _for_next_layer(x: Any, earlier: Sequence[Module], layer: Module) -> Any:
    """A recurrent layer gives its outputs and its state. Most built-in layers take the outputs."""
    taker = in_order(layer)[0]
    if type(x) is not tuple and taker._type != "LastStep":
        return x
    passed = [part for before in earlier for part in in_order(before)]
    mixing = [part for part in passed if not masks.is_stepwise(part)]
    if not mixing or mixing[-1]._type not in RECURRENT:
        return x
    if taker._type == "LastStep":
        if type(x) is not tuple and getattr(mixing[-1], "bidirectional", False):
            raise InputError(
                "a bidirectional layer's backward half ends at the first step, which LastStep "
                f"finds only straight after it: move {passed[-1]._describe()} behind LastStep"
            )
        return x
    takes_outputs = masks.takes_steps(taker) and not masks.is_opaque(taker)
    return x[0] if takes_outputs and taker._type != "Identity" else x


def _called(layer: Module, inputs: tuple[Any, ...], named: dict[str, Any], mask: Any) -> Any:
    name, x = masks.mask_argument(layer), inputs[0]
    if mask is None:
        if len(inputs) == 1 and not named and masks.needs_mask(layer):
            steps = x[0] if type(x) is tuple and layer._is_custom else x
            if isinstance(steps, Tensor) and steps.ndim >= 2:
                return _called(layer, inputs, named, ops.ones(steps.shape[:2], "int64"))
        return layer(*inputs, **named)
    if layer._chain():
        return layer({VALUES: x, MASK: mask}, *inputs[1:], **named)
    if name is not None:
        return layer(*inputs, **named, **{name: _as_argument(name, mask)})
    if not masks.is_stepwise(layer):
        raise masks.would_mix_padding(layer)
    if isinstance(x, Tensor) and x.ndim < 3 and layer._type not in (*masks.EMBEDDINGS, "Identity"):
        raise InputError(
            f"expected rows of one length, or sequences of vectors, for {layer._describe()}, found "
            "rows of single numbers that differ in length. Put an Embedding first if they are "
            "ids, or give each step as a list of one number"
        )
    return layer(*inputs, **named)


def _as_argument(name: str, mask: Tensor) -> Tensor:
    if name != LENGTHS:
        return mask if name == MASK else ops.equal(mask, 0)
    real = ops.not_equal(mask, 0).astype("int64")
    # No length describes padding that comes before a real step, and -1 is refused as a length.
    return ops.where(ops.any(real[:, 1:] > real[:, :-1], axis=1), -1, real.sum(axis=1))


def _finished(model: Module, outputs: Any, mask: Tensor, was_given: bool) -> Any:
    """Finish a chain whose outputs still have steps: zero their padding, or pass the mask out."""
    if _has_mask(outputs):
        return outputs
    running = scope.running.get()
    if not was_given and running and any(outer._chain() for outer in running.layers[-2:-1]):
        return {VALUES: outputs, MASK: mask}  # the Sequential around this one goes on with it
    if not isinstance(outputs, Tensor) or any(map(masks.is_opaque, in_order(model))):
        return outputs
    if differ(outputs.shape[1], mask.shape[1]):
        raise InputError(f"expected a mask of shape {outputs.shape[:2]}, found {mask.shape}")
    is_real = ops.expand_dims(ops.not_equal(mask, 0), tuple(range(2, outputs.ndim)))
    return ops.where(is_real, outputs, 0)
