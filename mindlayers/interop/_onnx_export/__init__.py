"""Exporting a model to ONNX: it is traced to ops, and each op has a rule that writes its nodes."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from mindlayers._errors import (
    FormatError,
    MindLayersWarning,
    SettingError,
    TraceError,
    with_article,
)
from mindlayers._layer.layer import Layer
from mindlayers._module.columns import input_name
from mindlayers._module.raw_input import RawInput
from mindlayers._module.raw_routes import raw_readers, symbolic_inputs
from mindlayers._module.walk import walk
from mindlayers._persistence.examples import stored_examples
from mindlayers._persistence.loading import build_model
from mindlayers.layers._columns import Columns
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.reader import Document, read_document
from mindlayers.serialization.sources import name_of

__all__ = ["to_onnx"]


def to_onnx(model: Layer, path: str | os.PathLike[str], example_inputs: Any = None) -> None:
    """Write an ONNX file that predicts as the model does. A failure leaves any old file whole.

    `example_inputs` is an array or an `Input`, a tuple of them, or a dict of them by name. An
    array's first axis stays free if the model allows it. Without examples, the input's shape is
    worked out from the layers, with a warning if that is a guess. If anything cannot be exported,
    one `FormatError` lists all of it.
    """
    if not isinstance(model, Layer):
        raise SettingError(f"to_onnx: expected a layer, found {type(model).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"to_onnx: expected a path, found {type(path).__name__}")
    _export(model, name_of(path), example_inputs, free_all=False)


def export_file(source: str, target: str) -> None:
    """Export a saved model. Its examples, if it has any, show the ranks and types of its inputs."""
    model, examples = _read_with_examples(source)
    _export(model, target, examples, free_all=True)


def _read_with_examples(source: str) -> tuple[Layer, Any]:
    def use(document: Document) -> tuple[Layer, Any]:
        built = build_model(document, examples=document.content.get("examples"))
        if not isinstance(built["model"], Layer):
            raise FormatError("expected a model, but this file holds only a saved Tensor")
        if built["examples"] is None:
            return built["model"], None
        examples = stored_examples(built["examples"])
        return built["model"], examples.named_inputs or examples.inputs or None

    return read_document(source, True, use)


def _numeric_tables(model: Layer) -> dict[str, Columns]:
    """The layer that reads each input that is a table of numbers. Other raw input is refused."""
    from mindlayers.interop._onnx_export.tables import not_numeric

    readers = raw_readers(model)
    for name, part in walk(model):
        if not isinstance(part, RawInput):
            continue
        others = not_numeric(part) if isinstance(part, Columns) else None
        if others == [] and any(part is reader for reader in readers.values()):
            continue
        what = with_article(part._raw_kind) + (f" with text or dates in {others}" if others else "")
        raise FormatError(
            f"{part._describe()}{f' at {name!r}' if name else ''} takes raw input ({what}), "
            "which an ONNX file cannot. Export the part after it, as in "
            "to_onnx(model[1:], path, model[0].predict(rows)) for a Sequential, and give that "
            "file what this layer's predict gives"
        )
    return {name: reader for name, reader in readers.items() if isinstance(reader, Columns)}


def _with_tables(model: Layer, examples: Any, tables: dict[str, Columns]) -> Any:
    """The examples, with the form in which a table reaches `forward` in place of each table."""
    declared = symbolic_inputs(model)
    if declared is not None and (examples is None or len(declared) == len(tables)):
        return declared
    if isinstance(examples, Mapping | None):
        return {**(examples or {}), **{name: layer.input(name) for name, layer in tables.items()}}
    given = examples if isinstance(examples, tuple) else (examples,)
    names = (input_name(model, place) for place in range(len(given)))
    return tuple(tables[n].input(n) if n in tables else x for n, x in zip(names, given))


def _export(model: Layer, path: str, examples: Any, free_all: bool) -> None:
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise FormatError(
            'writing ONNX needs the onnx package: pip install "mindlayers[onnx]"'
        ) from None
    from mindlayers.interop._onnx_export.deduction import ADVICE
    from mindlayers.interop._onnx_export.inputs import signatures
    from mindlayers.interop._onnx_export.lowering import lower
    from mindlayers.interop._onnx_export.writing import write

    if tables := _numeric_tables(model):
        examples = _with_tables(model, examples, tables)
    with naming_file(path, "written"):
        for signature in signatures(model, examples, free_all):
            try:
                graph = lower(model, signature, tables)
                break
            except TraceError as error:
                failure = FormatError(
                    f"cannot be exported, as tracing failed: {error}. If the model needs fixed "
                    "sizes, give them in example_inputs"
                )
            except FormatError as error:
                failure = error
        else:
            raise failure
        write(graph, model, path)
    if signature.is_guess:
        shapes = ", ".join(str(x.shape) for x in signature.tensors)
        warnings.warn(
            f"{model._describe()} works for inputs with different numbers of axes, but an ONNX "
            f"file must fix that number. This one takes {shapes}. {ADVICE}",
            MindLayersWarning,
            stacklevel=3,
        )
    if graph.narrowed:
        warnings.warn(
            f"{', '.join(sorted(graph.narrowed))} will compute in float32, since ONNX Runtime "
            "has nothing wider for them",
            MindLayersWarning,
            stacklevel=3,
        )
