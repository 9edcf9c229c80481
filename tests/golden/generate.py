"""Add a golden file for each encoding, and each example case, that has none, and new signatures."""

import re

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._module.walk import layers_in
from tests.cases import all_cases, floats
from tests.golden import FOLDER, signatures

ENCODINGS = {
    "base64.json": {},
    "numbers.json": {"weights": "numbers"},
    "sidecar.json": {"weights": "sidecar"},
    "gzip.json.gz": {},
    "float16.json": {"quantize": "float16"},
    "bfloat16.json": {"quantize": "bfloat16"},
    "int8.json": {"quantize": "int8"},
    "portable.json": {"portable": True},
}


def encoded_model(portable):
    class Gated(ml.Layer, type="golden.Gated"):
        gate: ml.Layer = ml.child(lambda _: L.Linear(3, 3))

        def forward(self, x):
            return x * ml.ops.sigmoid(self.gate(x))

    ml.seed(0)
    x = ml.Input(("batch", 3))
    shared = L.Linear(3, 3)
    middle = Gated() if portable else L.Linear(3, 3, weight=shared.weight, precision="float64")
    model = ml.Graph(x, shared(middle(shared(x))) + 1.0)
    model.metadata.update(classes=["ant", "bee", "cat"], scale=255.0)
    return model


def file_name(case, model):
    """A layer's new record version gets a file of its own beside the old one."""
    version = max(layer._version for layer in layers_in(model))
    stem = re.sub(r"[^\w.]+", "-", case.name).strip("-")
    return f"{stem}.json" if version == 1 else f"{stem}.v{version}.json"


def add(path, model, inputs, **options):
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        model.save(path, examples=tuple(inputs), durable=False, **options)
        print("added", path.relative_to(FOLDER))


def main():
    ml.use_device("cpu")
    for name, options in ENCODINGS.items():
        model = encoded_model("portable" in options)
        add(FOLDER / "encodings" / name, model, [floats(2, 3)], **options)
    for case in all_cases():
        model = case.build()
        folder = "ops" if case.name.startswith("ops.") else "layers"
        add(FOLDER / folder / file_name(case, model), model, case.inputs, portable=True)
    signatures.record_new()


if __name__ == "__main__":
    main()
