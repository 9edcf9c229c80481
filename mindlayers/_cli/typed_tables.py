"""Reads tables whose cells have types already: Parquet, JSON objects and NumPy's named arrays."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindlayers._cli.cells import certain_number, number_array
from mindlayers._cli.choice import Wanted
from mindlayers._cli.spool import BLOCK, Spool, spooled
from mindlayers._cli.workbooks import NEEDS_EXTRA
from mindlayers._errors import FormatError, MindLayersError, SettingError
from mindlayers.serialization.errors import naming_file

PARQUET_START = b"PAR1"
Parts: TypeAlias = Sequence[IO[bytes] | str]  # the files of one Parquet table


class Block(NamedTuple):
    """Some rows of the columns that the model takes, in its order."""

    columns: Sequence[Any]  # lists, or Arrow's arrays
    names: Sequence[str]
    rows: Sequence[int]  # what an error calls each row
    positions: Sequence[int] | None = None  # of the columns in a file of lines

    def place(self, row: int, column: int) -> str:
        name = self.names[column]
        if self.positions is None:
            return f"row {self.rows[row]}, column {name!r:.40}"
        named = f" ({name!r:.40})" * bool(name)
        return f"line {self.rows[row]}, column {self.positions[column] + 1}{named}"


def parquet_blocks(parts: Parts, wanted: Wanted) -> Iterator[Block]:
    """Yield the wanted columns in blocks. By default, all but pandas' index and the kept ones."""
    header: list[str] | None = None
    first = 1  # Rows are counted through all the parts.
    for part in parts:
        named = naming_file(part, "read") if isinstance(part, str) else nullcontext()
        with named, _reading_parquet() as parquet:
            source = parquet.ParquetFile(part)
            if header is None:
                header = source.schema_arrow.names
                index = (source.schema_arrow.pandas_metadata or {}).get("index_columns", [])
                kept = [header[c] for c in wanted.kept.positions(header)]
                usual = [c for c, name in enumerate(header) if name not in index]
                names = [header[c] for c in wanted.chosen(header, usual)]
                read = [*dict.fromkeys([*names, *kept])]
            if not names:
                break
            for name in read:
                if (count := source.schema_arrow.names.count(name)) != 1:
                    raise FormatError(
                        f"expected each column once, found {name!r} again"
                        if count
                        else f"expected the column {name!r:.60}, which the first file has"
                    )
            for batch in source.iter_batches(max(BLOCK // len(read), 1), columns=read):
                wanted.kept.add(zip(*(batch.column(name).to_pylist() for name in kept)))
                yield Block([*map(batch.column, names)], names, range(first, first + len(batch)))
                first += len(batch)
    if first == 1:
        raise FormatError("expected rows of samples, found none")


@contextmanager
def _reading_parquet() -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise SettingError(NEEDS_EXTRA) from None
    try:
        yield pyarrow.parquet
    except MindLayersError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise FormatError(f"expected a Parquet file: {error}") from None


def read_parquet(parts: Parts, wanted: Wanted) -> tuple[Spool, list[str]]:
    """The numbers of a Parquet table, and the names of their columns."""
    names: list[str] = []

    def numbers(block: Block) -> NDArray[Any]:
        names[:] = block.names
        return np.column_stack([_numbers(block, c) for c in range(len(names))])

    return spooled(map(numbers, parquet_blocks(parts, wanted))), names


def _numbers(block: Block, column: int) -> NDArray[Any]:
    cells = block.columns[column]
    values: NDArray[Any] = cells.to_numpy(zero_copy_only=False)
    if values.dtype.kind in "biuf" and not cells.null_count:
        return values
    found = cells.to_pylist()  # Some programs save numbers as text, or as decimals.
    numbers = [certain_number(str(cell).strip(), None, ",") for cell in found]
    if None in numbers:
        row = numbers.index(None)
        cell = "nothing" if found[row] is None else f"{found[row]!r:.40}"
        raise FormatError(
            f"{block.place(row, column)}: expected a number such as 1234.5, found {cell}; correct "
            "it, or pick other columns with --columns"
        )
    return number_array(numbers)


def named_block(table: Any, wanted: Wanted) -> Block:
    """The wanted columns of a list of records, a mapping of columns or a structured array."""
    header = _header(table)
    names = [header[c] for c in wanted.chosen(header, range(len(header)))]
    keep_named(table, wanted, names)
    columns = _columns(table, names)
    return Block(columns, names, range(1, len(columns[0]) + 1))


def keep_named(table: Any, wanted: Wanted, used: list[str]) -> None:
    """Note the cells that go beside the answers, in the order of the rows of the `used` columns."""
    header = _header(table)
    if kept := [header[c] for c in wanted.kept.positions(header)]:
        wanted.kept.add(zip(*_columns(table, [used[0], *kept])[1:]))


def _header(table: Any) -> list[str]:
    if isinstance(table, np.ndarray):
        return list(table.dtype.names or ())
    return list(table[0] if isinstance(table, list) else table)


def _columns(table: Any, names: list[str]) -> list[list[Any]]:
    if isinstance(table, list):
        for row, record in enumerate(table, 1):
            for name in names:
                if not isinstance(record, Mapping) or name not in record:
                    raise FormatError(
                        f"row {row}: expected an object with {name!r}, which may be null, "
                        f"found {json.dumps(record):.60}"
                    )
        return [[record[name] for record in table] for name in names]
    columns = [table[name] for name in names]
    for name, column in zip(names, columns):
        if _row_names(column) != _row_names(columns[0]):
            raise FormatError(f"expected the column {name!r} to have the same rows as {names[0]!r}")
    return [_cells(column, columns[0]) for column in columns]


def _row_names(column: Any) -> Any:
    """The keys of a column as pandas' to_json writes it, or else the number of its cells."""
    return column.keys() if isinstance(column, dict) else len(_cells(column, column))


def _cells(column: Any, first: Any) -> list[Any]:
    if isinstance(column, dict):
        return [column[row] for row in first]
    if isinstance(column, np.ndarray):
        column = np.atleast_1d(column)
        return list(column) if column.dtype.kind == "M" else column.tolist()
    return column if isinstance(column, list) else [column]
