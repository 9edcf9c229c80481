"""Draw docs/performance.svg from the tables of whole networks in docs/performance.md.

python -m benchmarks.chart
"""

from collections.abc import Iterator
from html import escape
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
LABELS, UNIT, ROW, WIDTH = 310, 280, 24, 760  # in pixels; a ratio of 1 is one UNIT long
SERIES = {"1 thread": "#1f6fb2", "2 threads": "#e08a1e"}


def rows(page: str) -> Iterator[tuple[str, list[float]]]:
    """Give each table's heading with no ratios, and then its rows with the compiled engine's."""
    section = page.split("\n## Whole networks\n")[1].split("\n## ")[0]
    for line in section.splitlines():
        if line.startswith("| "):
            name, time, *ratios = (cell.strip() for cell in line.strip("|").split("|"))
            yield name.replace("`", ""), [] if time == "Time" else list(map(float, ratios[:2]))


def shapes(page: str) -> Iterator[str]:
    y = 0
    for number, (name, colour) in enumerate(SERIES.items()):
        x = LABELS + 90 * number
        yield f'<rect x="{x}" y="10" width="10" height="10" fill="{colour}"/>'
        yield f'<text x="{x + 14}" y="19">{name}</text>'
    for number, (name, ratios) in enumerate(rows(page)):
        y = 30 + ROW * number
        weight = "normal" if ratios else "bold"
        place = f'x="{LABELS - 8}" y="{y + 14}" text-anchor="end"'
        yield f'<text {place} font-weight="{weight}">{escape(name)}</text>'
        for top, ratio, colour in zip((y + 1, y + 10), ratios, SERIES.values()):
            size = f'width="{ratio * UNIT:.0f}" height="8"'
            yield f'<rect x="{LABELS}" y="{top}" {size} fill="{colour}"/>'
    yield f'<path d="M{LABELS + UNIT} 26V{y + ROW}" stroke="#333" stroke-dasharray="4 3"/>'
    yield f'<text x="{LABELS + UNIT}" y="19" text-anchor="middle">The peer\'s time</text>'


def chart(page: str) -> str:
    size = f'width="{WIDTH}" height="{40 + ROW * len(list(rows(page)))}"'
    font = 'font-family="sans-serif" font-size="12"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
        f'<rect {size} fill="white"/>',
        *shapes(page),
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(chart(PAGE.read_text("utf-8")), "utf-8")
