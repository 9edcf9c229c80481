"""Where arrays live and kernels run: NumPy, or CuPy where a GPU works."""

from mindlayers._backends.base import HOST, Backend, IndexRange, to_host
from mindlayers._backends.device import (
    Device,
    current_backend,
    current_device,
    host_only,
    pinned_backend,
    trim_memory,
    use_device,
)

__all__ = [
    "HOST",
    "Backend",
    "Device",
    "IndexRange",
    "current_backend",
    "current_device",
    "host_only",
    "pinned_backend",
    "to_host",
    "trim_memory",
    "use_device",
]
