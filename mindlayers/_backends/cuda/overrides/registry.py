"""The table in which a CUDA kernel takes the place of a reference one."""

from mindlayers.compat.kernel import Overrides

OVERRIDES = Overrides()
overrides = OVERRIDES.of
