"""Our parameter for each of PyTorch's, and our layer for each standard module."""

from typing import Any

import torch
from torch import nn

from mindlayers import layers
from mindlayers._core.fields import ParameterRule
from mindlayers._core.layer import Layer
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import as_array
from mindlayers._dtypes import promote
from mindlayers._errors import MindLayersError
from mindlayers.interop._torch.example import Unsupported, dtype_name

_ACTIVATIONS = {nn.functional.relu: "relu", nn.functional.gelu: "gelu"}
_TRANSFORMER_LAYERS = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer


def own_state(module: Any) -> dict[str, Any]:
    """The tensors that `state_dict` lists for the module itself."""
    state = {**module._parameters, **module._buffers}
    left_out = module._non_persistent_buffers_set
    return {name: x for name, x in state.items() if x is not None and name not in left_out}


def _counterpart(module: Any) -> Any:
    """Our class of the same name, if the module computes as PyTorch's own class does."""
    for base in type(module).__mro__:
        if getattr(nn, base.__name__, None) is base and type(module).forward is base.forward:
            return None if "forward" in vars(module) else getattr(layers, base.__name__, None)
    return None


def _irregular_settings(module: Any) -> dict[str, Any]:
    """The settings that PyTorch does not keep under the names of its arguments."""
    if isinstance(module, _TRANSFORMER_LAYERS):
        return {
            "d_model": module.linear1.in_features,
            "nhead": module.self_attn.num_heads,
            "dim_feedforward": module.linear1.out_features,
            "dropout": module.dropout.p,
            "activation": _ACTIVATIONS.get(module.activation, module.activation),
            "layer_norm_eps": module.norm1.eps,
            "use_bias": module.linear1.bias is not None,
        }
    if isinstance(module, nn.MultiheadAttention):
        return {
            "use_bias": module.in_proj_bias is not None,
            "add_bias_kv": module.bias_k is not None,
        }
    if isinstance(module, nn.Embedding) and (module.max_norm or module.scale_grad_by_freq):
        raise Unsupported
    if isinstance(module, nn.RNNBase):
        return {"use_bias": module.bias}
    affine = getattr(module, "affine", True) and getattr(module, "elementwise_affine", True)
    return {"use_bias": getattr(module, "bias", None) is not None or not affine}


class Parts:
    def __init__(self, root: Any) -> None:
        self.parameters: dict[int, Parameter] = {}
        self.layers: dict[int, Layer] = {}
        modules = list(root.modules())
        for module in modules:
            for tensor in own_state(module).values():
                if id(tensor) not in self.parameters:
                    self.parameters[id(tensor)] = _parameter(tensor)
        for module in modules:
            self._layer(module)

    def _layer(self, module: Any) -> Layer | None:
        if id(module) not in self.layers and (cls := _counterpart(module)):
            try:
                self.layers[id(module)] = cls(**self._arguments(cls, module))
            except (Unsupported, MindLayersError):
                return None  # its `forward` is then followed, like that of any other module
        return self.layers.get(id(module))

    def _arguments(self, cls: Any, module: Any) -> dict[str, Any]:
        state = {name: self.parameters[id(x)] for name, x in own_state(module).items()}
        if getattr(module, "momentum", None) is not None:
            state.pop("num_batches_tracked", None)  # nothing reads it
        given = _irregular_settings(module)
        arguments: dict[str, Any] = {}
        for name, field in cls._fields.items():
            if name in Layer._fields:
                continue
            value = given[name] if name in given else getattr(module, name, ...)
            if name == "weights":
                arguments[name], state = state, {}
            elif isinstance(field.rule, ParameterRule):
                if name in state:
                    arguments[name] = state.pop(name)
                elif isinstance(value, torch.Tensor) and name != "num_batches_tracked":
                    raise Unsupported  # it is computed, as by `weight_norm`
            elif isinstance(value, nn.Module):
                arguments[name] = self._layer(value)
                if arguments[name] is None:
                    raise Unsupported
            elif isinstance(value, torch.Tensor):  # a loss's class weights
                state.pop(name, None)
                arguments[name] = as_array(value)
            elif value is not ...:
                arguments[name] = value
        if state:
            raise Unsupported
        if "num_batches_tracked" in arguments:
            count, dtype = arguments["num_batches_tracked"], arguments["running_mean"].dtype
            arguments["num_batches_tracked"] = Parameter(count, promote(dtype, "float32"))
        return arguments


def _parameter(tensor: Any) -> Parameter:
    learnt = isinstance(tensor, nn.Parameter)
    parameter = Parameter(
        as_array(tensor), dtype_name(tensor.dtype), trainable=tensor.requires_grad or not learnt
    )
    parameter._buffer = not learnt
    return parameter
