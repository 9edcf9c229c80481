"""One call of one Keras layer, and the user's replacements for those that we cannot import."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers._tree import leaves, map_leaves
from mindlayers.interop._keras.config import Spec
from mindlayers.interop._keras.penalties import note_omissions
from mindlayers.interop._keras.site import Flow, Rule, Site, as_format_errors

_CALLS_FOR_EACH_LAYER = 100  # Shared models inside shared models could multiply without end.


def call_layer(outer: Site, spec: Spec, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Add a call of a Keras layer to the graph of `outer`. It takes and gives flows."""
    build = outer.build
    site = replace(outer, spec=spec, name=name, is_given_mask=_is_given(kwargs.get("mask")))
    rule = build.rules[spec]
    with as_format_errors(f"{build.place}: the {spec.class_name} {spec.name!r}"):
        build.calls += 1
        if build.calls > 10_000 + _CALLS_FOR_EACH_LAYER * len(build.rules):
            raise SettingError("shared models expand to too many calls")
        kwargs = {key: value for key, value in kwargs.items() if _is_given(value)}
        training = kwargs.pop("training", None)
        # Keras 3.0 to 3.15 record this keyword, but `fit` and `predict` override it.
        if training is not None and not (3, 0) <= build.version < (3, 16):
            site = replace(site, training=bool(training))
        if args and "mask" in kwargs:
            args = (_with_masks(args[0], kwargs.pop("mask")), *args[1:])
        if not rule.is_replacement:
            note_omissions(site)
        if spec.may_be_shared:
            tie = "possible tie (only a .keras file would confirm it) to the namesake"
            site.leave_out(tie, unless_frozen=True)
        outputs = rule.function(site, *args, **kwargs)
        return site.mark_end(outputs) if isinstance(outputs, Flow) else outputs


def _is_given(value: Any) -> bool:
    return any(leaf is not None for leaf in leaves(value)) or value == []


def _with_masks(inputs: Any, masks: Any) -> Any:
    """The inputs with the masks that the call names. Where it names none, they keep their own."""
    pending = iter(leaves(masks))

    def masked(x: Any) -> Any:
        mask = next(pending, None)
        if mask is None:
            return x
        is_flags = mask.plain.dtype == "bool"
        return Flow(x.tensor, x.is_moved, mask.plain if is_flags else mask.plain != 0)

    return map_leaves(masked, inputs)


def replacement_rule(replacement: Callable[..., Any]) -> Rule:
    """The rule that calls a user's layer or function, on tensors in Keras's layout."""
    is_layer = isinstance(replacement, Layer)
    asks = () if is_layer else inspect.signature(replacement).parameters

    def run(site: Site, *args: Any, **kwargs: Any) -> Any:
        spec = site.spec.original or site.spec
        flows = [x for x in leaves((args, kwargs)) if isinstance(x, Flow)]
        has_own = isinstance(replacement, Layer) and replacement.parameters()
        if spec.arrays and "weights" not in asks and not has_own:
            raise SettingError(
                f"it has {len(spec.arrays)} weight(s), which its replacement would lose: "
                "pass a function with a keyword `weights`"
            )
        drops_mask = spec.kind == "Lambda" and not spec.config.get("mask")
        if not drops_mask and "mask" not in asks and any(x.mask is not None for x in flows):
            raise SettingError(
                "a mask reaches it, and the file does not say what becomes of that: pass a "
                "function with a keyword `mask` that returns (output, mask or None)"
            )
        if "mask" in asks:
            kwargs["mask"] = map_leaves(lambda x: getattr(x, "mask", None), args[0])
        args, kwargs = map_leaves(lambda x: x.plain if isinstance(x, Flow) else x, (args, kwargs))
        if len(args) == 1 and isinstance(args[0], list):
            args = tuple(args[0])
        if isinstance(replacement, Layer):
            outputs = site.apply(replacement, *args, **kwargs)
        else:
            known = {"config": dict(spec.config), "weights": list(spec.arrays.values())}
            extras = {key: value for key, value in known.items() if key in asks}
            try:
                outputs = site.formula(lambda a, k: replacement(*a, **k, **extras), args, kwargs)
            except Exception as error:
                raise SettingError(f"its replacement failed: {error!r}") from error
            if not spec.trains:
                site.scope.parts[site.name].freeze()  # type: ignore[union-attr]
        if "mask" in asks:
            if not isinstance(outputs, tuple) or len(outputs) != 2:
                raise SettingError("expected its replacement to return (output, mask or None)")
            return Flow(outputs[0], mask=outputs[1])
        if not all(isinstance(y, Tensor) for y in leaves(outputs)):
            raise SettingError(f"expected tensors from its replacement, found {outputs!r:.60}")
        return map_leaves(Flow, outputs)

    return Rule(run, weights=None, is_replacement=True)
