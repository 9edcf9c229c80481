"""What one call of `Trainer.fit` asks for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from mindlayers.training._calls import Asked
from mindlayers.training._hooks import Hook
from mindlayers.training._monitoring import Followed, followed
from mindlayers.training._order import Layout
from mindlayers.training._progress import Progress
from mindlayers.training._ranks import Ranks
from mindlayers.training._run import Run
from mindlayers.training._samples import Samples
from mindlayers.training._scores import Scorer
from mindlayers.training._settings import Settings, settings_of, settings_of_layout
from mindlayers.training._streams import Stream


@dataclass
class Fit:
    run: Run
    ranks: Ranks
    scorer: Scorer
    samples: Samples
    validation: tuple[Scorer, Samples] | None
    layout: Layout
    epochs: int | None
    max_steps: int | None
    hooks: Sequence[Hook]
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int | None
    overwrite: bool
    new_epoch: bool
    progress: Progress
    digests: dict[str, str | None]  # of the data and the validation data, by their scores' prefix
    stream: Stream | None = None  # the batches, if `samples` is only the first of them
    validation_stream: Stream | None = None
    is_over: bool = False  # a callback ended this call before the script was restarted

    def __post_init__(self) -> None:
        self.setup, self.state = self.run
        self.stop_marks = [hook.mark for hook in self.hooks]

    @property
    def data(self) -> Settings:
        """The call's rows and batches, as the log of calls records them."""
        digests = {"rows": self.digests[""], "validation": self.digests.get("val_")}
        return {name: str(v) for name, v in digests.items()} | settings_of_layout(self.layout)

    def asked(self) -> Asked:
        """The call as the log compares it with earlier ones, with the run's present settings."""
        return Asked(self.state.position, settings_of(self.setup), self.data, self.new_epoch)

    def followed(self, monitor: str | None, mode: str) -> Followed:
        maximizes = getattr(self.setup.optimizer, "maximize", False)
        return followed(monitor, mode, self.scorer, self.digests, maximizes)
