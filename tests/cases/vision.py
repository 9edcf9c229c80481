import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats, layer_case, op_case

INPUTS = {1: floats(2, 2, 7), 2: floats(2, 2, 5, 6), 3: floats(2, 2, 3, 4, 3)}
IMAGES = INPUTS[2]


def case(name, *settings, x=None, **keywords):
    """`name` is a layer's type, and may go on after a dash."""
    kind = name.partition("-")[0]
    if x is None:
        x = INPUTS[int(kind[-2])] if kind[-2].isdigit() else IMAGES
    return layer_case(name, lambda: getattr(L, kind)(*settings, **keywords), x)


def tied_autoencoder():
    encoder = L.SharedConv2d(2, 3, (3, 2), 2, activation="tanh")
    return ml.Sequential([encoder, L.SharedDeconv2d(3, 2, (3, 2), 2, weight=encoder.weight)])


CASES = [
    case("Conv1d", 2, 3, 3, padding="same", dilation=2, padding_mode="circular"),
    case("Conv2d", 2, 3, 3, padding=1),
    case("Conv2d-grouped", 2, 4, (2, 3), 2, ((0, 1), 1), groups=2, use_bias=False),
    case("Conv2d-depthwise", 2, 2, 3, 2, "same", groups=2),
    case("Conv3d", 2, 2, 2, (1, 2, 1)),
    case("ConvTranspose1d", 2, 3, 3, 2, "same"),
    case("ConvTranspose2d", 2, 3, 3, 2, 1, 1),
    case("ConvTranspose3d", 2, 2, 2, groups=2, dilation=(1, 2, 1)),
    case("MaxPool1d", 2, 2, 1, 2),
    case("MaxPool2d", 3, 2, 1, ceil_mode=True),
    case("MaxPool2d-indices", 2, return_indices=True),
    case("MaxPool3d", 2, padding="same"),
    case("AvgPool1d", 3, 2, "same"),
    case("AvgPool2d", 3, 2, 1, ceil_mode=True),
    case("AvgPool3d", 2, divisor_override=3),
    case("AdaptiveAvgPool1d", 3),
    case("AdaptiveAvgPool2d", (None, 3)),
    case("AdaptiveAvgPool3d", 1),
    case("AdaptiveMaxPool1d", 3),
    case("AdaptiveMaxPool2d", (2, 3), return_indices=True),
    case("AdaptiveMaxPool3d", (1, 2, None)),
    case("GlobalAvgPool"),
    case("GlobalMaxPool", keepdims=True),
    *(
        case(f"{kind}Pad{rank}d", (1, 2, 2, 0, 0, 1)[: 2 * rank])
        for kind in ("Zero", "Reflection", "Replication", "Circular")
        for rank in INPUTS
    ),
    *(case(f"ConstantPad{rank}d", (1, -1, 2, 0, 0, 1)[: 2 * rank], 0.3) for rank in INPUTS),
    case("Upsample", scale_factor=2),
    case("Upsample-bilinear", (7, 4), mode="bilinear", align_corners=True),
    case("Upsample-bicubic", scale_factor=1.5, mode="bicubic"),
    case("PixelShuffle", 2, x=floats(2, 8, 2, 3)),
    case("PixelUnshuffle", 2, x=floats(2, 2, 4, 6)),
    case("ImgPadding", 9, 12, vertical_align="top", round_up=True),
    case("ImgCrop", 3, 6, value=0.5),
    case("ImgModulusPadding", 4, 4, mode="symmetric"),
    case("ImgModulusCrop", 4, 2, "right"),
    case("ImgMinSize", 4, 8),
    case("ImgBandSelect", (1, 0, 1)),
    layer_case(
        "ImgTileSubnet", lambda: L.ImgTileSubnet(L.Conv2d(2, 2, 3, padding=1), 3, 3, 1), IMAGES
    ),
    case(
        "SharedConv2d", 2, 3, 2, input_window=((1, 5), (1, 6)), offset=(0, 1), activation="sigmoid"
    ),
    case("SharedDeconv2d", 2, 3, 3, output_window=((1, 3), (1, 6), (1, 7)), offset=-1),
    layer_case("SharedDeconv2d-tied", tied_autoencoder, IMAGES),
    op_case("resize", lambda x: ops.resize(x, (3, 4), antialias=True), IMAGES),
    op_case("pad", lambda x: ops.pad(x, [(1, 0), (0, 0), (2, -1)], "symmetric"), IMAGES),
]
