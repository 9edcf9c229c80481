"""`mindlayers convert`: between encodings, from other frameworks' files, and to ONNX."""

import argparse
import dataclasses
import os

import numpy as np

from mindlayers import interop
from mindlayers._cli._output import say, say_json
from mindlayers._core.layer import Layer
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers._persistence import load, save
from mindlayers._persistence.rewriting import convert
from mindlayers.interop._detect import import_foreign
from mindlayers.serialization.atomic import atomic_write
from mindlayers.serialization.document import ENCODINGS
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.tensors import QUANTIZED

EXAMPLE = "mindlayers convert model.onnx model.json.gz --quantize float16"

_EXPORTERS = {".onnx": "to_onnx", ".safetensors": "save_safetensors"}
_TARGETS = ".json, .json.gz, .onnx or .safetensors, or .npy for an ND4J array"
# JSON under one of these names would look like a conversion that had worked.
_NOT_WRITTEN = (".npz", ".pt", ".pth", ".pkl", ".h5", ".keras", ".tflite", ".gguf", ".zip", ".csv")
_ERAS = "auto", "old", "new"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="IN", help="a mindlayers, ONNX, MindsEye or DL4J model, or an ND4J array"
    )
    parser.add_argument("target", metavar="OUT", help=_TARGETS)
    parser.add_argument("--weights", choices=ENCODINGS, help="the encoding (default: base64)")
    parser.add_argument("--quantize", choices=QUANTIZED, help="store the parameters narrower")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    java = parser.add_argument_group("files from Java")
    java.add_argument(
        "--dense-order", choices=_ERAS, default="auto", help="the order of MindsEye's dense weights"
    )
    java.add_argument(
        "--pooling", choices=_ERAS, default="auto", help="the edge rule of MindsEye's GPU pooling"
    )
    java.add_argument("--key", metavar="NAME", help="one array of an ND4J data set or document")
    java.add_argument(
        "--max-bytes", type=int, metavar="N", help="the most that compressed data may expand to"
    )


def run(arguments: argparse.Namespace) -> int:
    source, target = arguments.source, arguments.target
    suffix = os.path.splitext(target)[1].lower()
    if suffix in _NOT_WRITTEN:
        raise SettingError(f"expected OUT to end in {_TARGETS}, found {target}")
    exporter = _EXPORTERS.get(suffix)
    if (exporter or suffix == ".npy") and (arguments.weights or arguments.quantize):
        raise SettingError(f"--weights and --quantize are for model files, and {target} is not one")
    weights = arguments.weights or "base64"
    imported = import_foreign(
        source,
        dense_order=arguments.dense_order,
        pooling=arguments.pooling,
        key=arguments.key,
        max_bytes=arguments.max_bytes,
    )
    report = None
    if suffix == ".onnx" and imported is None:
        from mindlayers.interop._onnx_export import export_file

        export_file(source, target)
    elif exporter:
        model = load(source) if imported is None else imported
        if not isinstance(model, Layer):
            raise SettingError(
                f"{source} holds an array, so expected .json or .npy, found {target}"
            )
        getattr(interop, exporter)(model, target)
    elif suffix == ".npy":
        if not isinstance(imported, Tensor):
            raise SettingError(f"only an ND4J array can become {target}, and {source} is not one")
        with naming_file(target, "written"), atomic_write(target) as file:
            np.save(file, imported.numpy())
    elif imported is None:
        report = convert(source, target, weights, arguments.quantize)
    else:
        report = save(imported, target, weights=weights, quantize=arguments.quantize)
    if arguments.json:
        say_json({"file": target, "quantization": report and dataclasses.asdict(report)})
    else:
        say(f"Wrote {target}" + (f". {report}" if report else ""))
    return 0
