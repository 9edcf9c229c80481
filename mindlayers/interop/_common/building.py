"""What the importers share while they assemble a graph."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from mindlayers._core.parameter import Parameter
from mindlayers._errors import FormatError, MindLayersError, printable
from mindlayers._layer.layer import Layer
from mindlayers.interop._common.records import brief


def parameter(values: ArrayLike, precision: str) -> Parameter:
    with np.errstate(all="ignore"):
        return Parameter(np.asarray(values, order="C"), precision)


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Report a setting or shape that a layer refuses as a fault of the file, at `place`."""
    try:
        yield
    except FormatError:
        raise
    except MindLayersError as error:
        raise FormatError(f"{place}: {error}") from None


def refuse_unknown(place: str, names: Iterable[str]) -> None:
    listed = sorted(set(names))
    if listed:
        classes = "1 unknown class" if len(listed) == 1 else f"{len(listed)} unknown classes"
        raise FormatError(f"{place}: uses {classes}: {', '.join(map(brief, listed))}")


class Parts:
    """The named parts of a graph. A name that is taken gets a number."""

    def __init__(self) -> None:
        self.by_name: dict[str, Layer | Parameter] = {}
        self._counts: Counter[str] = Counter()

    def add(self, name: str, part: Layer | Parameter) -> str:
        key = stem = printable(name) or "layer"
        while key in self.by_name:
            self._counts[stem] += 1
            key = f"{stem}_{self._counts[stem]}"
        self.by_name[key] = part
        return key
