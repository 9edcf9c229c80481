"""The work after a step's backward pass, described so that it can be replayed with that pass."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array


class Ending(NamedTuple):
    """The end of a training step, such as the optimiser's update.

    `function` takes what the pass reports, its gradients, and stand-ins for `tensors`. It gives new
    arrays, and alters nothing but `changes`. The first holds one integer, and the running
    statistics move only if that is zero. `Work` explains the other fields.
    """

    function: Callable[[Any, list[Array], list[Tensor]], list[Array]]
    tensors: Sequence[Tensor]
    key: Hashable
    numbers: Sequence[float]
    changes: Sequence[Array]
