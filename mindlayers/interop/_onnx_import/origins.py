"""What the names of tensors and nodes reveal about the network that a file was exported from."""

import re
from collections.abc import Mapping

from mindlayers.interop._onnx_import.flow import Flow

# The names that exporters make up: "val_12", "onnx::Mul_7", "/Expand_output_0", "const_fold__3".
_MADE_UP = re.compile(
    r"(?i)val_\d+|[\d_]+|(.*[^a-z])?const(ant)?([^a-z].*)?|onnx::.*|.*_output_\d+"
    r"|scalar_tensor.*|_?(to_copy|v_)([\d_]*)"
)
# TensorFlow names a variable after the op that reads it, and Paddle numbers its parameters.
_VARIABLE = re.compile(r"ReadVariableOp|/resource\b|\.[wb]_\d+")
# A literal is named after the operand that it is in TensorFlow, and after its node in PyTorch.
_LITERAL = re.compile(r"/[xy]:0$|_recip:0$|/Constant(_\d+)?_output_0$")
_BATCH_NORM = re.compile(r"/batchnorm/|FusedBatchNorm")


def is_made_up(name: str) -> bool:
    return bool(_MADE_UP.fullmatch(name))


def is_variable(name: str) -> bool:
    return bool(_VARIABLE.search(name))


def is_literal(name: str) -> bool:
    return bool(_LITERAL.search(name))


def is_from_batch_norm(name: str) -> bool:
    """Whether this is the factor or the summand into which TensorFlow turns a batch norm."""
    return bool(_BATCH_NORM.search(name))


def exporter_of(producer: str, flow: Flow) -> str:
    """The tool that exported the file. Optimisers overwrite `producer`, but not tensors' names."""
    if any(name.startswith("onnx::") for name in flow.names):
        return "pytorch"
    return "tf2onnx" if any("ReadVariableOp" in name for name in flow.stored) else producer


def scope_of(name: str, notes: Mapping[str, str]) -> str:
    """The module that a node came from, as either of PyTorch's exporters records it."""
    if scopes := notes.get("pkg.torch.onnx.name_scopes"):
        return ["", *quoted(scopes)[:-1]][-1]
    parts = [part for part in name.split("/")[:-1] if part]
    # "/layer1/layer1.0/conv/Conv" is in the module "layer1.0.conv".
    following = [*parts[1:], ""]
    return ".".join(a for a, b in zip(parts, following) if not b.startswith(f"{a}."))


def join_repeated_calls(flow: Flow) -> None:
    """Give all calls of a module one scope. PyTorch's older exporter writes "fc", then "fc_1"."""
    scopes = {node.scope for node in flow.nodes}
    owners = {name.rpartition(".")[0] for name in flow.stored}
    for node in flow.nodes:
        call = re.fullmatch(r"(.+)_(\d+)", node.scope)
        if call and call[1] in scopes and node.scope not in owners:
            node.scope, node.repeat = call[1], int(call[2])


def quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)
