"""Working out how the original trained: what is a weight, what is tied, and what cannot be kept."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mindlayers._errors import SettingError
from mindlayers.interop import _onnx_metadata as marks
from mindlayers.interop._onnx_import import formulas, origins
from mindlayers.interop._onnx_import.flow import Flow
from mindlayers.interop._onnx_import.model import SINGLE_BIAS, Known, Model, Node
from mindlayers.interop._onnx_import.runtime_signatures import RUNTIME
from mindlayers.interop._onnx_import.ties import Ties
from mindlayers.interop._onnx_import.torch_record import SIGNATURE, TorchRecord
from mindlayers.interop._onnx_import.weights import Judge

QUANTISED = "it is quantised"
_CLASSES = "pkg.torch.onnx.class_hierarchy"
_ROUNDING = {
    "ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul",
    "QuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "GatherBlockQuantized",
    "MatMulIntegerToFloat", "MatMulNBits", "QAttention", "QEmbedLayerNormalization",
}  # fmt: skip


class Answers(NamedTuple):
    """The keywords of `from_onnx`, which say what the file leaves open."""

    trainable: Mapping[str, bool]
    tied: bool | None
    dropout: str | None


def prepare(model: Model, answers: Answers) -> dict[str, str]:
    """Mark and rewire a model's tensors, and give the ways in which it will train differently."""
    flow = Flow(model.body)
    if any(node.faults or not node.outputs for node in flow.nodes):
        flow.finish()
        return {}  # the conversion will list what is wrong
    exporter = origins.exporter_of(model.producer, flow)
    differences = {k: v for k, v in model.notes.items() if v in ("training", "gradients")}
    if any(marks.ROLE in known.notes for known in flow.stored.values()):
        exporter = "mindlayers"
    if SIGNATURE in model.notes:
        record = TorchRecord(flow, model.notes[SIGNATURE])
        record.follow()
        differences.update(record.differences)
        _obey(flow, answers.trainable)
        _judge(flow, exporter, {})
    else:
        differences.update(dict.fromkeys(_infer(flow, exporter, answers), "training"))
    _settle_dropout(flow, exporter, answers.dropout)
    flow.finish()
    return {**differences, **_losses(flow)}


def _infer(flow: Flow, exporter: str, answers: Answers) -> list[str]:
    """Decide by how each tensor is used, and give the questions that this leaves open."""
    if exporter == "pytorch":
        origins.join_repeated_calls(flow)
    ties = Ties(flow, exporter, answers.tied)
    ties.follow_aliases()
    unmarked = {}
    for name, known in flow.stored.items():
        role = known.notes.get(marks.ROLE)
        known.is_weight, known.is_frozen = role in ("weight", "frozen"), role == "frozen"
        # Release 0.1.0 marked nothing, but named all its constants alike.
        if role is None and not (exporter == "mindlayers" and name.startswith("constant")):
            unmarked[name] = known
    unsure = [name for name in _judge(flow, exporter, unmarked) if name not in answers.trainable]
    _obey(flow, answers.trainable)
    if exporter != "mindlayers":
        ties.part_merged()
        ties.join_copies()
        unsure = [name for name in unsure if flow.reads[name] or name in flow.body.outputs]
    if exporter == "tf2onnx":
        for node in flow.nodes:  # Keras's cells have one bias, apart from its newer GRU
            if node.operator in ("GRU", "LSTM", "RNN"):
                node.notes[SINGLE_BIAS] = ""
    questions = []
    if exporter == "pytorch":
        _find_padding_rows(flow)
        questions += [
            f"the exporter seems to have masked or sliced a parameter to make {name!r} (export "
            "with do_constant_folding=False to keep the parameter)"
            for name in ties.lost()
        ]
    if likely := {name: flow.stored[name].is_weight for name in unsure}:
        questions.append(
            "the file does not say whether some tensors are weights or constants. They were taken "
            f"as in from_onnx(..., trainable={likely}); pass that, corrected where it is wrong"
        )
    if ties.unsure:
        taken = (f"{name!r} as {'tied' if tied else 'apart'}" for name, tied in ties.unsure.items())
        questions.append(
            "the file does not say whether layers with equal weights share them, and "
            f"{', '.join(taken)} is a guess; pass from_onnx(..., tied=True) or tied=False"
        )
    return questions


def _judge(flow: Flow, exporter: str, tensors: dict[str, Known]) -> list[str]:
    """Decide `tensors`, and also the stored integers that a DequantizeLinear turns into floats."""
    integers = {
        node.outputs[0]: (node, Known(stored.array, stored.dtype, stored.name))
        for node in flow.nodes
        if node.operator == "DequantizeLinear"
        if (stored := flow.body.initializers.get(node.input(0))) and not stored.is_float
    }
    judged = {**tensors, **{name: known for name, (_, known) in integers.items()}}
    unsure = Judge(flow, exporter).decide(judged) if judged else []
    for node, known in integers.values():
        node.notes[marks.ROLE] = "weight" if known.is_weight else "constant"
    return [name for name in unsure if name in tensors]


def _obey(flow: Flow, trainable: Mapping[str, bool]) -> None:
    by_name = defaultdict(list)
    for name, known in flow.stored.items():
        for alias in {name, known.name}:
            by_name[alias].append(known)
    for name, is_weight in trainable.items():
        if name not in by_name:
            raise SettingError(f"trainable: the model stores no floats under the name {name!r}")
        for known in by_name[name]:
            known.is_weight, known.is_frozen = is_weight and known.array.size > 0, False


def _find_padding_rows(flow: Flow) -> None:
    """Take an embedding's only row of zeros as its `padding_idx`, as the others start at random."""
    for node in flow.nodes:
        table = flow.stored.get(node.input(0)) if node.operator == "Gather" else None
        if table is not None and table.ndim == 2 and table.shape[1] > 1:
            rows = [
                row for row in np.flatnonzero(table.array[:, 0] == 0) if not table.array[row].any()
            ]
            if len(rows) == 1 and not formulas.is_plain(table.array):
                node.notes[marks.PADDING] = str(rows[0])


def _settle_dropout(flow: Flow, exporter: str, answer: str | None) -> None:
    """Limit dropout to training, if the user says so or if it came from an `nn.Dropout`."""
    busy = {"", *(n.scope for n in flow.nodes if n.operator not in ("Constant", "Dropout", "Cast"))}
    dropouts = [node for node in flow.nodes if node.operator == "Dropout"]
    if answer or (exporter == "pytorch" and any(node.scope not in busy for node in dropouts)):
        for node in dropouts:
            node.notes["dropout"] = "training"


def _losses(flow: Flow) -> dict[str, str]:
    """The training differences that the file itself shows: rounding, and removed dropout."""
    losses = {}
    if rounding := next((node for node in flow.nodes if _cuts_gradient(flow, node)), None):
        cause = f"{QUANTISED}, and no gradient passes the integers at node {rounding.label}"
        losses[cause] = "gradients"
    # An export in training mode removes only the dropout that does nothing.
    kept = (node.notes.get(_CLASSES, "") for node in flow.nodes if node.operator == "Dropout")
    removed = next(filter(_was_dropout, flow.nodes), None)
    if removed and not any("modules.dropout" in classes for classes in kept):
        losses[
            f"the exporter removed its dropout, as at node {removed.label}, and did not record the "
            "rate (nothing is lost if that was 0)"
        ] = "training"
    return losses


def _cuts_gradient(flow: Flow, node: Node) -> bool:
    if node.operator == "DequantizeLinear":  # of a table's rows, or of a weight that stays packed
        stored = flow.body.initializers.get(node.input(0))
        is_packed = stored and (stored.has_4_bits or node.attributes.get("block_size"))
        return bool(is_packed) or flow.maker(node.input(0), "Gather") is not None
    return node.operator.removeprefix(RUNTIME) in _ROUNDING and any(
        name in flow.data or (name in flow.stored and flow.stored[name].is_weight)
        for name in node.inputs
    )


def _was_dropout(node: Node) -> bool:
    """An Identity that is named after dropout, or that came from one of PyTorch's modules."""
    origin = node.notes.get(_CLASSES) or f"{node.label} {node.outputs}"
    return node.operator == "Identity" and bool(re.search(r"(?i)dropout", origin))
