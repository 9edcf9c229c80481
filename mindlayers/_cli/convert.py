"""`mindlayers convert`: between encodings, from other frameworks' files, and to ONNX."""

import argparse
import dataclasses
import os

import numpy as np

from mindlayers import interop
from mindlayers._cli._output import say, say_json
from mindlayers._cli._paths import check_writable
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

_OTHER_FORMATS = ".onnx", ".safetensors", ".npy"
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
    suffix = _checked_suffix(arguments)
    weights = arguments.weights or "base64"
    imported = import_foreign(
        source,
        dense_order=arguments.dense_order,
        pooling=arguments.pooling,
        key=arguments.key,
        max_bytes=arguments.max_bytes,
    )
    if imported is not None or suffix in _OTHER_FORMATS:
        check_writable(target, [source])
    report = None
    if suffix in _OTHER_FORMATS:
        _export(source, imported, target, suffix)
    elif imported is None:
        report = convert(source, target, weights, arguments.quantize)
    else:
        report = save(imported, target, weights=weights, quantize=arguments.quantize)
    if arguments.json:
        say_json({"file": target, "quantization": report and dataclasses.asdict(report)})
    else:
        say(f"Wrote {target}" + (f". {report}" if report else ""))
    return 0


def _checked_suffix(arguments: argparse.Namespace) -> str:
    target: str = arguments.target
    check_writable(target)
    stem, suffix = os.path.splitext(target.lower())
    gzipped = suffix == ".gz" and stem.endswith(_OTHER_FORMATS + _NOT_WRITTEN)
    if gzipped or suffix in _NOT_WRITTEN:
        raise SettingError(f"expected OUT to end in {_TARGETS}, found {target}")
    if suffix in _OTHER_FORMATS and (arguments.weights or arguments.quantize):
        raise SettingError(f"--weights and --quantize are for model files, and {target} is not one")
    return suffix


def _export(source: str, imported: Layer | Tensor | None, target: str, suffix: str) -> None:
    """`imported` is None where the source is a model file of ours."""
    if suffix == ".npy":
        if not isinstance(imported, Tensor):
            raise SettingError(f"only an ND4J array can become {target}, and {source} is not one")
        with naming_file(target, "written"), atomic_write(target) as file:
            np.save(file, imported.numpy())
        return
    if isinstance(imported, Tensor):
        raise SettingError(f"{source} holds an array, so expected .json or .npy, found {target}")
    if suffix == ".safetensors":
        interop.save_safetensors(load(source) if imported is None else imported, target)
    elif imported is not None:
        interop.to_onnx(imported, target)
    else:
        from mindlayers.interop._onnx_export import export_file

        export_file(source, target)
