"""For a model that gives a dict: which output each loss and metric reads."""

from typing import Any, NamedTuple

from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._layer.layer import Layer
from mindlayers.training._tokens import without_padded_frames
from mindlayers.training._weighting import is_own, one_number


class LossPerOutput(Layer):
    """The sum of a loss for each named output, times its factor."""

    losses: dict[str, Layer]
    factors: dict[str, float]

    def forward(self, outputs: Any, targets: Any) -> Tensor:
        first, *others = (
            one_number(term.layer, *term.given(outputs, targets)) * term.factor
            for term in terms_of(self)
        )
        return sum(others, first)

    def _describe(self) -> str:
        return f"the losses of {list(self.losses)}"


class Term(NamedTuple):
    """A loss or a metric that is a layer, and the name of the output that it reads."""

    layer: Layer
    output: str | None = None
    factor: float = 1.0

    def given(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """What the layer is called with. A user's layer gets whole dicts, unless it has a name."""
        if self.output is None and is_own(self.layer):
            return outputs, targets
        return chosen(without_padded_frames(self.layer, outputs), targets, self.output)


def terms_of(loss: Layer) -> list[Term]:
    if isinstance(loss, LossPerOutput):
        return [Term(layer, name, loss.factors[name]) for name, layer in loss.losses.items()]
    return [Term(loss)]


def chosen(outputs: Any, targets: Any, name: str | None) -> tuple[Any, Any]:
    """The output of this name, and its target. Without a name, the one that is clearly meant."""
    if not isinstance(outputs, dict):
        if name is not None:
            raise InputError(
                f"expected the model to give a dict that holds {name!r}, found no dict"
            )
        return outputs, target_for(targets, None)
    if name is None and (name := usual_output(outputs, targets)) is None:
        first = next(iter(outputs), "name")
        raise InputError(
            f"the model gives {list(outputs)}, so say which one is scored: give losses by name, as "
            f"in {{{first!r}: MSELoss()}}, and metrics as in '{first}.mae'. A function of your own "
            "is given the whole dict"
        )
    if name not in outputs:
        raise InputError(f"expected the model to give {name!r}, found {list(outputs)}")
    return outputs[name], target_for(targets, name)


def usual_output(outputs: dict[str, Any], targets: Any) -> str | None:
    """The output that the only target is named after, or "logits", or the only output."""
    named = list(targets) if isinstance(targets, dict) else []
    candidates = [*named, "logits", *(outputs if len(outputs) == 1 else ())]
    return None if len(named) > 1 else next((n for n in candidates if n in outputs), None)


def target_for(targets: Any, name: str | None) -> Any:
    if not isinstance(targets, dict):
        return targets
    if name in targets:
        return targets[name]
    if len(targets) != 1:
        wanted = "one target" if name is None else f"a target named {name!r}"
        raise InputError(f"expected {wanted}, found {list(targets)}")
    return next(iter(targets.values()))


def check_targets(loss: Layer, targets: Any) -> None:
    """Refuse targets that a dict of losses would share among its outputs, or leave unused."""
    if isinstance(loss, LossPerOutput):
        names, is_dict = list(loss.losses), isinstance(targets, dict)
        if set(targets) != set(names) if is_dict else len(names) > 1:
            found = list(targets) if is_dict else "no dict"
            raise InputError(f"expected a dict of targets named {names}, found {found}")
