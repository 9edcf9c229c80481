"""What files rely on in each op and layer type: names, the number of inputs, and defaults."""

import inspect
import json

from mindlayers._core.op import OPS
from mindlayers._module.registry import all_layer_types, is_built_in
from tests.golden import FOLDER

PATH = FOLDER / "signatures.json"
REQUIRED = "required"


def of_op(op):
    spec = inspect.getfullargspec(op.function)
    return {
        "inputs": "any number" if spec.varargs else len(spec.args) - 1,
        "settings": {
            name: repr(op.defaults[name]) if name in op.defaults else REQUIRED
            for name in op.setting_types
        },
    }


def default_of(field):
    return REQUIRED if field.required else repr(None if field.rule else field.default_value())


def of_layer(cls):
    return {
        "settings": {
            name: default_of(field)
            for name, field in cls._fields.items()
            if name not in ("name", "precision")
        }
    }


def current():
    ops = {f"op {name}": of_op(op) for name, op in OPS.items() if is_built_in(op.function)}
    layers = {
        f"{name} v{cls._version}": of_layer(cls)
        for name, cls in all_layer_types().items()
        if is_built_in(cls)
    }
    return ops | layers


def recorded():
    return json.loads(PATH.read_text("utf-8")) if PATH.exists() else {}


def record_new():
    """Adds types and settings, and changes nothing that is there."""
    signatures = recorded()
    for name, now in current().items():
        was = signatures.setdefault(name, now)
        optional = {key: value for key, value in now["settings"].items() if value != REQUIRED}
        was["settings"] |= optional | was["settings"]
    lines = (f"{json.dumps(name)}: {json.dumps(signatures[name])}" for name in sorted(signatures))
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
