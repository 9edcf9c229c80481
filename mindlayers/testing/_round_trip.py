"""Saves a layer, loads it in a new process, and compares the two copies."""

import contextlib
import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from mindlayers._backends import current_device, use_device
from mindlayers._core.tensor import Tensor
from mindlayers._errors import DeviceError, MindLayersError
from mindlayers._host.threads import get_threads, set_threads
from mindlayers._layer.files import load
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._module.compare import first_difference
from mindlayers._module.registry import LAYER_TYPES, is_built_in
from mindlayers._module.walk import layers_in
from mindlayers.testing._probe import (
    Arrays,
    Inputs,
    difference,
    failing_on_errors,
    record,
    require,
    require_layer,
    tolerance_of,
)

_IN_NEW_PROCESS = "MINDLAYERS_ROUND_TRIP"
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from mindlayers.testing._round_trip import _examine; _examine(sys.argv[1])"
)
_LEARNING_RATE = 2.0**-6


def assert_round_trip(layer: Layer, /, *inputs: Any, **named: Any) -> None:
    """Check that a saved `layer`, loaded in a new process, is the same model.

    It compares the settings and their types, the weights and how they are shared, and the metadata.
    If you give inputs, it also compares the outputs, before and after a training step on both
    copies. `layer` is left as it was.
    """
    require_layer(layer)
    if _IN_NEW_PROCESS in os.environ:
        return  # a module that is imported for its layers calls this at its top level
    given = Inputs.of(layer, inputs, named) if inputs or named else None
    classes = {type(part) for part in layers_in(layer) if not is_built_in(type(part))}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            layer.save(folder / "model.json", durable=False)
        except MindLayersError as error:
            raise AssertionError(f"the layer cannot be saved: {error}") from error
        behaviour = None if given is None else _behaviour(layer, given)
        with open(folder / "original.pickle", "wb") as file:
            pickle.dump((_source_files(classes), _device_in_use(), get_threads()), file)
            _dump_with_classes((classes, layer, given, behaviour), file)
        done = subprocess.run(
            [sys.executable, "-c", _START, name, *sys.path],
            env={**os.environ, _IN_NEW_PROCESS: "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        verdict = folder / "verdict.txt"
        if not verdict.exists():
            raise AssertionError(f"the new process failed:\n{done.stderr[-4000:]}")
        require(verdict.read_text("utf-8") or None, "the saved and the loaded model differ")


def _device_in_use() -> tuple[str, bool]:
    """The name and the `tf32` with which `use_device` chooses the same engine and card again."""
    device = current_device()
    return "numpy" if device.engine == "numpy" else str(device), device.tf32


def _dump_with_classes(value: Any, file: IO[bytes]) -> None:
    """Pickle a value with the code of any class that the new process could not import."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, cached_property):  # before Python 3.12 it holds a lock
                return cached_property, (obj.func,), {"attrname": obj.attrname}
            return super().reducer_override(obj)

    try:
        Pickler(file).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise AssertionError(
            f"a class cannot be sent to the new process ({error}): define it at the top of a module"
        ) from error


def _source_files(classes: set[type]) -> dict[str, str]:
    names = {base.__module__ for cls in classes for base in cls.__mro__ if not is_built_in(base)}
    files = {
        name: getattr(sys.modules.get(name), "__file__", None) for name in names - {"__main__"}
    }
    return {name: path for name, path in files.items() if path is not None}


def _behaviour(layer: Layer, inputs: Inputs) -> Arrays:
    """The outputs, and the weights and outputs after one training step, which is then undone."""
    parameters = layer.named_parameters()
    before = [(p, p._data) for p in parameters.values()]
    seen = inputs.predict(layer)
    if any(isinstance(part, Graph) and part.training_differences for part in layers_in(layer)):
        return seen  # such a converted model refuses to train
    try:
        with failing_on_errors():
            tape, _, loss = record(layer, inputs, training=True, keep_statistics=True)
        if loss is not None:
            for source, gradient in tape.gradients(loss, parameters).items():
                stepped = Tensor(source - _LEARNING_RATE * gradient, source.dtype)
                source._replace(stepped._data, source.dtype)  # type: ignore[attr-defined]
        after = {name: p.numpy().copy() for name, p in parameters.items()} | inputs.predict(layer)
    finally:
        for parameter, data in before:
            parameter._replace(data, parameter.dtype)
    return seen | {f"after a training step, {name}": array for name, array in after.items()}


def _examine(name: str) -> None:
    """The new process's half: it writes the first difference, or nothing, as its verdict."""
    folder = Path(name)
    with open(folder / "original.pickle", "rb") as file:
        sources, device, threads = pickle.load(file)
        for module, path in sources.items():
            _import(module, path)
        classes, original, inputs, expected = pickle.load(file)
    LAYER_TYPES.update({cls._type: cls for cls in classes})
    set_threads(threads)
    with contextlib.suppress(DeviceError):
        use_device(device[0], tf32=device[1])
    try:
        loaded = load(folder / "model.json")
        problem = first_difference(original, loaded, metadata=True)
        if problem is None and loaded.to_json() != original.to_json():
            problem = "saving it again gives other bytes"
        if problem is None and inputs is not None:
            moved = _device_in_use() != device
            tolerance = tolerance_of(loaded, inputs) if moved else 0.0
            problem = difference(expected, _behaviour(loaded, inputs), tolerance)
    except MindLayersError as error:
        problem = f"in the new process, {error}"
    (folder / "verdict.txt").write_text(problem or "", "utf-8")


def _import(name: str, path: str) -> None:
    """Import a module by name or, as test runners invent names, from its file."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        for cut in (i for i, letter in enumerate(name) if letter == "."):
            sys.modules.setdefault(name[:cut], type(module)(name[:cut]))
        spec.loader.exec_module(module)
