"""`mindlayers convert`: between encodings, from other frameworks' files, and to ONNX."""

import argparse
import dataclasses
import filecmp
import os
import shutil
import stat
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np

from mindlayers import interop
from mindlayers._backends import host_only
from mindlayers._cli._output import say, say_json
from mindlayers._cli._paths import check_writable, is_same_file
from mindlayers._core.tensor import Tensor
from mindlayers._errors import FormatError, MindLayersError, SettingError
from mindlayers._layer.files import load
from mindlayers._layer.layer import Layer
from mindlayers._persistence.rewriting import convert
from mindlayers._persistence.saving import save
from mindlayers.interop._detect import import_foreign
from mindlayers.serialization.atomic import atomic_write
from mindlayers.serialization.differences import differences
from mindlayers.serialization.document import ENCODINGS
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.quantization import QuantizationReport
from mindlayers.serialization.reader import open_document
from mindlayers.serialization.replacing import check_holds_no_model, held_by
from mindlayers.serialization.tensors import QUANTIZED

EXAMPLE = "mindlayers convert model.onnx model.json.gz --quantize float16"

_OTHER_FORMATS = ".onnx", ".safetensors", ".npy"
_TARGETS = ".json, .json.gz, .onnx or .safetensors, or .npy for an ND4J array"
# JSON under one of these names would look like a conversion that had worked.
_NOT_WRITTEN = (".npz", ".pt", ".pth", ".pkl", ".h5", ".keras", ".tflite", ".gguf", ".zip", ".csv")
_ERAS = "auto", "old", "new"
_ANSWERS = {"yes": True, "no": False}


def _named_answer(text: str) -> tuple[str, bool]:
    name, _, answer = text.rpartition("=")
    if not name or answer not in _ANSWERS:
        raise argparse.ArgumentTypeError(f"expected NAME=yes or NAME=no, found {text!r}")
    return name, _ANSWERS[answer]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="IN",
        help="hf:NAME or hf:FOLDER for a model of transformers; "
        "or a mindlayers, ONNX, Keras, MindsEye or DL4J model, or an ND4J array",
    )
    parser.add_argument("target", metavar="OUT", help=_TARGETS)
    parser.add_argument("--weights", choices=ENCODINGS, help="the encoding (default: base64)")
    parser.add_argument(
        "--quantize", choices=QUANTIZED, help="round the weights to this type, for a smaller file"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace OUT even if that loses what it holds"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument_group("models of transformers").add_argument(
        "--too-long",
        choices=["cut", "refuse"],
        help="what the model does with a text that has more tokens than it can take",
    )
    onnx = parser.add_argument_group("ONNX files")
    onnx.add_argument(
        "--trainable",
        type=_named_answer,
        action="append",
        metavar="NAME=yes|no",
        help="whether this tensor is a weight; may be repeated",
    )
    onnx.add_argument("--tied", choices=_ANSWERS, help="whether layers with equal weights are tied")
    onnx.add_argument(
        "--dropout", choices=["training"], help="let dropout that is always on act in training only"
    )
    java = parser.add_argument_group("files from Java")
    java.add_argument(
        "--dense-order", choices=_ERAS, default="auto", help="the order of MindsEye's dense weights"
    )
    java.add_argument(
        "--pooling", choices=_ERAS, default="auto", help="the edge rule of MindsEye's GPU pooling"
    )
    java.add_argument(
        "--normalize",
        choices=_ANSWERS,
        help="whether a DL4J model's normalizer becomes its first layer",
    )
    java.add_argument(
        "--key", metavar="NAME", help="which array to take from an ND4J data set or document"
    )
    java.add_argument(
        "--max-bytes", type=int, metavar="N", help="how many bytes compressed data may expand to"
    )


def run(arguments: argparse.Namespace) -> int:
    suffix, target = _checked_suffix(arguments), arguments.target
    with host_only(), _rereadable(arguments.source) as source:
        imported = _published(source, arguments.too_long) or import_foreign(
            source,
            dense_order=arguments.dense_order,
            pooling=arguments.pooling,
            normalize=_ANSWERS.get(arguments.normalize),
            trainable=dict(arguments.trainable or ()),
            tied=_ANSWERS.get(arguments.tied),
            dropout=arguments.dropout,
            key=arguments.key,
            max_bytes=arguments.max_bytes,
        )
        job = _Conversion(source, imported, suffix, arguments.weights or "base64")
        in_place = imported is None and job.writes_a_model and is_same_file(source, target)
        if not in_place:
            check_writable(target, [source])
        if not job.writes_a_model:
            with naming_file(target, "written"):
                check_holds_no_model(target)
        if in_place and arguments.quantize and not arguments.overwrite:
            raise _refusal(target, "quantizing it in place would lose its exact weights")
        if not (in_place or arguments.overwrite):
            _check_nothing_is_lost(job, target)
        report = job.write(target, arguments.quantize)
    if arguments.json:
        say_json({"file": target, "quantization": report and dataclasses.asdict(report)})
    else:
        say(f"Wrote {target}" + (f". {report}" if report else ""))
    return 0


def _published(source: str, too_long: Literal["cut", "refuse"] | None) -> Layer | None:
    """The model that hf:NAME stands for. None for any other source."""
    if source.startswith("hf:") and not os.path.exists(source):
        return interop.from_pretrained(source.removeprefix("hf:"), too_long=too_long)
    if too_long:
        raise SettingError(f"--too-long is for hf:NAME, and {source} is a file; leave it out")
    return None


def _checked_suffix(arguments: argparse.Namespace) -> str:
    target: str = arguments.target
    check_writable(target)
    stem, suffix = os.path.splitext(target.lower())
    gzipped = suffix == ".gz" and stem.endswith(_OTHER_FORMATS + _NOT_WRITTEN)
    if gzipped or suffix in _NOT_WRITTEN:
        raise SettingError(f"expected OUT to end in {_TARGETS}, found {target}")
    if suffix in _OTHER_FORMATS and (arguments.weights or arguments.quantize):
        raise SettingError(
            f"--weights and --quantize are for model files, and {target} is not one; leave them out"
        )
    return suffix


@contextmanager
def _rereadable(source: str) -> Iterator[str]:
    """Give a path that can be read several times. A pipe is first copied to a temporary file."""
    if not os.path.exists(source) or not stat.S_ISFIFO(os.stat(source).st_mode):
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, "piped")
        with open(source, "rb") as pipe, open(copy, "wb") as file:
            shutil.copyfileobj(pipe, file)
        try:
            yield copy
        except MindLayersError as error:
            error.args = (str(error.args[0]).replace(copy, source),)
            raise


@dataclasses.dataclass
class _Conversion:
    source: str
    imported: Layer | Tensor | None  # None where the source is a model file of ours
    suffix: str
    weights: str

    @property
    def writes_a_model(self) -> bool:
        return self.suffix not in _OTHER_FORMATS

    def write(self, target: str, quantize: str | None) -> QuantizationReport | None:
        if not self.writes_a_model:
            _export(self.source, self.imported, target, self.suffix)
            return None
        if self.imported is None:
            return convert(self.source, target, self.weights, quantize)
        return save(self.imported, target, weights=self.weights, quantize=quantize, overwrite=True)


def _check_nothing_is_lost(job: _Conversion, target: str) -> None:
    """Refuse to replace the target, unless it is empty or the source can produce it again."""
    if not os.path.isfile(target) or not os.path.getsize(target):
        return
    held, given = held_by(target), held_by(job.source)
    keeps_extras = held is None or held.extras <= (given.extras if given else set())
    if keeps_extras and _can_be_made_again(job, target):
        return
    kind = held.kind if held else "something"
    raise _refusal(target, f"it holds {kind} that cannot be made again from {job.source}")


def _can_be_made_again(job: _Conversion, target: str) -> bool:
    quantize = None
    if job.writes_a_model:
        try:
            with open_document(target) as old:
                old.check_whole()
                rounded = (r for r in old.tensors.values() if r.quantized and not r.compact)
                quantize = next((record.quantized for record in rounded), None)
        except FormatError:
            return False
        if job.imported is None and _same_models(job.source, target):
            return True
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        trial = os.path.join(folder, f"trial{job.suffix}".removesuffix(".gz"))
        dataclasses.replace(job, weights="base64").write(trial, quantize)
        if job.writes_a_model:
            return _same_models(trial, target)
        return filecmp.cmp(trial, target, shallow=False)


def _same_models(first: str, second: str) -> bool:
    with open_document(first) as one, open_document(second) as other:
        return not any(differences(one, other).values())


def _refusal(target: str, loss: str) -> SettingError:
    return SettingError(f"{target}: {loss}; choose another name, or pass --overwrite to replace it")


def _export(source: str, imported: Layer | Tensor | None, target: str, suffix: str) -> None:
    if suffix == ".npy":
        if not isinstance(imported, Tensor):
            raise SettingError(f"only an ND4J array can become {target}, and {source} is not one")
        with naming_file(target, "written"), atomic_write(target) as file:
            np.save(file, imported.numpy())
        return
    if isinstance(imported, Tensor):
        raise SettingError(
            f"{source} holds an array, so OUT must end in .json or .npy, found {target}"
        )
    if imported is None:
        with open_document(source) as document:  # an export reads only the model's own tensors
            document.check_whole()
    if suffix == ".safetensors":
        interop.save_safetensors(load(source) if imported is None else imported, target)
    elif imported is not None:
        interop.to_onnx(imported, target)
    else:
        from mindlayers.interop._onnx_export import export_file

        export_file(source, target)
