"""Finding a published model's folder, and reading the data in it."""

import json
import os
from pathlib import Path
from typing import Any

from mindlayers._errors import FormatError, SettingError, printable
from mindlayers.serialization.errors import naming_file

# Settings, vocabularies and weights. Code, pickles and other formats are never fetched.
_WANTED = [
    *("*.json", "*.jinja", "vocab*.txt", "merges.txt", "*.model", "*.spm", "*.codes"),
    *("model.safetensors", "model-*.safetensors", "*_Dense/model.safetensors"),
]


def first_line(error: BaseException) -> str:
    return printable(str(error).strip().partition("\n")[0][:300]) or type(error).__name__


def folder_of(source: Any, revision: str | None) -> Path:
    """The folder itself, or the one to which the model of this name has been downloaded."""
    if not isinstance(source, str | os.PathLike):
        raise SettingError(f"expected a model's name or folder, found {source!r:.60}")
    name = os.fsdecode(source)
    if os.path.isdir(folder := os.path.expanduser(name)):
        if revision is not None:
            raise SettingError(f"{name} is a folder, and so has no revision {revision!r}")
        return Path(folder)
    if os.path.exists(folder):
        raise FormatError(f"{name}: expected the folder that holds config.json, found a file")
    if not isinstance(source, str) or name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise FormatError(f"{name}: there is no such folder")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=_WANTED))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise FormatError(
            f"{printable(name)} is not a folder, and could not be downloaded from the Hugging Face "
            f"hub: {first_line(error)}"
        ) from error


def read_json(path: Path, kind: type = dict) -> Any:
    """The settings in a file, which are empty if there is no such file."""
    if not path.exists():
        return kind()
    with naming_file(str(path), "read"):
        try:
            content = json.loads(path.read_text("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise FormatError(f"expected JSON: {first_line(error)}") from None
        if not isinstance(content, kind):
            raise FormatError(f"expected a JSON {kind.__name__}, found {content!r:.60}")
    return content


def inside(folder: Path, name: Any) -> Path:
    """The path for a name that one of the model's files gives, which may not leave its folder."""
    if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
        raise FormatError(f"expected a name inside the model's folder, found {name!r:.60}")
    return folder / name


def read_weights(folder: Path) -> dict[str, Any]:
    """PyTorch tensors by name, from one safetensors file or from its shards."""
    from safetensors.torch import load_file

    paths = [folder / "model.safetensors"]
    if not paths[0].exists():
        shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
        if not isinstance(shards, dict):
            raise FormatError(
                "expected model.safetensors. Other files of weights can hold code, and are never "
                "opened: if you trust them, load the model in transformers, and write a new "
                "folder with save_pretrained"
            )
        paths = sorted({inside(folder, name) for name in shards.values()})
    weights: dict[str, Any] = {}
    for path in paths:
        with naming_file(str(path), "read"):
            try:
                weights |= load_file(path)
            except Exception as error:  # the library has an error class of its own
                raise FormatError(f"expected safetensors: {first_line(error)}") from None
    return weights
