"""Functions on tensors, arrays and symbolic tensors, with gradients, on either device."""

import typing as _typing

from mindlayers.ops._activations import *
from mindlayers.ops._adaptive_pooling import *
from mindlayers.ops._arithmetic import *
from mindlayers.ops._attention import *
from mindlayers.ops._branches import *
from mindlayers.ops._class_losses import *
from mindlayers.ops._complex import *
from mindlayers.ops._convolution import *
from mindlayers.ops._creation import *
from mindlayers.ops._ctc import *
from mindlayers.ops._detection import *
from mindlayers.ops._einsum import *
from mindlayers.ops._embedding import *
from mindlayers.ops._gathering import *
from mindlayers.ops._indexing import *
from mindlayers.ops._joining import *
from mindlayers.ops._logic import *
from mindlayers.ops._loops import *
from mindlayers.ops._losses import *
from mindlayers.ops._noise import *
from mindlayers.ops._norms import *
from mindlayers.ops._padding import *
from mindlayers.ops._pooling import *
from mindlayers.ops._products import *
from mindlayers.ops._quantized import *
from mindlayers.ops._random import *
from mindlayers.ops._recurrent import *
from mindlayers.ops._reductions import *
from mindlayers.ops._resizing import *
from mindlayers.ops._scans import *
from mindlayers.ops._scattering import *
from mindlayers.ops._shaping import *
from mindlayers.ops._statistics import *
from mindlayers.ops._transforms import *

# Type checkers read each module's own `__all__`. They would treat a computed list as empty.
if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))

    def __dir__() -> list[str]:
        return __all__
