"""The catalogue of layers. Each family lists its own in `__all__`.

A family is imported when a program or a file first needs it, so that a program starts quickly.
"""

import typing as _typing

from mindlayers._core import habits as _habits
from mindlayers._module import registry as _registry

# They are searched in this order, so the commonest come first. `lora` has no public names, but
# files may hold its layers.
_FAMILIES = """
    linear activations convolution norms pooling shaping noise merging affine padding embedding
    attention transformer recurrent sequences resizing image losses lora columns tokenizer audio
    augment_colour augment_geometry augment_warp image_tiles shared_convolution
"""
_registry.FAMILIES[:] = [f"{__name__}._{family}" for family in _FAMILIES.split()]

if _typing.TYPE_CHECKING:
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
else:

    def __dir__() -> list[str]:
        families = _registry.imported_families()
        return sorted(name for family in families for name in getattr(family, "__all__", ()))

    def __getattr__(name: str) -> _typing.Any:
        if name == "__all__":
            return __dir__()
        for family in () if name.startswith("_") else _registry.imported_families():
            if name in getattr(family, "__all__", ()):
                return globals().setdefault(name, getattr(family, name))
        raise _habits.missing(f"module {__name__!r}", name, _habits.IN_LAYERS)
