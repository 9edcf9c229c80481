"""The wires beside a block's rows. Each result keeps to a lane until its last use.

Each row has a picture whose lanes run on to its foot, so wires stay joined when rows unfold.
"""

from collections.abc import Iterator

from mindlayers._cli.report.markup import Markup, tag
from mindlayers._cli.report.nodes import Node

_MOST_LANES = 16
_PITCH = 14
_MIDDLE = 17  # half the height of a row's head in page.css
_COLOURS = 5


def wires(nodes: list[Node]) -> Iterator[Markup]:
    """A picture for each node, all of one width."""
    last_use = {source: node for node in nodes for source in node.sources}
    lanes: dict[Node, int] = {}
    rows = []
    for node in nodes:
        arriving = sorted({lanes[source] for source in node.sources if source in lanes})
        for source in node.sources:
            if last_use[source] is node and not source.exits:
                lanes.pop(source, None)
        passing = set(lanes.values())
        # The last lane is never kept, so that a node always has somewhere to stand.
        own = next(n for n in [*arriving, *range(_MOST_LANES)] if n not in passing)
        goes_on = (node in last_use or node.exits) and own < _MOST_LANES - 1
        if goes_on:
            lanes[node] = own
        rows.append((own, arriving, passing, goes_on))
    width = _x(max((own for own, *_ in rows), default=0)) + _PITCH
    for node, (own, arriving, passing, goes_on) in zip(nodes, rows):
        yield tag(
            "svg.wires",
            (_down(lane, 0) for lane in sorted(passing)),
            (_into(lane, own) for lane in arriving),
            goes_on and _down(own, _MIDDLE),
            tag(
                f"circle.{_colour(own)}", cx=_x(own), cy=_MIDDLE, r=3 if node.role == "op" else 4.5
            ),
            width=width,
            aria_hidden="true",
        )


def _x(lane: int) -> int:
    return 12 + lane * _PITCH


def _colour(lane: int) -> str:
    return f"lane{lane % _COLOURS}"


def _down(lane: int, top: int) -> Markup:
    return tag(f"line.{_colour(lane)}", x1=_x(lane), y1=top, x2=_x(lane), y2="100%")


def _into(lane: int, own: int) -> Markup:
    start, end = _x(lane), _x(own)
    bend = start + 10 * ((end > start) - (end < start))
    path = f"M{start} 0V{_MIDDLE - 10}Q{start} {_MIDDLE} {bend} {_MIDDLE}H{end}"
    return tag(f"path.{_colour(lane)}", d=path)
