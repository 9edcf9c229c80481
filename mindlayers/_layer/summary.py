"""The table that `Layer.summary` gives."""

import html
from contextlib import suppress
from typing import Any

from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import stored_size
from mindlayers._errors import TraceError, printable
from mindlayers._module import precision
from mindlayers._module.attributes import attributes_restored
from mindlayers._module.module import Module
from mindlayers._module.raw_routes import symbolic_inputs
from mindlayers._module.tracing import trace_once
from mindlayers._module.walk import walk
from mindlayers._table import aligned_lines
from mindlayers._tree import leaves

_HEADINGS = "Layer", "Type", "Output", "Parameters", "Precision"
_MOST_HTML_ROWS = 500


class Summary(str):
    """Text that shows as a table at a prompt and in a notebook."""

    _rows: list[tuple[str, ...]]  # the headings first
    _totals: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        """The table as HTML. It sets no colours, so that it follows the notebook's theme."""
        headings, *rows = self._rows
        shown = "".join(_html_row("td", row) for row in rows[:_MOST_HTML_ROWS])
        more = len(rows) - _MOST_HTML_ROWS
        note = f"; print the summary to see {more:,} more layers" if more > 0 else ""
        # The classes stop MathJax from typesetting a name with dollar signs in it.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            '<div style="max-height:32em;overflow:auto"><table style="margin:0">'
            f"<thead>{_html_row('th', headings)}</thead><tbody>{shown}</tbody></table></div>"
            f"<p>{self._totals}{note}</p></div>"
        )


def _html_row(element: str, row: tuple[str, ...]) -> str:
    sides = ["left"] * (len(row) - 2) + ["right", "left"]
    cells = (
        f'<{element} style="text-align:{side}">{html.escape(cell)}</{element}>'
        for side, cell in zip(sides, row)
    )
    return f"<tr>{''.join(cells)}</tr>"


def summarize(model: Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> Summary:
    shapes = _output_shapes(model, inputs, named)
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for path, layer in walk(model):
        if isinstance(layer, Module):
            rows.append(_row(path or layer.name or "(model)", layer, shapes.get(id(layer), [])))
    if not shapes:
        rows = [row[:2] + row[3:] for row in rows]
    lines = aligned_lines(rows, right_aligned=[len(rows[0]) - 2])
    rule = "-" * max(map(len, lines))
    totals = _totals(model)
    summary = Summary("\n".join([lines[0], rule, *lines[1:], rule, totals]))
    summary._rows, summary._totals = rows, totals
    return summary


def _output_shapes(
    model: Module, inputs: tuple[Any, ...], named: dict[str, Any]
) -> dict[int, list[str]]:
    """The output shapes of each call of each layer, by the layer's `id`."""
    shapes: dict[int, list[str]] = {}

    def observe(layers: tuple[Any, ...], outputs: Any) -> None:
        tensors = (leaf for leaf in leaves(outputs) if isinstance(leaf, Tensor))
        shapes.setdefault(id(layers[-1]), []).append(" ".join(map(_shape_text, tensors)))

    if not inputs and not named:
        inputs = symbolic_inputs(model) or ()
    if inputs or named:
        with suppress(TraceError), attributes_restored(model):  # Keep the shapes found so far.
            trace_once(model, inputs, named, observer=observe)
    return shapes


def _shape_text(tensor: Tensor) -> str:
    return "?" if tensor._shape is None else f"({', '.join(map(str, tensor._shape))})"


def _row(path: str, layer: Module, shapes: list[str]) -> tuple[str, ...]:
    parameters = layer.parameters()
    kind = type(layer).__name__ + (f" (used {len(shapes)} times)" if len(shapes) > 1 else "")
    frozen = " frozen" if parameters and all(p._frozen for p in parameters) else ""
    compute = layer.precision or precision.implied(layer) or ""
    size = f"{sum(p.size for p in parameters):,}"
    cells = path, kind, " / ".join(dict.fromkeys(shapes)), size, compute + frozen
    return tuple(map(printable, cells))


def _totals(model: Module) -> str:
    parameters = model.parameters()
    values = sum(p.size for p in parameters)
    trainable = sum(p.size for p in parameters if p.trainable)
    size = sum(p.size * stored_size(p.storage) for p in parameters)
    return f"{values:,} parameters, {trainable:,} trainable, {size:,} bytes"
