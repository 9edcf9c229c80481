"""The catalogue of layers. Each family lists its own in `__all__`."""

import typing as _typing

from mindlayers._core import habits as _habits
from mindlayers.layers import _lora  # noqa: F401  Files may hold its layers, which add_lora makes.
from mindlayers.layers._activations import *
from mindlayers.layers._affine import *
from mindlayers.layers._attention import *
from mindlayers.layers._audio import *
from mindlayers.layers._augment_colour import *
from mindlayers.layers._augment_geometry import *
from mindlayers.layers._augment_warp import *
from mindlayers.layers._columns import *
from mindlayers.layers._convolution import *
from mindlayers.layers._embedding import *
from mindlayers.layers._image import *
from mindlayers.layers._image_tiles import *
from mindlayers.layers._linear import *
from mindlayers.layers._losses import *
from mindlayers.layers._merging import *
from mindlayers.layers._noise import *
from mindlayers.layers._norms import *
from mindlayers.layers._padding import *
from mindlayers.layers._pooling import *
from mindlayers.layers._recurrent import *
from mindlayers.layers._resizing import *
from mindlayers.layers._sequences import *
from mindlayers.layers._shaping import *
from mindlayers.layers._shared_convolution import *
from mindlayers.layers._tokenizer import *
from mindlayers.layers._transformer import *

# Type checkers read the families' lists, and would take a computed one for empty.
if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))

    def __dir__() -> list[str]:
        return __all__

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _habits.missing(f"module {__name__!r}", name, _habits.IN_LAYERS)
