"""Finding where a loss or its gradient stopped being finite."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mindlayers._backends import current_backend, to_host
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import INEXACT, Array
from mindlayers._errors import MindLayersError
from mindlayers._layer.layer import Layer
from mindlayers._module import walk
from mindlayers._tree import leaves
from mindlayers.training._preflight import rehearsal
from mindlayers.training._samples import Samples, apply
from mindlayers.training._scores import Scorer


class DivergedError(MindLayersError, FloatingPointError):
    """Training stopped because a loss, gradient or weight is not finite. `step` counts from 1."""

    step = 0


def diverged(step: int, finding: str) -> DivergedError:
    error = DivergedError(f"step {step}: {finding}")
    error.step = step
    return error


def is_finite(tensor: Tensor) -> bool:
    backend = current_backend()
    return tensor.dtype not in INEXACT or bool(
        to_host(backend.xp.asarray(backend.xp.isfinite(tensor._on(backend)).all()))
    )


def weights_not_finite(layer: Layer) -> dict[str, Parameter]:
    named = layer.named_parameters().items()
    return {name: weight for name, weight in named if not weight._frozen and not is_finite(weight)}


def find_cause(
    model: Layer, loss: Layer, samples: Samples, rows: Array, noise: NoiseStream
) -> str | None:
    """Run a batch again, changing nothing, and name the first layer that gives NaN or infinity."""
    inputs, targets = samples.split(samples.take(rows))
    failed: list[tuple[str, Layer]] = []
    with rehearsal([model, loss], noise), _noting_failures(model, failed):
        value = Scorer(loss, ()).loss_of(apply(model, inputs), targets)
    if is_finite(value):
        return None
    if failed:
        path, layer = failed[0]
        place = f" at {path!r}" if path else ""
        finding = f"the first layer whose output is not finite is {layer._describe()}{place}"
        if weights := weights_not_finite(layer):
            finding += f", whose {next(iter(weights))!r} is not finite"
    else:
        finding = f"the first output that is not finite is that of the loss, {loss._describe()}"
    row = samples.find_not_finite(rows)
    return finding if row is None else f"{finding}; {row} is not finite"


def find_gradient_cause(
    model: Layer, loss: Layer, samples: Samples, rows: Array, noise: NoiseStream
) -> str | None:
    """Run a batch again, changing nothing, and name the last weight with a bad gradient."""
    inputs, targets = samples.split(samples.take(rows))
    weights = {repr(name): weight for name, weight in model.named_parameters().items()}
    weights |= {f"the loss's {name!r}": weight for name, weight in loss.named_parameters().items()}
    with rehearsal([model, loss], noise) as tape:
        value = Scorer(loss, ()).loss_of(apply(model, inputs), targets)
    gradients = tape.gradients(value, list(dict.fromkeys(weights.values())))
    spoilt = [name for name, w in weights.items() if w in gradients and not is_finite(gradients[w])]
    if not spoilt:
        return None
    reason = samples.find_not_finite(rows)
    return f"the last weight whose gradient is not finite is {spoilt[-1]}; " + (
        f"{reason} is not finite"
        if reason
        else "look in the later layers for a square root, power or logarithm at 0, and add a "
        "small number there. A division by 0 that `where` hides has the same effect"
    )


@contextmanager
def _noting_failures(model: Layer, failed: list[tuple[str, Layer]]) -> Iterator[None]:
    def watched(path: str, layer: Layer) -> Callable[..., Any]:
        forward = layer.forward

        def run(*args: Any, **kwargs: Any) -> Any:
            outputs = forward(*args, **kwargs)
            if not all(is_finite(leaf) for leaf in leaves(outputs) if isinstance(leaf, Tensor)):
                failed.append((path, layer))
            return outputs

        return run

    # Shadowing `forward` for this one pass spares every other call the cost of a hook.
    parts = [(path, part) for path, part in walk.walk(model) if isinstance(part, Layer)]
    try:
        for path, layer in parts:
            layer.__dict__["forward"] = watched(path, layer)
        yield
    finally:
        for _, layer in parts:
            layer.__dict__.pop("forward", None)
