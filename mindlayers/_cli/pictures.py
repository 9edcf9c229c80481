"""The pictures that a command is given, read as the model asks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mindlayers._errors import FormatError, SettingError
from mindlayers._ir.dims import Shape
from mindlayers._module.module import Module
from mindlayers._module.picture_routes import preparation_for


class Pictures:
    """Picture files that act as one array, and are read a batch at a time.

    `sample` is the shape that the user gave with `--shape`, if any.
    """

    dtype = np.dtype("float32")

    def __init__(self, paths: Sequence[str], model: Module, sample: Shape | None) -> None:
        if sample and (len(sample) != 3 or sample[0] not in (1, 3)):
            found = ",".join(map(str, sample))
            raise SettingError(f"--shape: expected 1,HEIGHT,WIDTH or 3,HEIGHT,WIDTH, found {found}")
        overrides = {"channels": sample[0], "size": sample[1:]} if sample else {}
        self.paths, self.steps = paths, preparation_for(model, 0, overrides)
        self.shape = (len(paths), *self.steps.read(paths[0]).shape)

    def __getitem__(self, rows: slice) -> Any:
        pictures = [self.steps.read(path) for path in self.paths[rows]]
        for path, picture in zip(self.paths[rows], pictures):
            if picture.shape != self.shape[1:]:
                raise FormatError(
                    f"{path}: expected the size of {self.paths[0]}, {self.shape[2:]}, found "
                    f"{picture.shape[1:]}; say --shape to have pictures resized"
                )
        return np.stack(pictures)
