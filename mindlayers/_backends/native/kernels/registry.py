"""The table of the engine's kernels, by the names of the reference kernels."""

from mindlayers.compat.kernel import Overrides

KERNELS = Overrides()
replaces = KERNELS.of
