"""Where arrays live and kernels run.

`base` says what a back end must do, `numpy` and `cuda` do it, and `select` chooses among them.
"""

from mindlayers._backends.base import Backend, IndexRange, to_host
from mindlayers._backends.select import (
    HOST,
    Device,
    backend_of,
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
    "backend_of",
    "current_backend",
    "current_device",
    "host_only",
    "pinned_backend",
    "to_host",
    "trim_memory",
    "use_device",
]
