"""Import of the `.keras` and `.h5` files that Keras 2 and 3 write."""

from collections.abc import Callable, Mapping
from typing import Any

from mindlayers._errors import FormatError, SettingError
from mindlayers._layer.graph import Graph
from mindlayers._module import precision
from mindlayers.interop._common.cursor import Source, open_source
from mindlayers.interop._keras.config import read_model
from mindlayers.interop._keras.files import read_keras_file
from mindlayers.interop._keras.site import Build, as_format_errors
from mindlayers.interop._keras.support import choose_rules, precision_of
from mindlayers.interop._keras.weights import assign_weights
from mindlayers.interop._keras.wiring import build_graph


def from_keras(
    path: Source,
    *,
    replacements: Mapping[str, Callable[..., Any]] | None = None,
    max_bytes: int | None = None,
) -> Graph:
    """Open a `.keras` or `.h5` model of Keras 2 or 3, from a path, bytes or a binary file.

    The result takes and gives arrays in Keras's layout, and its parts have their Keras names.

    Code in the file is never run, so each `Lambda`, custom layer and custom activation needs an
    entry in `replacements`. Its key is the name or the class, and its value is a layer or a
    function of tensors. `max_bytes` is the most that the file may expand to.
    """
    given = {} if replacements is None else replacements
    if not isinstance(given, Mapping) or not all(map(callable, given.values())):
        raise SettingError(
            f"replacements: expected a dict of layers or functions by name, found {given!r:.60}"
        )
    with open_source(path, max_bytes) as source:
        file = read_keras_file(source)
    try:
        with as_format_errors(f"{file.place}: the model's description"):
            model = read_model(file.description, file.version)
            rules = choose_rules(model, given, file)
        with as_format_errors(f"{file.place}: the weights"):
            assign_weights(model, rules, file)
        build = Build(file.place, file.version, precision_of(model), rules, given)
        with precision.inheriting():
            return build_graph(model, build)
    except RecursionError:
        raise FormatError(f"{file.place}: the model is nested too deeply") from None
