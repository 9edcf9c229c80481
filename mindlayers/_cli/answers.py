"""Predictions as a table with a header: each sample's kept cells, then its class or numbers."""

import csv
import io
import json
import math
import os
import re
import sys
import warnings
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from mindlayers._cli import results
from mindlayers._cli._output import shown
from mindlayers._cli.cells import marks_that_fit
from mindlayers._cli.choice import Kept
from mindlayers._cli.classes import Ranking
from mindlayers._cli.spool import blocks
from mindlayers._errors import MindLayersWarning, SettingError
from mindlayers.serialization.atomic import atomic_write
from mindlayers.serialization.errors import naming_file

TEXT_SUFFIXES = ".csv", ".json"

_FORMULA = re.compile(r"\s*[-+=@].*\w", re.S)
_HEADING = re.compile(r"(class|classes|probability|score)(_.+)?")


class Answers:
    """A table with a row for each sample: its `top` classes, or numbers if `ranking` is None."""

    def __init__(
        self, outputs: results.Outputs, kept: Kept, ranking: Ranking | None, top: int | None
    ) -> None:
        self._outputs, self._kept, self._ranking, self._top = outputs, kept, ranking, top
        for name, y in outputs.items() if kept.picked else ():
            if y.shape[:1] != (len(kept.rows),):
                raise SettingError(
                    f"--keep needs an answer for each of the {len(kept.rows)} rows, but the "
                    f"output {name!r} has the shape {y.shape}; leave --keep out"
                )
        own = ranking.headings(top) if ranking else [*chain(*map(_headings, outputs.items()))]
        while not {*kept.names}.isdisjoint(own):  # as when the true class is kept
            own = [f"predicted_{name}" if name in kept.names else name for name in own]
        self._header = [*kept.names, *own]

    def _rows(self) -> Iterator[list[Any]]:
        if self._ranking is not None:
            answers = self._ranking.rows(self._top)
        else:
            answers = ([*chain(*parts)] for parts in zip(*map(_numbers, self._outputs.values())))
        kept: Any = self._kept.rows if self._kept.picked else repeat(())
        return ([*cells, *answer] for cells, answer in zip(kept, answers))

    def show(self, as_json: bool) -> None:
        sys.stdout.writelines(self._json_text() if as_json else self._csv_text(for_terminal=True))

    def write(self, path: str, overwrite: bool) -> None:
        is_json = Path(path).suffix.lower() == ".json"
        with naming_file(path, "written"):
            if not overwrite and not self._could_have_written(path, is_json):
                results.check_earlier_result(self._outputs, path)
            with atomic_write(path) as file:
                pieces = self._json_text() if is_json else self._csv_text(for_terminal=False)
                file.writelines(piece.encode(errors="backslashreplace") for piece in pieces)

    def _could_have_written(self, path: str, is_json: bool) -> bool:
        """Whether the file has this table's header, or another that lists only classes."""
        if not os.path.isfile(path):
            return False
        with open(path, encoding="utf-8", errors="replace", newline="") as file:
            text = file.read(1 << 16)
        if is_json:
            header = re.findall(r'"((?:[^"\\]|\\.)*)": ', "".join(text.split("\n")[1:2]))
            return text[:3] == "[\n{" and header == [json.dumps(n)[1:-1] for n in self._header]
        header = next(csv.reader(io.StringIO(text)), [])
        own = [name for name in header if name not in self._kept.names]
        return header == self._header or (len(own) > 1 and all(map(_HEADING.fullmatch, own)))

    def _csv_text(self, for_terminal: bool) -> Iterator[str]:
        guarded = 0
        for row in chain([self._header], self._rows()):
            texts = []
            for value in row:
                text = "" if value is None else str(value)
                if isinstance(value, str):
                    if _FORMULA.match(text) and not marks_that_fit(text.strip()):
                        text, guarded = "'" + text, guarded + 1
                    text = shown(text) if for_terminal else text
                texts.append(_quoted(text))
            yield (",".join(texts) or '""') + "\n"
        if guarded:
            warnings.warn(
                f"a ' was put before {guarded} cell(s) that a spreadsheet would run as formulas; "
                "write JSON to get them unchanged",
                MindLayersWarning,
                stacklevel=1,
            )

    def _json_text(self) -> Iterator[str]:
        separator = "[\n"
        for row in self._rows():
            yield separator + json.dumps(dict(zip(self._header, map(_plain, row))))
            separator = ",\n"
        yield "[]\n" if separator == "[\n" else "\n]\n"


def _quoted(text: str) -> str:
    """Quote a cell if needed. Semicolons and tabs need it too, as spreadsheets split at them."""
    return '"' + text.replace('"', '""') + '"' if re.search('[",;\t\r\n]', text) else text


def _headings(output: tuple[str, Any]) -> list[str]:
    name, width = output[0], math.prod(output[1].shape[1:])
    return [name] if width == 1 else [f"{name}_{column}" for column in range(width)]


def _numbers(array: Any) -> Iterator[Any]:
    for block in blocks(array):
        yield from (block.astype(int) if block.dtype == bool else block).reshape(len(block), -1)


def _plain(value: Any) -> Any:
    return results.plain(value) if isinstance(value, float | np.number) else value
