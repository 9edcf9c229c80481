"""What the user and the model say about a table, and which of its columns that chooses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mindlayers._cli.cells import is_number, name_key
from mindlayers._cli.spool import Values
from mindlayers._core.frames import find_columns
from mindlayers._errors import FormatError, InputError


@dataclass(frozen=True)
class TableOptions:
    """What the user says where a CSV file or a sheet is ambiguous."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None
    skip: frozenset[int] = frozenset()  # the numbers of lines that are left out
    skip_empty: bool = False
    empty_samples: bool = False  # whether a row without values is a sample
    find_totals: bool = True
    date_format: str | None = None
    sheet: str | None = None
    is_workbook: bool = False  # if so, each line is one row, even if a cell has a line break
    # What is wrong with cells of a workbook, by row and column from 0.
    faults: Mapping[tuple[int, int], str] = field(default_factory=dict)


class Kept:
    """The cells that `--keep` puts beside each answer. The readers add them as they go."""

    def __init__(self, picked: Sequence[str] = ()) -> None:
        self.picked, self.names, self.rows = picked, list(picked), Values()

    def positions(self, header: Sequence[str]) -> list[int]:
        """The kept columns. Their names are noted as this header spells them."""
        try:
            found = _picked(self.picked, header, "--keep")
        except InputError as error:
            raise FormatError(f"--keep: {error}") from None
        self.names = [header[c] or f"column {c + 1}" for c in found]
        return found

    def add(self, rows: Iterable[Sequence[Any]]) -> None:
        if self.picked:
            self.rows.extend(rows)


@dataclass(frozen=True)
class Wanted:
    """What is known about the columns that one input of the model takes."""

    picked: Sequence[str] | None = None  # by --columns: names, or numbers from 1
    names: Sequence[str] | None = None  # by the model
    width: int | None = None
    is_guess: bool = False  # whether a table without these names may still fit
    kept: Kept = field(default_factory=Kept)

    def sought(self, width: int) -> list[str]:
        """The `name_key` of each name that a header of this many cells should hold."""
        picked = [w for w in self.picked or () if not (w.isdecimal() and 0 < int(w) <= width)]
        return [*map(name_key, picked or self.names or ())]

    def positions(self, header: Sequence[str]) -> list[int] | None:
        """The wanted columns, or None if neither the user nor the model names any.

        In `header`, a column without a name is "".
        """
        spelled = {name_key(n): n for n in self.picked or self.names or () if is_number(n)}
        header = [spelled.get(name_key(name), name) for name in header]
        try:
            if self.picked:
                return _picked(self.picked, header, "--columns")
            return find_columns(self.names, header) if self.names and any(header) else None
        except InputError as error:
            if self.is_guess and not self.picked:
                return None
            raise FormatError(f"{error}; --columns picks columns by name or by number") from None

    def chosen(self, header: Sequence[str], usual: Iterable[int]) -> list[int]:
        """The wanted columns, or else the `usual` ones without those that `--keep` names."""
        if (found := self.positions(header)) is not None:
            return found
        found, kept = list(usual), self.kept.positions(header)
        return found if len(found) == self.width else [c for c in found if c not in kept] or found


def _picked(picked: Sequence[str], header: Sequence[str], option: str) -> list[int]:
    """The position of each picked column. A word is a name if there is one, and else a number."""
    numbered = {str(column + 1): column for column in range(len(header))}
    names = [word for word in picked if word in header or word not in numbered]
    found = numbered | dict(zip(names, find_columns(names, header)))
    for word in names:
        if len(names) < len(picked) and numbered.get(word, found[word]) != found[word]:
            raise FormatError(
                f"{word} in {option} could be column {word}, or the name of column "
                f"{found[word] + 1}; give a name for every column"
            )
    return [found[word] for word in picked]
