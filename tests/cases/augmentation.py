from mindlayers import layers as L
from tests.cases import floats, layer_case

PICTURES = floats(2, 3, 4, 5, low=0.05, high=0.95)

CASES = [
    layer_case(name, make, PICTURES)
    for name, make in {
        "RandomHorizontalFlip": lambda: L.RandomHorizontalFlip(),
        "RandomVerticalFlip": lambda: L.RandomVerticalFlip(0.75),
        "RandomCrop": lambda: L.RandomCrop((3, 4), (1, 0), padding_mode="reflect"),
        "RandomRotation": lambda: L.RandomRotation(40),
        "RandomRotation-bilinear": lambda: L.RandomRotation((10, 70), "bilinear", 0.5),
        "RandomWarp": lambda: L.RandomWarp(
            height=(0.8, 1.3), degrees=(-20, 30), right=(0, 0.3), padding_mode="symmetric"
        ),
        "ColorJitter": lambda: L.ColorJitter(0.3, 0.3, (0.5, 1.5), 0.1),
    }.items()
]
