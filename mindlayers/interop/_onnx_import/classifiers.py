"""Finding the class labels in what scikit-learn's converter writes."""

from typing import Any

from onnx import GraphProto, TensorProto

from mindlayers.interop._onnx_import.model import Body, Node

CLASSICAL = "ai.onnx.ml."
_PASSING = ("Cast", "Identity", "Reshape")


def labels_of(node: Node) -> list[Any]:
    """The labels that a LinearClassifier or a ZipMap lists."""
    listed = (value for name, value in node.attributes.items() if name.startswith("classlabels"))
    return list(next(filter(None, listed), ()))


def read_labels(body: Body, graph: GraphProto) -> dict[str, Any]:
    """The metadata of a classifier that gives a label and then scores. Others have none.

    No tensor holds text, so an output of text labels is removed from `body`. `classify` gives them.
    """
    makers = {name: node for node in body.nodes if not node.faults for name in node.outputs}

    def maker(name: str) -> Node | None:
        for _ in body.nodes:  # a damaged file may go round in a circle
            if (node := makers.get(name)) is None or node.operator not in _PASSING:
                return node
            name = node.input(0)
        return None

    if len(body.outputs) != 2 or (labeller := maker(body.outputs[0])) is None:
        return {}
    metadata: dict[str, Any] = {}
    if labeller.operator == f"{CLASSICAL}LinearClassifier":
        is_raw = labeller.attributes.get("post_transform", "NONE") == "NONE"
        metadata = {"classes": labels_of(labeller)}
        metadata["scores"] = "logits" if is_raw else "probabilities"
    elif labeller.operator == f"{CLASSICAL}ArrayFeatureExtractor":
        chooser = maker(labeller.input(1))
        if chooser is not None and chooser.operator == "ArgMax":
            metadata = {"classes": _stored_labels(body, graph, labeller.input(0))}
            if any(node.operator in ("Sigmoid", "Softmax") for node in body.nodes):
                metadata["scores"] = "probabilities"
    if not metadata.get("classes"):
        return {}
    if isinstance(metadata["classes"][0], str):
        scores = body.leading_to(body.outputs[1:])
        body.nodes, body.outputs = scores.nodes, scores.outputs
    return metadata


def _stored_labels(body: Body, graph: GraphProto, name: str) -> list[Any]:
    if name in body.initializers:
        return body.initializers[name].numbers()
    stored = (t for t in graph.initializer if t.name == name and t.data_type == TensorProto.STRING)
    return [text.decode(errors="replace") for tensor in stored for text in tensor.string_data]
