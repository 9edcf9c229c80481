"""The settings of a training run: what is trained, by what, and which score is followed."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers.serialization.fields import Max, Min, Size
from mindlayers.training._averaging import WeightAverage
from mindlayers.training._configured import Configured, Rate
from mindlayers.training._given_scores import held_loss, held_metrics
from mindlayers.training._metrics import Metrics
from mindlayers.training._optimizer import Optimizer
from mindlayers.training._scores import Scorer

Seed: TypeAlias = Annotated[int, Min(0), Max(2**64 - 1)]


class Setup(Configured):
    """The fields of a `Trainer`, which describes them. A callback may assign them at any step."""

    model: Layer
    if TYPE_CHECKING:  # a function, or a dict of losses, is held as a layer
        loss: Layer | Any
    else:
        loss: Layer
    optimizer: Optimizer
    seed: Seed = 0
    _: KW_ONLY
    if TYPE_CHECKING:
        metrics: Metrics | Any = ()
    else:
        metrics: Metrics = ()
    monitor: str | None = None
    mode: Literal["auto", "min", "max"] = "auto"
    patience: Size | None = None
    min_delta: Rate = 0.0
    keep_best: bool = False
    average: WeightAverage | None = None

    def _validate(self) -> None:
        Scorer(self.loss, self.metrics)

    def _checked(self, name: str, value: Any) -> Any:
        if name in ("loss", "metrics"):
            try:
                value = held_loss(value) if name == "loss" else held_metrics(value)
            except SettingError as error:
                raise SettingError(f"{name}: {error}") from None
        return super()._checked(name, value)
