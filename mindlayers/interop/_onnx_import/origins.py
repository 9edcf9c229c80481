"""What a file shows of the network that it was exported from: its weights and its modules."""

import re
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from mindlayers.interop._onnx_import.model import Body, Known

# The names that exporters make up: "val_12", "onnx::Mul_7", "/Constant_output_0", "const_fold__3".
_MADE_UP = re.compile(r"(?i)val_\d+|[\d_]+|.*const.*|onnx::.*|scalar_tensor.*|_?(to_copy|v_).*")

# What PyTorch's modules commonly call the tensors that they store and do not train.
_BUFFERS = re.compile(r"(.*[._])?(inv_freq|(cos|sin)_cached|mask|mean|std)|(.*\.)?pe")


def is_made_up(name: str) -> bool:
    return bool(_MADE_UP.fullmatch(name))


def looks_learned(known: Known) -> bool:
    """Tell a weight from a stored constant, as ONNX keeps both in initializers."""
    values = known.array.reshape(-1)
    if not known.is_float or not values.size or _BUFFERS.fullmatch(known.name):
        return False
    if len(np.unique(values[:: len(values) // 61 + 1])) > 2:
        return True
    distinct = np.unique(values)
    if not np.isfinite(distinct).all():
        return False
    if len(distinct) == 1:
        return not is_made_up(known.name)
    return len(distinct) > 2 or values.size == 2 or 0 not in distinct  # else it is a mask


def find_weights_among_constants(body: Body) -> None:
    """Some exporters, such as Paddle's, write every weight as a Constant node."""
    for node in body.nodes:
        value = node.attributes.get("value") if node.operator == "Constant" else None
        if isinstance(value, Known) and looks_learned(value):
            value.is_weight = bool(np.ptp(value.array))


def follow_pytorchs_record(graph: GraphProto, body: Body) -> None:
    """PyTorch's newer exporter says what was a parameter, and what it folded each tensor from."""
    signature = _property(graph, "pkg.torch.export.ExportedProgram.graph_signature")
    if not signature:
        return
    kinds = {name: kind for kind, name in re.findall(r": (\w+) target='([^']*)'", signature)}
    # A tensor that the exporter rewrote has its parameter's name, perhaps with an ending.
    learned = tuple(f"{name}_" for name, kind in kinds.items() if kind == "PARAMETER")
    for info in graph.value_info:
        known = body.initializers.get(name := str(info.name))
        if known is None or not known.is_float:
            continue
        if name in kinds:
            known.is_weight = kinds[name] == "PARAMETER"
        elif folded := _property(info, "pkg.onnxscript.optimizer.folded_from"):
            known.is_weight &= any(f"{source}_".startswith(learned) for source in _quoted(folded))


def scope_of(node: NodeProto) -> str:
    """The module that a node came from, as either of PyTorch's exporters records it."""
    if scopes := _property(node, "pkg.torch.onnx.name_scopes"):
        return ["", *_quoted(scopes)[:-1]][-1]
    parts = [part for part in str(node.name).split("/")[:-1] if part]
    # "/layer1/layer1.0/conv/Conv" is in the module "layer1.0.conv".
    following = [*parts[1:], ""]
    return ".".join(a for a, b in zip(parts, following) if not b.startswith(f"{a}."))


def _property(message: Any, key: str) -> str:
    return next((str(entry.value) for entry in message.metadata_props if entry.key == key), "")


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)
