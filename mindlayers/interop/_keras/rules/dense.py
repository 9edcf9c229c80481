"""Dense layers, embeddings and the layers that make masks."""

from typing import Any

import numpy as np

from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers.interop._keras.rules.activations import activate
from mindlayers.interop._keras.site import Config, Flow, Rule, Site


def kernel_and_bias(config: Config) -> list[str]:
    return ["kernel", "bias"] if config["use_bias"] else ["kernel"]


def _dense(site: Site, x: Flow) -> Flow:
    weight, bias = site.required("kernel", np.transpose), site.weight("bias")
    layer = L.Linear(weight.shape[-1], site["units"], bias is not None, weight=weight, bias=bias)
    return activate(site, Flow(site.apply(layer, site.floats(x.plain)), mask=x.mask))


def _einsum_dense(site: Site, x: Flow) -> Flow:
    def product(inner: Site, y: Tensor) -> Tensor:
        weight = inner.scope.parts["weight"] = inner.required("kernel")
        y = ops.einsum(site["equation"], y, weight)
        if (bias := inner.weight("bias")) is None:
            return y
        inner.scope.parts["bias"] = bias
        return y + bias

    return activate(site, Flow(site.group(product, site.floats(x.plain))))


def _embedding(site: Site, x: Flow) -> Flow:
    layer = L.Embedding(site["input_dim"], site["output_dim"], weight=site.required("embeddings"))
    # Keras's inputs are floats unless the model says otherwise.
    ids = ops.astype(x.plain, "int64") if x.plain.dtype in FLOATS else x.plain
    return Flow(site.apply(layer, ids), mask=x.plain != 0 if site.get("mask_zero") else None)


def _masking(site: Site, x: Flow) -> Flow:
    mask: Any = ops.any(x.plain != site["mask_value"], -1)
    y = site.formula(lambda y, m: ops.where(ops.expand_dims(m, -1), y, 0), x.plain, mask)
    return Flow(site.floats(y), mask=mask)


# Keras adds a LoRA update to the kernel as it saves a `.keras` file, but then trains only adapters.
_NO_ADAPTERS = {"lora_rank": (0,)}

RULES = {
    "Dense": Rule(_dense, "units activation use_bias", _NO_ADAPTERS, kernel_and_bias),
    "EinsumDense": Rule(
        _einsum_dense,
        "equation output_shape activation bias_axes",
        _NO_ADAPTERS,
        lambda config: ["kernel", "bias"] if config["bias_axes"] else ["kernel"],
    ),
    "Embedding": Rule(
        _embedding,
        "input_dim output_dim mask_zero input_length",
        {**_NO_ADAPTERS, "sparse": (False,)},
        lambda config: ["embeddings"],
    ),
    "Masking": Rule(_masking, "mask_value"),
    "Identity": Rule(lambda site, x: x if site.is_keras_3 else Flow(x.tensor, x.is_moved)),
}
