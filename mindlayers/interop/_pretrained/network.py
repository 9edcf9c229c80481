"""Converting a module of transformers, with an example that is made from its own settings."""

import inspect
from typing import Any

import torch

from mindlayers._errors import FormatError
from mindlayers._ir.dims import known
from mindlayers._layer.graph import Graph
from mindlayers.interop._pretrained.loading import require_weights
from mindlayers.interop._pretrained.spec_augment import convertible_masking
from mindlayers.interop._torch import from_torch
from mindlayers.interop._torch.example import Unsupported

# The inputs that a call may leave out: the input whose shape each then has, and its value.
_OPTIONAL = {
    "input_ids": {"attention_mask": 1, "token_type_ids": 0},
    "input_values": {"attention_mask": 1},
    "decoder_input_ids": {"decoder_attention_mask": 1},
}
_SAMPLES = 4000  # a quarter of a second, which is a dozen frames


def main_inputs(module: Any) -> list[str]:
    """The inputs that raw data is turned into."""
    takes = inspect.signature(module.forward).parameters
    if {"input_ids", "pixel_values"} <= takes.keys() and not module.can_generate():
        return ["input_ids", "pixel_values"]  # it compares texts with pictures, as CLIP does
    if module.main_input_name not in (
        "input_ids",
        "pixel_values",
        "input_values",
        "input_features",
    ):
        raise FormatError(
            f"{type(module).__name__} takes {module.main_input_name}, which is not a text, a "
            "picture or a sound. Convert it with from_torch, and an example of your own"
        )
    return [module.main_input_name]


def convert_network(module: Any, missing: set[str], shapes: dict[str, Any]) -> Graph:
    """The network. `shapes` has each main input's shape, where its preparation gives one."""
    takes = inspect.signature(module.forward).parameters
    example = {name: _example(module.config, name, shape) for name, shape in shapes.items()}
    if module.config.is_encoder_decoder and "decoder_input_ids" in takes and module.can_generate():
        example["decoder_input_ids"] = _ids(module.config.get_text_config(decoder=True), 3)
    elif module.config.is_encoder_decoder and module.base_model is module:
        example["decoder_input_ids"] = _ids(module.config, 3)
    has_types = getattr(module.config, "type_vocab_size", 0)
    optional = {
        name: (leader, value)
        for leader in example
        for name, value in _OPTIONAL.get(leader, {}).items()
        if name in takes and (has_types or name != "token_type_ids")
    }
    for name, (leader, value) in optional.items():
        example[name] = torch.full(example[leader].shape, value)
        if value or has_types > 1:  # the second row ends in padding, or in a second text
            example[name][1, example[name].shape[1] * 3 // 4 :] = 1 - value
    require_weights(module, missing, example)
    try:
        with convertible_masking(module):
            network = from_torch(module, example)
    except MemoryError:
        raise
    except Exception as error:  # the module's own code may raise anything
        if isinstance(error.__cause__, Unsupported):
            reason = str(error.__cause__)
        elif isinstance(error, FormatError):  # Its first sentence has the cause.
            reason = str(error).removeprefix("from_torch: ").partition(". ")[0]
        else:
            reason = f"its code fails when it is run on made-up values for {list(example)}"
        raise _unconvertible(module, reason) from error
    assert isinstance(network, Graph)
    for x in network.inputs:
        if str(x.name).endswith("input_ids") and known(x.shape[1]):
            raise _unconvertible(module, "its code takes other steps for each length of text")
    return network._with_optional_inputs(optional)


def _unconvertible(module: Any, reason: str) -> FormatError:
    return FormatError(
        f"{type(module).__name__} cannot be converted: {reason}. Choose a model of another "
        "architecture, or convert an ONNX export of this one with from_onnx"
    )


def _example(config: Any, name: str, shape: Any) -> Any:
    if name == "input_ids":
        return _ids(config if config.is_encoder_decoder else config.get_text_config(), 5)
    if shape is None and name == "pixel_values":
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side: Any = getattr(config, "image_size", 224)
        shape = (
            getattr(config, "num_channels", 3),
            *((side, side) if isinstance(side, int) else side),
        )
    elif shape is None and name == "input_features":
        shape = config.num_mel_bins, 2 * config.max_source_positions
    return torch.randn(2, *(shape or (_SAMPLES,)), generator=torch.Generator().manual_seed(0))


def _ids(config: Any, length: int) -> Any:
    """Two rows of ordinary tokens. Each ends with the model's end token, if it has one."""
    special = [getattr(config, f"{kind}_token_id", None) for kind in ("eos", "pad", "bos")]
    plain = [n for n in range(config.vocab_size // 2, config.vocab_size)[:99] if n not in special]
    ids = torch.tensor(plain * 2 * length)[: 2 * length].reshape(2, length)
    if type(special[0]) is int and special[0] < config.vocab_size:
        ids[:, -1] = special[0]
    return ids
