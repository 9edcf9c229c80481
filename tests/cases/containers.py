import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from tests.cases import floats, layer_case


def tied_chain():
    first = L.Linear(3, 3)
    return ml.Sequential(
        [first, ml.Sequential({"tied": L.Linear(3, 3, weight=first.weight)}), first]
    )


def two_way_graph():
    a, b = ml.Input(("batch", 3)), ml.Input(("batch", 3))
    twice = L.Linear(3, 3)
    gain = ml.Parameter(floats(3))
    hidden = twice(twice(a) * gain) + b
    return ml.Graph({"a": a, "b": b}, {"sum": hidden, "scaled": hidden * np.float32([1, 2, 3])})


CASES = [
    layer_case("Sequential", tied_chain, floats(4, 3)),
    layer_case("Graph", two_way_graph, floats(4, 3), floats(4, 3, seed=1)),
]
