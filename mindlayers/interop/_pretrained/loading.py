"""Building the PyTorch module for a folder, out of transformers' own classes only.

The library is given the settings and the weights, and never the folder. So nothing in that can
send it to a pickle, an adapter or a kernel on the hub.
"""

from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from mindlayers._errors import FormatError
from mindlayers.interop._pretrained.files import read_json, read_weights

# The endings of settings that can name code or other files.
_NOT_OBEYED = (
    *("_implementation", "_implementation_internal", "auto_map", "custom_pipelines", "kernels"),
    *("kernel_config", "transformers_weights", "use_pretrained_backbone"),
)
# These settings would change what the module gives, and not what it computes.
_NEUTRAL = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}


def load_config(folder: Path) -> Any:
    settings = read_json(folder / "config.json")
    if not settings:
        raise FormatError("expected a model of transformers, with a config.json")
    if settings.get("quantization_config"):
        raise FormatError(
            "its weights are quantised by another library: convert the model that it was made "
            'from, and call set_precision("float32", storage="int8")'
        )
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        remedy = "upgrade transformers"
        if "auto_map" in settings:
            remedy = "its own code is never run: if you trust it, load it yourself for from_torch"
        raise FormatError(
            f"transformers {transformers.__version__} has no model_type {kind!r:.60}; {remedy}"
        )
    return transformers.CONFIG_MAPPING[kind].from_dict({**_harmless(settings), **_NEUTRAL})


def _harmless(settings: Any) -> Any:
    if isinstance(settings, list):
        return list(map(_harmless, settings))
    if not isinstance(settings, dict):
        return settings
    if settings.keys() == {"__float__"}:  # as transformers writes infinities
        return float(settings["__float__"])
    return {k: _harmless(item) for k, item in settings.items() if not k.endswith(_NOT_OBEYED)}


def load_module(folder: Path, config: Any, with_head: bool) -> tuple[Any, set[str]]:
    """The module in float32, and the names of the weights that the files lack."""
    name = (config.architectures or [None])[0] if with_head else None
    cls = getattr(transformers, name, None) if name else transformers.MODEL_MAPPING[type(config)]
    cls = cls[0] if isinstance(cls, tuple) else cls
    if name and name.endswith("WithLMHeadModel") and cls is None:  # as T5's class used to be called
        cls = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise FormatError(f"transformers {transformers.__version__} has no model {name!r:.60}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # so that two conversions give the same file
        module, report = cast(Any, cls).from_pretrained(
            None,
            config=config,
            state_dict=read_weights(folder),
            dtype=torch.float32,
            output_loading_info=True,
        )
    missing = set(report["missing_keys"])
    if "pooler.dense.weight" in missing:  # an encoder is often saved without this optional part
        module.pooler, missing = None, {key for key in missing if not key.startswith("pooler.")}
    _replace_transposed_layers(module)
    if getattr(module.config, "_experts_implementation", None) not in (None, "eager"):
        module.set_experts_implementation("batched_mm")  # the others loop over the chosen experts
    return module.eval(), missing


def _replace_transposed_layers(module: Any) -> None:
    """GPT-2 stores its matrices the other way round. As `Linear`s they are quick, and take LoRA."""
    for holder in list(module.modules()):
        for name, child in holder.named_children():
            if type(child) is Conv1D:
                linear = nn.Linear(*child.weight.shape, device="meta")
                linear.weight = nn.Parameter(child.weight.detach().T.contiguous())
                linear.bias = child.bias
                setattr(holder, name, linear)


def require_weights(module: Any, missing: set[str], example: dict[str, Any]) -> None:
    """Refuse a model whose answers would come from weights that were drawn at random."""
    weights = {name: p for name, p in module.named_parameters() if name in missing}
    used = sorted(missing - weights.keys())
    if weights:
        with torch.enable_grad():
            outputs = [y for y in module(**example).values() if getattr(y, "requires_grad", False)]
            total = sum(y.sum() for y in outputs)
            found = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
        used += [name for name, gradient in zip(weights, found) if gradient is not None]
    if used := [name for name in used if not name.endswith("num_batches_tracked")]:
        more = f" and {len(used) - 1} more" * (len(used) > 1)
        raise FormatError(
            f"{type(module).__name__} needs the weight {used[0]!r}{more}, which the files "
            "lack. Choose a model that was trained for this task, or correct `architectures` in "
            "its config.json"
        )
