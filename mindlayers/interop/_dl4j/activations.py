"""DL4J's activation functions, and the noise that a layer puts on its input."""

from collections.abc import Callable

from mindlayers import layers, ops
from mindlayers._core.tensor import Tensor
from mindlayers._layer.layer import Layer
from mindlayers.compat.reference.cells import Nonlinearity
from mindlayers.interop._common.formulas import ramp, softsign
from mindlayers.interop._dl4j.config import Typed
from mindlayers.interop._dl4j.site import Site

KEYS = ("activationFn", "activationFunction", "gateActivationFn", "secondActivationFunction")


def _relu(conf: Typed, x: Tensor) -> Tensor:
    if conf.number("threshold", 0.0):
        raise conf.unexpected("threshold", "0")
    slope = conf.number("negativeSlope", 0.0)
    y = ops.leaky_relu(x, slope) if slope else ops.relu(x)
    return ops.minimum(y, conf.number("max")) if "max" in conf else y


ACTIVATIONS: dict[str, Callable[[Typed, Tensor], Tensor]] = {
    "identity": lambda c, x: x,
    "relu": _relu,
    "relu6": lambda c, x: ops.relu6(x),
    "lrelu": lambda c, x: ops.leaky_relu(x, c.number("alpha", 0.01)),
    "leakyrelu": lambda c, x: ops.leaky_relu(x, 0.01),
    "thresholdedrelu": lambda c, x: ops.where(x > c.number("theta", 1.0), x, 0.0),
    "elu": lambda c, x: ops.elu(x, c.number("alpha", 1.0)),
    "selu": lambda c, x: ops.selu(x),
    "swish": lambda c, x: ops.silu(x),
    "mish": lambda c, x: ops.mish(x),
    "sigmoid": lambda c, x: ops.sigmoid(x),
    "hardsigmoid": lambda c, x: ramp(x),
    "tanh": lambda c, x: ops.tanh(x),
    "hardtanh": lambda c, x: ops.hardtanh(x),
    "rectifiedtanh": lambda c, x: ops.relu(ops.tanh(x)),
    "softplus": lambda c, x: ops.softplus(x),
    "softsign": lambda c, x: softsign(x),
    "softmax": lambda c, x: ops.softmax(x, 1),
    "cube": lambda c, x: x**3,
}

_NONLINEARITIES: dict[str, Nonlinearity] = {
    "identity": "identity",
    "relu": "relu",
    "lrelu": "leaky_relu",
    "leakyrelu": "leaky_relu",
    "elu": "elu",
    "sigmoid": "sigmoid",
    "hardsigmoid": "ramp",
    "tanh": "tanh",
    "hardtanh": "hardtanh",
    "softplus": "softplus",
    "softsign": "softsign",
}


def activated(site: Site, x: Tensor, keys: tuple[str, ...] = KEYS[:2]) -> Tensor:
    function = site.conf.typed(*keys)
    return ACTIVATIONS[function.kind](function, x)


def nonlinearity(function: Typed) -> Nonlinearity:
    """The name of an activation inside a recurrent cell, where it can have no settings."""
    if function.kind not in _NONLINEARITIES:
        raise function.error(f"expected a recurrent layer to use {', '.join(_NONLINEARITIES)}")
    defaults = {
        "alpha": 1.0 if function.kind == "elu" else 0.01,
        "negativeSlope": 0,
        "threshold": 0,
    }
    for key in (*defaults, "max"):
        if key in function and function.number(key) != defaults.get(key):
            raise function.unexpected(key, "the default, in a recurrent layer")
    return _NONLINEARITIES[function.kind]


def with_noise(site: Site, x: Tensor) -> Tensor:
    """Add the layer's dropout or noise to its input. DL4J states the chance of keeping a value."""
    conf = site.conf
    key, keep = conf.spelling("idropout", "iDropout"), conf.number("dropOut", 0.0)
    if "weightNoise" in conf or (site.drops_weights and 0 < keep < 1):
        site.leave_out("weight noise")
    if conf.values.get("constraints"):
        site.leave_out("constraint on the weights")
    layer: Layer
    if site.is_frozen:
        if key in conf or 0 < keep < 1:
            site.leave_out("dropout")
        return x
    if key in conf:
        noise = conf.typed(key)
        is_scheduled = any(
            name.lower().endswith("schedule") for name in noise.values if name in noise
        )
        if noise.kind in ("dropout", "spatialdropout") and not is_scheduled:
            kind = layers.Dropout if noise.kind == "dropout" else layers.Dropout2d
            layer = kind(1 - noise.number("p"))
        elif noise.kind == "gaussiannoise" and not is_scheduled:
            layer = layers.GaussianNoise(noise.number("stddev"))
        else:
            site.leave_out("scheduled " * is_scheduled + noise.java_class.rpartition(".")[2])
            return x
    elif 0 < keep < 1 and not site.drops_weights:
        layer = layers.Dropout(1 - keep)
    else:
        return x
    return site.apply(layer, x, "_noise")
