"""Putting nodes in an order in which they can run. ONNX Runtime's tools do not always keep one."""

import heapq

from mindlayers.interop._onnx_import.model import Node


def in_running_order(nodes: list[Node]) -> list[Node]:
    """The nodes, each after those that it reads from, and otherwise as they were.

    Nodes that wait for one another come last, where the conversion reports them.
    """
    makers = {name: place for place, node in enumerate(nodes) for name in node.outputs}
    needs = [{makers[name] for name in node.reads() if name in makers} for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for place, earlier in enumerate(needs):
        for maker in earlier:
            followers[maker].append(place)
    ready, order = [place for place, earlier in enumerate(needs) if not earlier], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for place in followers[done]:
            needs[place].remove(done)
            if not needs[place]:
                heapq.heappush(ready, place)
    order += [place for place, earlier in enumerate(needs) if earlier]
    return [nodes[place] for place in order]
