"""The settings of a training run: what is trained, by what, and which score is followed."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal, TypeAlias

from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers.serialization.fields import Max, Min, Size
from mindlayers.training._configured import Configured, Rate
from mindlayers.training._optimizer import Optimizer
from mindlayers.training._scores import Metrics, Scorer

Seed: TypeAlias = Annotated[int, Min(0), Max(2**64 - 1)]


class Setup(Configured):
    """The fields of a `Trainer`, which describes them. A callback may assign them at any step."""

    model: Layer
    loss: Layer
    optimizer: Optimizer
    seed: Seed = 0
    _: KW_ONLY
    metrics: Metrics = ()
    monitor: str | None = None
    mode: Literal["auto", "min", "max"] = "auto"
    patience: Size | None = None
    min_delta: Rate = 0.0
    keep_best: bool = False

    def _validate(self) -> None:
        Scorer(self.loss, self.metrics)

    def _checked(self, name: str, value: Any) -> Any:
        if name == "loss" and callable(value) and not isinstance(value, Layer):
            raise SettingError(
                f"loss: expected a layer such as CrossEntropyLoss(), found {value!r:.60}; "
                "a checkpoint can hold a layer, but not a function or a class"
            )
        return super()._checked(name, value)
