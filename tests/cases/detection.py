import numpy as np

from mindlayers import ops
from tests.cases import floats, op_case

BOXES = np.float32(
    [[0, 0, 2, 2], [0, 0.25, 2, 2], [1.5, 0.5, 5, 4.25], [3, 3, 4, 4], [-2, 1, 3, 9]]
)

CASES = [
    op_case(
        "non_max_suppression",
        lambda scores: ops.non_max_suppression(BOXES[None], scores, 3, 0.5, -1.5),
        floats(1, 2, 5),
        gradients=False,
    ),
    op_case(
        "roi_align",
        lambda x: ops.roi_align(x, BOXES, np.array([0, 1, 1, 0, 1]), (2, 3)),
        floats(2, 3, 6, 7),
    ),
]
