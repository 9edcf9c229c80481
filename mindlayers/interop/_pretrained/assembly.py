"""Putting a published model together: the preparation of its input, its network and its labels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from mindlayers._core.symbolic import Input
from mindlayers._errors import FormatError, MindLayersError, printable
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential
from mindlayers.interop._pretrained import text
from mindlayers.interop._pretrained.files import first_line, folder_of, read_json
from mindlayers.interop._pretrained.generation import generation_settings
from mindlayers.interop._pretrained.loading import load_config, load_module
from mindlayers.interop._pretrained.network import convert_network, main_inputs
from mindlayers.interop._pretrained.sentences import sentence_steps
from mindlayers.interop._pretrained.sound import frame_counter, sound_layer

_PROCESSORS = "preprocessor_config.json", "processor_config.json"


def convert(source: Any, revision: str | None, too_long: str | None) -> Layer:
    folder = folder_of(source, revision)
    name = printable(os.fsdecode(source))
    try:
        with _quietly():
            return _converted(folder, too_long)
    except MindLayersError as error:
        if not str(error.args[0]).startswith(str(folder)):
            error.args = (f"{name}: {error.args[0]}", *error.args[1:])
        raise
    except MemoryError:
        raise
    except Exception as error:  # transformers may raise anything for a damaged folder
        raise FormatError(
            f"{name}: it cannot be loaded by transformers {transformers.__version__}. Check that "
            "its files are complete and belong together, or upgrade transformers. That library "
            f"reports {type(error).__name__}: {first_line(error)}"
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers, whose remarks are about a module that the user never sees."""
    logging = transformers.utils.logging
    level, shows_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if shows_bars:
            logging.enable_progress_bar()


def _converted(root: Path, too_long: str | None) -> Layer:
    folder, after = sentence_steps(root)
    config = load_config(folder)
    module, missing = load_module(folder, config, with_head=not after)
    if after and config.is_encoder_decoder:
        module, missing = module.get_encoder(), {n for n in missing if not n.startswith("decoder.")}
        module.config.is_encoder_decoder = False
    shapes: dict[str, Any] = dict.fromkeys(main_inputs(module))
    parts: dict[str, Layer] = {}
    metadata = _labels(module)
    has_processor = any(read_json(folder / name) for name in _PROCESSORS)
    if "pixel_values" in shapes and has_processor:
        from mindlayers.interop._pretrained.pictures import picture_preparation

        steps = metadata["preprocessing"] = picture_preparation(folder, config)
        shapes["pixel_values"] = (steps["channels"], *steps["size"]) if "size" in steps else None
    elif shapes.keys() & {"input_values", "input_features"} and has_processor:
        audio = parts["audio"] = sound_layer(folder)
        if "input_features" in shapes:
            shapes["input_features"] = audio.input().shape[1:]
    if (theirs := text.load_tokenizer(folder, config)) is not None:
        own = read_json(folder / "sentence_bert_config.json") if after else {}
        limit = own.get("max_seq_length") or text.longest_text(theirs, module)
        too_long, lowercase = too_long or ("cut" if after else "refuse"), own.get("do_lower_case")
        parts["tokenizer"] = text.tokenizer_layer(theirs, config, limit, too_long, bool(lowercase))
    if module.can_generate():
        metadata["generation"] = generation_settings(folder, config, theirs)
    elif type(module).__name__.endswith("ForCTC"):
        metadata["generation"] = {"blank_token": config.pad_token_id}
        if getattr(parts.get("audio"), "gives_mask", False):
            parts["lengths"] = frame_counter(module)
    network = convert_network(module, missing, shapes)
    if "classes" in metadata:  # so that they stay with the head
        network.metadata.update({k: metadata[k] for k in ("classes", "scores") if k in metadata})
    model = _joined(parts, network, after)
    model.metadata.update(metadata)
    return model


def _labels(module: Any) -> dict[str, Any]:
    """The metadata that names the classes, if the model gives a logit for each class."""
    config = module.config
    is_classifier = (
        "Classification" in type(module).__name__ or "Segmentation" in type(module).__name__
    )
    if not is_classifier or config.num_labels < 2:
        return {}
    labels: dict[str, Any] = {"classes": [config.id2label[n] for n in range(config.num_labels)]}
    if config.problem_type == "regression":
        return {}
    if config.problem_type == "multi_label_classification":
        labels["scores"] = "multilabel-logits"
    return labels


def _joined(parts: dict[str, Layer], network: Graph, after: dict[str, Layer]) -> Layer:
    """Join the parts into one model. An input without a layer to prepare it stays an array."""
    declared = {x.name: x for x in network.inputs if x.name not in network.optional_inputs}
    reader = "tokenizer" if "input_ids" in declared else "audio"
    if len(declared) == 1 and not after and parts.keys() <= {reader} and "audio" not in parts:
        return Sequential({**parts, "network": network})
    inputs: dict[Any, Any] = {}
    given: dict[Any, Any] = {}
    if reader in parts:
        layer: Any = parts[reader]
        raw = layer.input()
        inputs[raw.name], taken = raw, network._positional_inputs()
        given = {name: x for name, x in layer(raw).items() if name in taken}
    for name, x in declared.items():
        if name not in given:
            shape = (
                x.shape
                if name != "pixel_values" or "input_ids" not in declared
                else ("pictures", *x.shape[1:])
            )
            inputs[name] = given[name] = Input(shape, x.dtype)
    if after and "attention_mask" not in given:
        inputs["attention_mask"] = given["attention_mask"] = Input(x.shape, "int64")
    outputs: Any = network(**given)
    if "lengths" in parts:
        outputs = {**outputs, "lengths": parts["lengths"](given["attention_mask"])}
    for place, step in enumerate(after.values()):
        mask = () if place else (given["attention_mask"],)
        outputs = step(outputs if place else outputs["last_hidden_state"], *mask)
    return Graph(inputs, outputs, names={**parts, "network": network, **after})
