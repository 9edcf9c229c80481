"""Putting the nodes of a graph in an order in which they can run."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from mindlayers._errors import FormatError
from mindlayers.interop._common.records import brief


def topological_order(
    inputs: Sequence[str],
    links: Mapping[str, Sequence[str]],
    place: str,
    visit: Callable[[list[str]], Iterable[str]] = iter,
) -> list[str]:
    """The keys of `links`, each after the nodes that it lists, by Kahn's algorithm.

    `visit` orders the consumers of one node. Cycles and dangling links are refused.
    """
    repeated = [name for name, count in Counter([*inputs, *links]).items() if count > 1]
    if repeated:
        raise FormatError(f"{place}: the node {brief(repeated[0])} is defined twice")
    consumers: dict[str, list[str]] = {name: [] for name in (*inputs, *links)}
    waiting = {}
    for name, sources in links.items():
        distinct = dict.fromkeys(sources)
        waiting[name] = len(distinct)
        for source in distinct:
            if source not in consumers:
                raise FormatError(
                    f"{place}: the node {brief(name)} is fed by {brief(source)},"
                    " which is neither an input nor a node"
                )
            consumers[source].append(name)
    ready = deque(name for name in consumers if not waiting.get(name))
    order = []
    while ready:
        order.append(ready.popleft())
        for name in visit(consumers[order[-1]]):
            waiting[name] -= 1
            if not waiting[name]:
                ready.append(name)
    if len(order) < len(consumers):
        raise FormatError(f"{place}: the nodes {brief(_cycle(links, waiting))} form a cycle")
    return order[len(inputs) :]


def _cycle(links: Mapping[str, Sequence[str]], waiting: Mapping[str, int]) -> list[str]:
    """Walk backwards over the nodes that never became ready until one comes round again."""
    path: dict[str, int] = {}
    name = next(name for name, count in waiting.items() if count)
    while name not in path:
        path[name] = len(path)
        name = next(source for source in links[name] if waiting.get(source))
    return list(path)[path[name] :]


def ancestors(ends: Iterable[str], links: Mapping[str, Sequence[str]]) -> set[str]:
    """The given nodes and all that feed them."""
    found = set(ends)
    pending = list(found)
    while pending:
        new = set(links.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
