"""Neural-network layers that save as JSON and run on CuPy or NumPy."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# Git on Windows checks a symbolic link out as a text file. The folders that the links in this
# package point to are then found beside it.
if os.path.isfile(os.path.join(__path__[0], "compat")):
    __path__.append(os.path.dirname(__path__[0]))

from mindlayers import init, layers, ops
from mindlayers._backends import Device, current_device, trim_memory, use_device
from mindlayers._context.scope import is_training
from mindlayers._core import habits as _habits
from mindlayers._core.custom_gradient import custom_gradient
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import seed
from mindlayers._core.refcount import track_leaks
from mindlayers._core.symbolic import Input
from mindlayers._core.tape import Tape
from mindlayers._core.tensor import Tensor
from mindlayers._errors import (
    DeviceError,
    FormatError,
    FreedError,
    InputError,
    IntegrityError,
    MindLayersError,
    MindLayersWarning,
    SettingError,
    TraceError,
)
from mindlayers._host.threads import get_threads, set_threads
from mindlayers._layer.files import from_json, load
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential
from mindlayers._module.fields import child, param
from mindlayers._module.precision import set_default_precision
from mindlayers._version import __version__ as __version__
from mindlayers.serialization.fields import Above, Max, Min

if TYPE_CHECKING:
    from mindlayers import interop, models, testing, training
    from mindlayers import sklearn as sklearn  # not in __all__, as it needs scikit-learn
    from mindlayers._generation.generate import generate


__all__ = [
    "Above",
    "Device",
    "DeviceError",
    "FormatError",
    "FreedError",
    "Graph",
    "Input",
    "InputError",
    "IntegrityError",
    "Layer",
    "Max",
    "Min",
    "MindLayersError",
    "MindLayersWarning",
    "Parameter",
    "Sequential",
    "SettingError",
    "Tape",
    "Tensor",
    "TraceError",
    "child",
    "current_device",
    "custom_gradient",
    "from_json",
    "generate",
    "get_threads",
    "init",
    "interop",
    "is_training",
    "layers",
    "load",
    "models",
    "ops",
    "param",
    "seed",
    "set_default_precision",
    "set_threads",
    "testing",
    "track_leaks",
    "training",
    "trim_memory",
    "use_device",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Load the larger parts on first use, so that a program starts quickly."""
        if name == "generate":
            return importlib.import_module("mindlayers._generation.generate").generate
        if name in ("interop", "models", "sklearn", "testing", "training"):
            return importlib.import_module(f"mindlayers.{name}")
        raise _habits.missing("module 'mindlayers'", name, _habits.IN_PACKAGE)

    def __dir__() -> list[str]:
        return __all__
