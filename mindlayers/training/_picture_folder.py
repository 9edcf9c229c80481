"""A data set of pictures that are sorted into a folder for each class."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from mindlayers._errors import FormatError, MindLayersWarning, SettingError
from mindlayers._module.picture_files import files_of, is_picture
from mindlayers.serialization.errors import naming_file


class ImageFolder:
    """The pictures in `root/CLASS/`, at any depth, each labelled with the name of its class.

    Pass it to `Trainer.fit` or `evaluate` in place of `x` and `y`. Pictures are read a batch at a
    time, and prepared as the model's `metadata["preprocessing"]` says.

    `inputs` lists the paths in order of name, `labels` the class of each, and `classes` the sorted
    names. Item `i` is `(inputs[i], labels[i])`. Give `classes` to use only those folders.

    A warning names hidden files and files that are no pictures. A picture outside the classes'
    folders, a class with no pictures, and a picture that is linked into two classes are refused.
    """

    def __init__(self, root: str | os.PathLike[str], classes: Sequence[str] | None = None) -> None:
        self.root = os.fspath(root)
        with naming_file(self.root, "read"):
            entries = sorted(Path(root).iterdir(), key=lambda entry: entry.name)
        found = [e.name for e in entries if e.is_dir() and not e.name.startswith(".")]
        self._check_loose([entry for entry in entries if entry.name not in found])
        if not found:
            raise FormatError(f"{self.root}: expected a folder for each class, found none in it")
        if classes is not None and (not len(classes) or not {*classes} <= {*found}):
            raise SettingError(f"classes: expected some of {found!r:.200}, found {classes!r:.200}")
        self.classes: list[str] = [name for name in found if classes is None or name in classes]
        self.inputs: list[str] = []
        self.labels: list[str] = []
        for name in self.classes:
            paths = files_of(os.path.join(self.root, name))
            self.inputs += paths
            self.labels += [name] * len(paths)
        self._refuse_two_labels()

    def _check_loose(self, entries: list[Path]) -> None:
        """Refuse pictures and broken links that lie beside the classes, and name the rest."""
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not entry.exists():
                raise FormatError(f"{entry}: expected a class's folder, found a broken link")
            if is_picture(str(entry)):
                raise FormatError(
                    f"{entry}: expected each picture inside the folder of its class, as in "
                    f"{os.path.join(self.root, 'cat', entry.name)}; move it there or elsewhere"
                )
        if entries:
            names = ", ".join(map(str, entries))
            warnings.warn(f"left out as hidden or not pictures: {names}", MindLayersWarning, 3)

    def _refuse_two_labels(self) -> None:
        first_rows: dict[str, int] = {}
        for row, path in enumerate(self.inputs):
            first = first_rows.setdefault(os.path.realpath(path), row)
            if self.labels[first] != self.labels[row]:
                raise FormatError(
                    f"{path}: expected one class for each picture, but this is the same file as "
                    f"{self.inputs[first]}; remove the link"
                )

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, row: int) -> tuple[str, str]:
        return self.inputs[row], self.labels[row]

    def __repr__(self) -> str:
        return f"<ImageFolder {self.root!r}: {len(self):,} pictures of {len(self.classes)} classes>"
