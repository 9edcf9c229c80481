"""Running a layer repeatably and without changing it, and comparing what it gives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindlayers import ops
from mindlayers._core.random import NoiseStream, using_noise
from mindlayers._core.tape import Tape
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._errors import MindLayersError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module.calling import as_inputs
from mindlayers._module.compare import array_difference
from mindlayers._module.precision import implied
from mindlayers._module.walk import layers_in
from mindlayers._tree import join, map_leaves, named_leaves

Arrays: TypeAlias = dict[str, NDArray[Any]]

# The error allowed between two right ways to compute a result, as a share of its scale.
TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "float16": 3e-2, "bfloat16": 2e-1}


@dataclass(frozen=True)
class Inputs:
    """A layer's arguments, with every array as a tensor."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Inputs":
        return Inputs(*as_inputs(layer, args, kwargs)).map(Tensor)

    def map(self, function: Callable[[Tensor], Any]) -> "Inputs":
        def apply(leaf: Any) -> Any:
            return function(leaf) if isinstance(leaf, Tensor) else leaf

        return Inputs(*map_leaves(apply, (self.args, self.kwargs)))

    def astype(self, precision: str) -> "Inputs":
        return self.map(lambda x: Tensor(x, precision if x.dtype in FLOATS else None))

    def rows(self, rows: list[int]) -> "Inputs":
        return self.map(lambda x: Tensor(x.numpy()[rows], x.dtype))

    def tensors(self) -> dict[str, Tensor]:
        named = [*named_leaves(self.args), *named_leaves(self.kwargs)]
        return {f"input {name}": leaf for name, leaf in named if isinstance(leaf, Tensor)}

    def call(self, layer: Layer) -> Any:
        with using_noise(NoiseStream(seed=0, step=0)):
            return layer(*self.args, **self.kwargs)

    def predict(self, layer: Layer) -> Arrays:
        with using_noise(NoiseStream(seed=0, step=0)):
            return read(layer.predict(*self.args, **self.kwargs))


def outputs_of(result: Any) -> dict[str, Any]:
    """The arrays or tensors of a result, by name."""
    named = named_leaves(result)
    return {join("output", key) if key else "output": x for key, x in named if hasattr(x, "dtype")}


def read(result: Any) -> Arrays:
    return {name: np.array(x) for name, x in outputs_of(result).items()}


def pattern(shape: tuple[int, ...], seed: int) -> NDArray[Any]:
    """Repeatable values of either sign, from 0.5 to 1 in size, exact in every precision."""
    generator = np.random.RandomState(seed)
    return np.asarray(generator.randint(32, 64, shape) / 64 * generator.choice([-1, 1], shape))


def record(
    layer: Layer, inputs: Inputs, training: bool, keep_statistics: bool = False
) -> tuple[Tape, Any, Tensor | None]:
    """Run on a tape with fixed noise. The last result is a loss that weighs every float output."""
    with Tape(training) as tape:
        tape._noise = NoiseStream(seed=0, step=0)
        for x in inputs.tensors().values():
            if x.dtype in FLOATS:
                tape.watch(x)
        result = inputs.call(layer)
        loss = None
        for seed, y in enumerate(outputs_of(result).values()):
            if y.dtype in FLOATS and tape._follows(y):
                term = ops.sum(ops.astype(y, "float64") * pattern(y.shape, seed))
                loss = term if loss is None else loss + term
        if not keep_statistics:
            tape._updates.clear()
    return tape, result, loss


def sources_of(layer: Layer, inputs: Inputs) -> dict[str, Tensor]:
    floats = {name: x for name, x in inputs.tensors().items() if x.dtype in FLOATS}
    return floats | {
        f"parameter {n!r}": p for n, p in layer.named_parameters().items() if p.trainable
    }


def outputs_and_gradients(layer: Layer, inputs: Inputs, training: bool) -> Arrays:
    tape, result, loss = record(layer, inputs, training)
    sources = sources_of(layer, inputs)
    found = {} if loss is None else tape.gradients(loss, sources)
    gradients = {f"gradient of {name}": found[x].numpy() for name, x in sources.items() if found}
    return read(result) | gradients


def difference(expected: Arrays, found: Arrays, tolerance: float = 0.0) -> str | None:
    """The first array that is not the same bit for bit, or within `tolerance` of its scale."""
    if list(expected) != list(found):
        return f"expected {list(expected)}, found {list(found)}"
    for name, a in expected.items():
        b = found[name]
        if a.shape != b.shape:
            return f"{name}: shape {a.shape} against {b.shape}"
        problem = _distance(a, b, tolerance) if tolerance else array_difference(a, b)
        if problem:
            return f"{name}: {problem}"
    return None


def _distance(a: NDArray[Any], b: NDArray[Any], tolerance: float) -> str | None:
    x, y = (v.astype(np.promote_types(v.dtype, np.float64)) for v in (a, b))
    # The floor keeps a result that is zero but for rounding from being judged by its own size.
    scale = max(np.abs(x[np.isfinite(x)]).max(initial=0), 0.05)
    allowed = tolerance * scale if a.dtype.kind in "fc" else 0
    far = ~np.isclose(x, y, rtol=0, atol=allowed, equal_nan=True)
    if not far.any():
        return None
    index = tuple(map(int, np.argwhere(far)[0]))
    return (
        f"{far.sum()} of {far.size} values differ, first at {index}: {a[index]} against {b[index]}"
    )


def tolerance_of(layer: Layer, inputs: Inputs) -> float:
    """The tolerance for the narrowest precision in which anything is computed."""
    used = [part.precision or implied(part) for part in layers_in(layer)]
    used += [x.dtype.replace("complex64", "float32") for x in inputs.tensors().values()]
    return max(
        (TOLERANCES[name] for name in used if name in TOLERANCES), default=TOLERANCES["float32"]
    )


def require_layer(layer: object) -> None:
    if not isinstance(layer, Layer):
        raise SettingError(f"expected a layer that has been constructed, found {layer!r:.60}")


@contextmanager
def failing_on_errors() -> Iterator[None]:
    """Turn an error into a failed check. A plain call has shown that the inputs are fine."""
    try:
        yield
    except MindLayersError as error:
        raise AssertionError(
            f"a plain call works, but a later check failed with: {error}"
        ) from error


def require(problem: str | None, context: str) -> None:
    if problem is not None:
        raise AssertionError(f"{context}: {problem}")
