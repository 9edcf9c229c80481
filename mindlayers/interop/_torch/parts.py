"""Our parameter for each of PyTorch's, and our layer for each standard module."""

from typing import Any

import torch
from torch import nn

from mindlayers import layers, ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import as_array
from mindlayers._dtypes import promote
from mindlayers._errors import MindLayersError
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import ParameterRule
from mindlayers._tree import join
from mindlayers.interop._torch.example import Unsupported, dtype_name
from mindlayers.interop._torch.functional import differs_from_upsample, vast_window

_ACTIVATIONS = {nn.functional.relu: "relu", nn.functional.gelu: "gelu"}
_TRANSFORMER_LAYERS = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer
_STATISTICS = {"running_mean", "running_var"}
_WITHOUT_DROPOUT: dict[Any, dict[str, float]] = {
    **{cls: {"p": 0.0} for cls in (layers.Dropout, layers.Dropout2d)},
    **{
        cls: {"dropout": 0.0}
        for cls in (layers.MultiheadAttention, layers.RNN, layers.GRU, layers.LSTM)
    },
}


def own_state(module: Any) -> dict[str, Any]:
    """The tensors that `state_dict` lists for the module itself."""
    state = {**module._parameters, **module._buffers}
    left_out = module._non_persistent_buffers_set
    return {name: x for name, x in state.items() if x is not None and name not in left_out}


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _counterpart(module: Any) -> Any:
    """Our class of the same name, if the module computes as PyTorch's own class does."""
    for base in type(module).__mro__:
        if getattr(nn, base.__name__, None) is base:
            steps = [name for name in dir(base) if name.endswith(("forward", "_block"))]
            is_own = any(
                name in vars(module) or getattr(type(module), name) is not getattr(base, name)
                for name in steps
            )
            inner_hooks = any(map(has_forward_hooks, list(module.modules())[1:]))
            is_own |= base is nn.CTCLoss  # ours takes the batch first
            return None if is_own or inner_hooks else getattr(layers, base.__name__, None)
    return None


def _irregular_settings(module: Any) -> dict[str, Any]:
    """The settings that PyTorch does not keep under the names of its arguments."""
    if isinstance(module, _TRANSFORMER_LAYERS):
        dropouts = [part for name, part in module.named_children() if name.startswith("dropout")]
        if len({(type(part), getattr(part, "p", 0), part.training) for part in dropouts}) > 1:
            raise Unsupported
        return {
            "d_model": module.linear1.in_features,
            "nhead": module.self_attn.num_heads,
            "dim_feedforward": module.linear1.out_features,
            "dropout": getattr(module.dropout, "p", 0.0) * module.dropout.training,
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
    if isinstance(module, nn.AvgPool2d) and vast_window(
        module.kernel_size, module.stride, module.padding, module.ceil_mode
    ):
        raise Unsupported
    if isinstance(module, nn.Upsample) and differs_from_upsample(
        module.mode, module.scale_factor, module.align_corners
    ):
        raise Unsupported
    if isinstance(module, nn.RNNBase):
        return {"use_bias": module.bias}
    affine = getattr(module, "affine", True) and getattr(module, "elementwise_affine", True)
    return {"use_bias": getattr(module, "bias", None) is not None or not affine}


class Parts:
    """Our parameters and layers for a module. Parts that stay in eval mode act as in inference."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.parameters: dict[int, Parameter] = {}  # by the id of PyTorch's tensor
        self.layers: dict[int, Layer] = {}  # by the id of the module
        self.state = {id(module): own_state(module) for module in root.modules()}
        # A layer for each module's own call of `batch_norm`, by the id of its running mean.
        self.norms: dict[int, Any] = {}
        self.padding_check: Layer | None = None  # see `packing.py`; both modes must use one
        for state in self.state.values():
            for tensor in state.values():
                if id(tensor) not in self.parameters:
                    self.parameters[id(tensor)] = _parameter(tensor)
        for module in root.modules():
            self._layer(module)

    def names(self, module: Any, built: dict[int, Layer], path: str = "") -> dict[str, Any]:
        """Everything that a module holds, used or not, so that a state dict still fits."""
        if (layer := self.layers.get(id(module))) is not None:
            return dict(layer._members)
        own = {name: self.parameters[id(x)] for name, x in self.state[id(module)].items()}
        norms = {f"{n}_norm": self.norms[id(p)] for n, p in own.items() if id(p) in self.norms}
        names: dict[str, Any] = {join(path, name): x for name, x in {**own, **norms}.items()}
        for name, child in module._modules.items():
            whole = self.layers.get(id(child), built.get(id(child)))
            if whole is not None:
                names[join(path, name)] = whole
            elif id(child) in self.state:
                names.update(self.names(child, built, join(path, name)))
        return names

    def batch_norm(
        self,
        x: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        """`F.batch_norm`. Statistics that training updates get a layer, which serves both modes."""
        if running_mean is None:
            return ops.batch_norm_training(x, weight, bias, eps=eps)[0]
        state = {"weight": weight, "bias": bias}
        state |= {"running_mean": running_mean, "running_var": running_var}
        layer = self.norms.get(id(running_mean))
        is_own = all(part is None or isinstance(part, Parameter) for part in state.values())
        if training and is_own and layer is None:
            cls = getattr(layers, f"BatchNorm{max(x.ndim - 2, 1)}d")
            affine = {"affine": weight is not None, "use_bias": bias is not None or weight is None}
            layer = cls(running_mean.shape[0], eps, momentum, **affine, **state)
            self.norms[id(running_mean)] = layer
        if layer is not None and all(getattr(layer, n) is part for n, part in state.items()):
            return layer(x)
        if training:
            raise Unsupported("it calls batch_norm with weights or statistics that it computes")
        return ops.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)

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
        if not module.training:
            given = {**_WITHOUT_DROPOUT.get(cls, {}), **given}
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
        for name in () if module.training else _STATISTICS & arguments.keys():
            arguments[name].trainable = False  # the layer then uses them in training too
        if "num_batches_tracked" in arguments:
            count, dtype = arguments["num_batches_tracked"], arguments["running_mean"].dtype
            count = arguments["num_batches_tracked"] = Parameter(count, promote(dtype, "float32"))
            self.parameters[id(module.num_batches_tracked)] = count
        return arguments


def _parameter(tensor: Any) -> Parameter:
    learnt = isinstance(tensor, nn.Parameter)
    parameter = Parameter(
        as_array(tensor), dtype_name(tensor.dtype), trainable=tensor.requires_grad or not learnt
    )
    parameter._buffer = not learnt
    return parameter
