"""Writing MindsEye models for the tests."""

import base64
import itertools
import json
import uuid

import numpy as np

import mindlayers as ml

_ids = (str(uuid.UUID(int=number)) for number in itertools.count(1))


def layer(kind, **keys):
    package = "" if kind.startswith("network.") else "layers."
    own = {
        key: value.tolist() if hasattr(value, "tolist") else value for key, value in keys.items()
    }
    return {
        "class": f"com.simiacryptus.mindseye.{package}{kind}",
        "id": next(_ids),
        "isFrozen": False,
        "name": kind.rpartition(".")[2],
        **({"precision": "Double"} if kind.startswith("cudnn.") and ".f" not in kind else {}),
        **own,
    }


def network(inputs, steps, **keys):
    """`steps` maps each node to its layer and its sources. The last one is the head."""
    return layer(
        "network.PipelineNetwork",
        **{
            "inputs": list(inputs),
            "nodes": {node: step[0]["id"] for node, step in steps.items()},
            "layers": {step[0]["id"]: step[0] for step in steps.values()},
            "links": {node: list(step[1:]) for node, step in steps.items()},
            "labels": {},
            "head": [*inputs, *steps][-1],
            **keys,
        },
    )


def chain(*layers, **keys):
    steps = {f"n{index + 1}": (part, f"n{index}") for index, part in enumerate(layers)}
    return network(["n0"], steps, **keys)


def packed(array, **keys):
    data = base64.b64encode(np.asarray(array, ">f8").tobytes()).decode()
    return {"length": list(np.shape(array)[::-1]), "precision": "Double", "base64": data, **keys}


def dense(weight, kind="java.FullyConnectedLayer", **keys):
    outs, ins = np.shape(weight)
    sizes = {"inputDims": [ins], "outputDims": [outs], "weights": packed(weight)}
    return layer(kind, **{**sizes, **keys})


def load(document, *options, **keywords):
    return ml.interop.from_mindseye(json.dumps(document).encode(), *options, **keywords)


def input_gradients(model, inputs, upstream=1.0):
    with ml.Tape() as tape:
        tensors = [ml.Tensor(x) for x in inputs]
        for tensor in tensors:
            tape.watch(tensor)
        total = ml.ops.sum(model(*tensors) * upstream)
    gradients = tape.gradients(total, tensors)
    return [gradients[tensor].numpy() for tensor in tensors]
