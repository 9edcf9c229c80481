from typing import Any

from mindlayers._core import scope
from mindlayers._core.layer import Layer
from mindlayers._core.structure import map_leaves
from mindlayers._core.tensor import Tensor


def predict(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with scope.using(scope.tape, None):
        outputs = layer(*args, **kwargs)
    return map_leaves(lambda o: Tensor.numpy(o) if isinstance(o, Tensor) else o, outputs)
