"""A data set of pictures that are sorted into a folder for each class."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from mindlayers._errors import FormatError, MindLayersWarning, SettingError
from mindlayers._module.picture_files import is_picture, pictures_and_others
from mindlayers._module.pictures import PictureSet
from mindlayers.serialization.errors import naming_file

# Operating systems leave these in folders of pictures, so they deserve no warning.
_SYSTEM_FILES = ".ds_store", "desktop.ini", "thumbs.db"
_MOST_NAMED = 20


class ImageFolder(PictureSet):
    """The pictures in `root/CLASS/`, at any depth, each labelled with the name of its class.

    Pass it to `Trainer.fit` or `evaluate` in place of `x` and `y`. Pictures are read a batch at a
    time, and prepared as the model's `metadata["preprocessing"]` says. `predict` takes it too.

    `inputs` lists the paths in order of name, `labels` the class of each, and `classes` the sorted
    names. Item `i` is `(inputs[i], labels[i])`. Give `classes` to use only those folders.

    `left_out` lists hidden files and files that are not pictures, and a warning names them. A
    picture outside the classes' folders, a class with no pictures, and a picture that is linked
    into two classes are refused.
    """

    def __init__(self, root: str | os.PathLike[str], classes: Sequence[str] | None = None) -> None:
        self.root = os.fspath(root)
        with naming_file(self.root, "read"):
            entries = sorted(Path(root).iterdir(), key=lambda entry: entry.name)
        found = [e.name for e in entries if e.is_dir() and not e.name.startswith(".")]
        self.left_out: list[str] = [str(entry) for entry in entries if entry.name not in found]
        self._refuse_unlabelled()
        if not found:
            raise FormatError(f"{self.root}: expected a folder for each class, found none in it")
        if classes is not None and (not len(classes) or not {*classes} <= {*found}):
            raise SettingError(f"classes: expected some of {found!r:.200}, found {classes!r:.200}")
        self.classes: list[str] = [name for name in found if classes is None or name in classes]
        self.inputs = []
        self.labels: list[str] = []
        for name in self.classes:
            paths, others = pictures_and_others(os.path.join(self.root, name))
            self.left_out += others
            self.inputs += paths
            self.labels += [name] * len(paths)
        self._refuse_two_labels()
        self._name_left_out()

    def _refuse_unlabelled(self) -> None:
        """Refuse pictures and broken links that lie beside the classes' folders."""
        for entry in map(Path, self.left_out):
            if entry.name.startswith("."):
                continue
            if not entry.exists():
                raise FormatError(f"{entry}: expected a class's folder, found a broken link")
            if is_picture(str(entry)):
                raise FormatError(
                    f"{entry}: expected each picture inside the folder of its class, as in "
                    f"{os.path.join(self.root, 'cat', entry.name)}; move it there or elsewhere"
                )

    def _name_left_out(self) -> None:
        if paths := [p for p in self.left_out if Path(p).name.lower() not in _SYSTEM_FILES]:
            names, more = ", ".join(paths[:_MOST_NAMED]), len(paths) - _MOST_NAMED
            names += f" and {more:,} more, which .left_out lists" if more > 0 else ""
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
