"""Example inputs that are saved with a model, and the outputs that it gave for them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mindlayers._core.random import NoiseStream, using_noise
from mindlayers._core.tensor import Tensor
from mindlayers._errors import MindLayersError
from mindlayers._module import calling
from mindlayers._module.module import Module, Place
from mindlayers._module.raw_routes import has_raw_input, is_one_raw_input, reader_for
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves, map_leaves, named_leaves
from mindlayers.serialization.errors import located
from mindlayers.serialization.fields import field_type
from mindlayers.serialization.records import RecordType

EXAMPLES_RECORD = RecordType(
    {
        "inputs": field_type(tuple[Any, ...]),
        "named_inputs": field_type(dict[str, Any]),
        "outputs": field_type(Any),
    },
    required=("inputs", "outputs"),
)
# Devices sum in different orders, so outputs may differ by this fraction of the largest one.
_TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 1e-2, "bfloat16": 5e-2}


class Examples(NamedTuple):
    inputs: tuple[Any, ...]
    named_inputs: dict[str, Any]
    outputs: Any = None


class Replay(NamedTuple):
    max_difference: float
    mismatch: str | None


def given_examples(model: Module, given: Any) -> Examples:
    """Read `save`'s `examples`: a tuple of inputs, a dict of them by name, or a single input."""
    args: tuple[Any, ...] = (given,)
    kwargs: dict[str, Any] = {}
    if isinstance(given, Mapping | tuple) and not is_one_raw_input(model, given):
        args, kwargs = (given, {}) if isinstance(given, tuple) else ((), dict(given))
    inputs = calling.as_inputs(model, args, kwargs)
    arrays = Examples(*map_leaves(lambda x: x.numpy() if isinstance(x, Tensor) else x, inputs))
    if not has_raw_input(model):
        return arrays

    def kept(place: Place, raw: Any, array: Any) -> Any:
        """The examples to store. Raw input stays raw if it can, so a replay tests its encoding."""
        reader = reader_for(model, place, raw)
        plain = None if reader is None else reader._as_json(raw)
        return array if plain is None else plain

    return Examples(
        tuple(map(kept, range(len(args)), args, arrays.inputs)),
        {name: kept(name, kwargs[name], array) for name, array in arrays.named_inputs.items()},
    )


def stored_examples(section: Any) -> Examples:
    try:
        return Examples(**{"named_inputs": {}, **EXAMPLES_RECORD.load(section)})
    except MindLayersError as error:
        raise located("examples", error) from None


def outputs_for(model: Module, examples: Examples) -> Any:
    """What the model predicts for the examples. Any random ops draw the same values each time."""
    with using_noise(NoiseStream(seed=0, step=0)):
        return model.predict(*examples.inputs, **examples.named_inputs)


def replay(model: Module, examples: Examples) -> Replay:
    """Run the examples on the current device, and compare with their stored outputs."""
    outputs = outputs_for(model, examples)
    expected, found = dict(named_leaves(examples.outputs)), dict(named_leaves(outputs))
    if list(expected) != list(found):
        return Replay(np.inf, f"expected the outputs {list(expected)}, found {list(found)}")
    tolerance = _tolerance(model, examples)
    largest = 0.0
    for name in expected:
        was, now = np.asarray(expected[name]), np.asarray(found[name])
        place = f"output {name!r}" if name else "the output"
        if was.shape != now.shape:
            return Replay(np.inf, f"expected {place} to have shape {was.shape}, found {now.shape}")
        if was.dtype.kind not in "fc" or now.dtype.kind not in "fc":
            if not np.array_equal(was, now):
                return Replay(np.inf, f"{np.sum(was != now)} of the values of {place} differ")
            continue
        with np.errstate(all="ignore"):
            same = (was == now) | (np.isnan(was) & np.isnan(now))
            gaps = np.abs(now.astype(np.result_type(now, np.float64)) - was)[~same]
        gap = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
        allowed = tolerance * float(np.abs(was[np.isfinite(was)]).max(initial=0))
        if gap > allowed:
            return Replay(gap, f"{place} differs by {gap:.3g}, and rounding explains {allowed:.3g}")
        largest = max(largest, gap)
    return Replay(largest, None)


def _tolerance(model: Module, examples: Examples) -> float:
    """The tolerance of the coarsest precision that the model or the examples use."""
    used = [layer.precision for layer in layers_in(model)]
    used += [parameter.dtype for parameter in model.parameters()]
    used += [x.real.dtype.name for x in leaves(examples) if isinstance(x, np.ndarray)]
    return max(_TOLERANCES.get(name or "", 0.0) for name in used)
