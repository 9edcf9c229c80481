"""`mindlayers convert`: between encodings, from other frameworks' files, and to ONNX."""

import argparse
import dataclasses
import zipfile
from contextlib import suppress

from mindlayers import interop
from mindlayers._cli._output import say, say_json
from mindlayers._core.layer import Layer
from mindlayers._errors import SettingError
from mindlayers._persistence import load, save
from mindlayers._persistence.rewriting import convert
from mindlayers.serialization.document import ENCODINGS
from mindlayers.serialization.errors import ForeignFileError
from mindlayers.serialization.quantization import QuantizationReport
from mindlayers.serialization.tensors import QUANTIZED

EXAMPLE = "mindlayers convert model.onnx model.json.gz --quantize float16"

_IMPORTERS = ("from_onnx", "from_mindseye", "from_dl4j")
_EXPORTERS = {".onnx": "to_onnx", ".safetensors": "save_safetensors"}
_ARCHIVES = {"configuration.json": "from_dl4j", "model.json": "from_mindseye"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="a mindlayers, ONNX, MindsEye or DL4J model")
    parser.add_argument("target", metavar="OUT", help=".json, .json.gz, .onnx or .safetensors")
    parser.add_argument("--weights", choices=ENCODINGS, help="the encoding (default: base64)")
    parser.add_argument("--quantize", choices=QUANTIZED, help="store the parameters narrower")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    source, target = arguments.source, arguments.target
    exporter = next((v for k, v in _EXPORTERS.items() if target.lower().endswith(k)), None)
    if exporter and (arguments.weights or arguments.quantize):
        raise SettingError(f"--weights and --quantize are for model files, and {target} is not one")
    weights = arguments.weights or "base64"
    report: QuantizationReport | None = None
    if exporter:
        try:
            model = load(source)
        except ForeignFileError as error:
            model = _import(source, error)
        getattr(interop, exporter)(model, target)
    else:
        try:
            report = convert(source, target, weights, arguments.quantize)
        except ForeignFileError as error:
            report = save(
                _import(source, error), target, weights=weights, quantize=arguments.quantize
            )
    if arguments.json:
        say_json({"file": target, "quantization": report and dataclasses.asdict(report)})
    else:
        say(f"Wrote {target}" + (f". {report}" if report else ""))
    return 0


def _import(path: str, refusal: ForeignFileError) -> Layer:
    # The refusal names the function that reads a format it knows.
    importer = next((name for name in _IMPORTERS if f"ml.interop.{name}" in str(refusal)), None)
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        importer = next((v for k, v in _ARCHIVES.items() if k in archive.namelist()), None)
    if importer is None and path.lower().endswith(".onnx"):
        importer = "from_onnx"
    if importer is None:
        raise refusal
    model: Layer = getattr(interop, importer)(path)
    return model
