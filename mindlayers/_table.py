"""Laying out rows of text in columns."""

from collections.abc import Container, Sequence


def aligned_lines(rows: Sequence[Sequence[str]], right_aligned: Container[int] = ()) -> list[str]:
    """One line for each row, with every column as wide as its widest cell.

    >>> aligned_lines([("name", "size"), ("bias", "8")], right_aligned=[1])
    ['name  size', 'bias     8']
    """
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(
            cell.rjust(width) if column in right_aligned else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in rows
    ]
