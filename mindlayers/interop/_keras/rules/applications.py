"""The layers that `keras.applications` defines for ConvNeXt and Inception-ResNet."""

from mindlayers import layers as L
from mindlayers.interop._keras.rules.merging import in_one_layout
from mindlayers.interop._keras.rules.noise import shared_dropout
from mindlayers.interop._keras.site import Flow, Rule, Site


def _layer_scale(site: Site, x: Flow) -> Flow:
    axis = 1 if x.is_moved else None
    layer = L.Scale(site["projection_dim"], axis, weight=site.required("gamma"))
    return Flow(site.apply(layer, x.tensor), x.is_moved)


def _stochastic_depth(site: Site, x: Flow) -> Flow:
    if not site.is_random():
        return x
    whole_samples = [None, *[1] * (x.ndim - 1)]
    return Flow(
        site.group(shared_dropout, x.tensor, site["drop_path_rate"], whole_samples), x.is_moved
    )


def _scaled_sum(site: Site, inputs: list[Flow]) -> Flow:
    tensors, is_moved = in_one_layout(inputs)
    return Flow(site.formula(lambda x, y: x + y * site["scale"], *tensors), is_moved)


RULES = {
    "applications:LayerScale": Rule(
        _layer_scale, "init_values projection_dim", weights=lambda config: ["gamma"]
    ),
    "applications:StochasticDepth": Rule(_stochastic_depth, "drop_path_rate"),
    "applications:CustomScaleLayer": Rule(_scaled_sum, "scale"),
}
