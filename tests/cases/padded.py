"""The layers that pool the steps of padded sequences."""

import numpy as np

from mindlayers import layers as L
from tests.cases import floats, layer_case

MASK = np.array([[1, 1, 1], [1, 1, 0]])

CASES = [
    layer_case(kind.__name__, kind, floats(2, 3, 4), MASK)
    for kind in (L.LastStep, L.MaskedMean, L.MaskedMax)
]
