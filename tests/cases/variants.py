"""The layers that `up_to` and `add_lora` make."""

import mindlayers as ml
from mindlayers import layers as L
from tests.cases import floats, integers, layer_case


def adapted(layer):
    tuned = ml.training.add_lora(layer, "*", rank=2, alpha=3)
    for weight in tuned.parameters():
        if weight.trainable:
            weight.assign(floats(*weight.shape) / 4)
    return tuned


def adapted_matrix():
    x, weight = ml.Input(("batch", 3)), ml.Parameter(floats(3, 2))
    return adapted(ml.Graph(x, x @ weight, names={"weight": weight}))


CASES = [
    layer_case(
        "Truncated", lambda: L.TransformerEncoderLayer(4, 2, 4, 0).up_to("norm1"), floats(2, 3, 4)
    ),
    layer_case("LoRAWeight", adapted_matrix, floats(2, 3)),
    layer_case("LoRALinear", lambda: adapted(L.Linear(3, 2)), floats(2, 3)),
    layer_case("LoRAEmbedding", lambda: adapted(L.Embedding(5, 3)), integers(5, 2, 3)),
    layer_case(
        "LoRAMultiheadAttention", lambda: adapted(L.MultiheadAttention(4, 2)), floats(2, 3, 4)
    ),
    *(
        layer_case(
            f"LoRA{kind}{rank}d",
            lambda name=f"{kind}{rank}d": adapted(getattr(L, name)(2, 3, 2)),
            floats(2, 2, *[3] * rank),
        )
        for kind in ("Conv", "ConvTranspose")
        for rank in (1, 2, 3)
    ),
]
