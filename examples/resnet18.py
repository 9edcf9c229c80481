"""Build ResNet-18 from layers, load timm's ImageNet weights by name, and save it as one JSON file.

It needs huggingface_hub. The weights are timm/resnet18.a1_in1k, by Ross Wightman, under the
Apache 2.0 licence. The saved file needs only mindlayers.
"""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

WEIGHTS = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # the same classes; timm's files do not name them


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> ml.Layer:
    return L.Conv2d(inputs, outputs, size, stride, padding=size // 2, use_bias=False)


def block(inputs: int, outputs: int, stride: int = 1) -> ml.Layer:
    conv1, bn1 = conv(inputs, outputs, 3, stride), L.BatchNorm2d(outputs)
    conv2, bn2 = conv(outputs, outputs, 3), L.BatchNorm2d(outputs)
    names = {"conv1": conv1, "bn1": bn1, "conv2": conv2, "bn2": bn2}
    x = shortcut = ml.Input(("batch", inputs, "height", "width"))
    if stride > 1:
        names["downsample"] = ml.Sequential(
            [conv(inputs, outputs, 1, stride), L.BatchNorm2d(outputs)]
        )
        shortcut = names["downsample"](x)
    return ml.Graph(x, ops.relu(bn2(conv2(ops.relu(bn1(conv1(x))))) + shortcut), names=names)


def resnet18() -> ml.Sequential:
    stages = [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]
    return ml.Sequential(
        {
            "conv1": conv(3, 64, 7, 2),
            "bn1": L.BatchNorm2d(64),
            "relu": L.ReLU(),
            "maxpool": L.MaxPool2d(3, 2, 1),
            **{
                f"layer{number}": ml.Sequential([block(inputs, width, stride), block(width, width)])
                for number, (inputs, width, stride) in enumerate(stages, 1)
            },
            "pool": L.GlobalAvgPool(),
            "fc": L.Linear(512, 1000),
        }
    )


def configuration(repository: str) -> dict:
    return json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())


def pretrained() -> ml.Sequential:
    model = resnet18()
    ml.interop.load_safetensors(model, hf_hub_download(WEIGHTS, "model.safetensors"))
    trained, labels = (
        configuration(WEIGHTS)["pretrained_cfg"],
        configuration(CLASS_NAMES)["id2label"],
    )
    model.metadata = {
        "source": f"https://huggingface.co/{WEIGHTS}",
        "license": "Apache-2.0",
        "preprocessing": {
            "size": trained["input_size"][1:],
            "resize": int(trained["input_size"][1] / trained["crop_pct"]),
            "interpolation": trained["interpolation"],
            "mean": trained["mean"],
            "std": trained["std"],
        },
        "classes": [labels[str(number)] for number in range(1000)],
    }
    return model


if __name__ == "__main__":
    pretrained().save("resnet18.json")
    print("saved resnet18.json; now try: mindlayers predict resnet18.json photo.jpg")
