"""The catalogue of layers. Each family lists its own in `__all__`."""

from mindlayers.layers._activations import *
from mindlayers.layers._affine import *
from mindlayers.layers._attention import *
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
from mindlayers.layers._shaping import *
from mindlayers.layers._shared_convolution import *
from mindlayers.layers._transformer import *
