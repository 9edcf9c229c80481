"""The steps by which a model of sentence-transformers makes one vector of a text's tokens."""

from pathlib import Path
from typing import Any

from mindlayers import layers, ops
from mindlayers._core.symbolic import Input
from mindlayers._errors import FormatError
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential
from mindlayers.interop._pretrained.files import inside, read_json, read_weights

# Older files switch each way of pooling on by a setting. The results are joined in this order.
_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = "Identity", "Tanh", "ReLU", "GELU", "Sigmoid"


def sentence_steps(folder: Path) -> tuple[Path, dict[str, Layer]]:
    """The folder of the transformer, and the layers that follow it, if there are any."""
    network, steps = folder, dict[str, Layer]()
    for entry in read_json(folder / "modules.json", list):
        kind, path = entry["type"].rpartition(".")[2], inside(folder, entry["path"])
        if kind == "Transformer":
            network = path
        elif kind in _BUILDERS and (kind == "Pooling") != bool(steps):
            name = kind.lower() if kind.lower() not in steps else f"{kind.lower()}_{len(steps)}"
            steps[name] = _BUILDERS[kind](path)
        else:
            raise FormatError(
                f"modules.json lists the step {entry['type']!r:.80}, and only Transformer, then "
                "Pooling, then Dense or Normalize can be converted. To convert the network alone, "
                "delete that file from a copy of the folder"
            )
    if prompt := read_json(folder / "config_sentence_transformers.json").get("default_prompt_name"):
        raise FormatError(
            f"it puts the prompt {prompt!r:.40} before each text. Take default_prompt_name out of "
            "config_sentence_transformers.json, and add the prompt to your texts yourself"
        )
    return network, steps


def _pooling(path: Path) -> Layer:
    settings = read_json(path / "config.json")
    modes = settings.get("pooling_mode")
    modes = modes or [
        mode for key, mode in _SWITCHES.items() if settings.get(f"pooling_mode_{key}")
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= set(_SWITCHES.values()):
        raise FormatError(
            f"{path.name}/config.json: expected a way of pooling, found {modes!r:.60}"
        )
    if modes == ["mean"]:
        return layers.MaskedMean()
    x = Input(("batch", "length", "features"), name="x")
    mask = Input(("batch", "length"), "int64", "attention_mask")
    return Graph((x, mask), ops.concatenate([_pooled(mode, x, mask) for mode in modes], 1))


def _pooled(mode: str, x: Any, mask: Any) -> Any:
    if mode == "cls":
        return x[:, 0]
    if mode in ("max", "lasttoken"):
        return (layers.MaskedMax if mode == "max" else layers.LastStep)()(x, mask)
    weights = (mask * ops.cumsum(mask, 1) if mode == "weightedmean" else mask)[:, :, None]
    total = ops.maximum(weights.sum(1), 1).astype(x.dtype)
    return (x * weights).sum(1) / (ops.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)


def _dense(path: Path) -> Layer:
    weights = {k.removeprefix("linear."): x.float().numpy() for k, x in read_weights(path).items()}
    name = read_json(path / "config.json")["activation_function"].rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise FormatError(
            f"{path.name}/config.json: expected an activation in {_ACTIVATIONS}, found {name!r:.60}"
        )
    outputs, inputs = weights["weight"].shape
    linear = layers.Linear(inputs, outputs, use_bias="bias" in weights, **weights)
    return Sequential({"linear": linear, "activation": getattr(layers, name)()})


def _normalize(_: Path) -> Layer:
    x = Input(("batch", "features"))
    return Graph(x, x / ops.maximum(ops.norm(x, 2, 1, keepdims=True), 1e-12))


_BUILDERS = {"Pooling": _pooling, "Dense": _dense, "Normalize": _normalize}
