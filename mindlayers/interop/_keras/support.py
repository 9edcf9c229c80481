"""Chooses the rule for each layer, and refuses in one error all that has none."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mindlayers._errors import FormatError, printable
from mindlayers._tree import leaves
from mindlayers.interop._keras import wiring
from mindlayers.interop._keras.calling import replacement_rule
from mindlayers.interop._keras.config import Spec, policy_of
from mindlayers.interop._keras.files import KerasFile
from mindlayers.interop._keras.rules import (
    activations,
    applications,
    attention,
    convolution,
    dense,
    merging,
    noise,
    norms,
    operations,
    preprocessing,
    recurrent,
    shaping,
)
from mindlayers.interop._keras.site import Rule

_FAMILIES = (activations, attention, convolution, dense, merging, noise, norms, operations)
RULES: dict[str, Rule] = {
    kind: rule
    for family in (*_FAMILIES, applications, preprocessing, recurrent, shaping, wiring)
    for kind, rule in family.RULES.items()
}

# These are read for every layer, or change nothing once a layer has its weights.
_COMMON = {"name", "trainable", "dtype", "batch_input_shape", "batch_shape", "autocast"}
_COMMON |= {"seed", "rng_type", "force_generator"}
_COMMON_ENDINGS = ("_initializer", "_regularizer", "_constraint")
_POLICIES = ("float32", "float64", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16")
_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")


def choose_rules(
    model: Spec, replacements: Mapping[str, Callable[..., Any]], file: KerasFile
) -> dict[Spec, Rule]:
    if not model.is_model:
        raise FormatError(
            f"{file.place}: expected a Sequential or functional model, found the class "
            f"{model.class_name!r}, whose wiring is code that the file does not hold. In Keras, "
            "save keras.Model(inputs, model.call(inputs)) instead"
        )
    rules: dict[Spec, Rule] = {}
    problems: dict[str, list[str]] = {}
    used = set()
    pending = [model]
    while pending:
        spec = pending.pop()
        keys = [key for key in (spec.name, spec.class_name) if key in replacements]
        if keys and spec is not model:
            rules[spec] = replacement_rule(replacements[keys[0]])
            used.update(keys)
            continue
        pending += reversed(spec.inner.values())
        used.update(map(activations.name_of, activations.settings_of(spec)))
        for problem in dict.fromkeys(_problems(spec, replacements, file)):
            problems.setdefault(problem, []).append(spec.name)
        if spec.kind in RULES:
            rules[spec] = RULES[spec.kind]
    lines = [f"{', '.join(map(repr, names))}: {what}" for what, names in problems.items()]
    lines += [
        f"{key!r}: a replacement for nothing in the file" for key in replacements.keys() - used
    ]
    if lines:
        listed = "".join(f"\n  {printable(line)}" for line in lines)
        raise FormatError(
            f"{file.place}: these cannot be imported, and code in a file is never run:{listed}\n"
            "Give from_keras a layer or a function for each, by its name or class, as in "
            'replacements={"lambda": lambda x: x / 255}'
        )
    return rules


def _problems(spec: Spec, replacements: Mapping[str, Any], file: KerasFile) -> Iterator[str]:
    if spec.is_custom or spec.kind not in RULES:
        kind = "operation" if "." in spec.kind else "custom class" if spec.is_custom else "class"
        yield "a Lambda" if spec.kind == "Lambda" else f"the {kind} {spec.kind:.80}"
        return
    rule = RULES[spec.kind]
    for setting, value in spec.config.items():
        is_read = setting in _COMMON or setting in rule.reads.split()
        if value is None or is_read or setting.endswith(_COMMON_ENDINGS):
            continue
        if value not in rule.only.get(setting, ()):
            yield f"{spec.class_name} with {setting}={value!r:.60}"
    policy = policy_of(spec)
    holds_integers = spec.kind in ("InputLayer", "Embedding", "Discretization") or "." in spec.kind
    if policy not in (None, *_POLICIES, *_INTEGERS * holds_integers):
        yield f"{spec.class_name} with dtype={policy!r:.60}"
    known = activations.ELEMENTWISE if "return_sequences" in spec.config else activations.FUNCTIONS
    for name in map(activations.name_of, activations.settings_of(spec)):
        if name not in known and name not in replacements:
            yield f"the activation {name:.80}"
    if file.backend == "theano" and "Conv" in spec.kind:
        yield "a convolution of Theano, whose kernels are mirrored"
    keywords = {*inspect.signature(rule.function).parameters, "training", "mask"}
    for call in spec.calls:
        for keyword, value in call.kwargs.items():
            is_read = keyword in keywords or ("." in spec.kind and keyword in rule.reads.split())
            if not is_read and any(x is not None for x in leaves(value)):
                yield f"{spec.class_name} called with {keyword:.60}="


def precision_of(model: Spec) -> str:
    """Float64 if any layer computes in it. Layers of 16 bits lose nothing in float32."""
    computing = (spec for spec in model.walk() if spec.kind != "InputLayer")
    return "float64" if any(policy_of(spec) == "float64" for spec in computing) else "float32"
