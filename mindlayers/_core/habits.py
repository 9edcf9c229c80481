"""The names that people bring from Keras and PyTorch, each with what to write here instead."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

_Class = TypeVar("_Class", bound=type)

_TRAINER = "ml.training.Trainer(model, loss, optimizer)"
_GRADIENTS = (
    "compute the loss inside `with ml.Tape() as tape:`, then call "
    "tape.gradients(loss, model.parameters())"
)


def _table(rows: Mapping[str, str]) -> dict[str, str]:
    return {name: advice for names, advice in rows.items() for name in names.split()}


ON_MODELS = _table(
    {
        "fit": f"use {_TRAINER}.fit(x, y)",
        "compile": f"give the loss and the optimiser to {_TRAINER}; predict compiles by itself",
        "evaluate": f"use {_TRAINER}.evaluate(x, y)",
        "train": "a layer trains in Trainer.fit, or under Tape(training=True)",
        "eval": "a layer infers unless it runs under Tape(training=True)",
        "to": "models follow use_device(), and set_precision() changes their type",
        "cuda cpu": "models follow use_device()",
        "half double": "use set_precision()",
        "state_dict get_weights": "use named_parameters(), or save() for a file",
        "load_state_dict load_weights set_weights": (
            "use ml.load() for a file, or assign() on each of named_parameters()"
        ),
        "save_weights": "use save()",
        "requires_grad_": "use freeze() or unfreeze()",
        "zero_grad": "gradients never add up, as tape.gradients() gives new ones",
        "get_layer get_submodule": 'use model["name"]',
        "register_forward_hook": 'use up_to("name") for the output of a part',
        "predict_proba": "use predict(), and ops.softmax() on it if the model gives logits",
        "predict_classes": "use classify()",
        "add add_module": "a model is fixed: build a new Sequential, or use replace()",
    }
)
ON_TENSORS = _table(
    {
        "backward grad": _GRADIENTS,
        "detach": "use ops.stop_gradient(x), or numpy() for the values",
        "requires_grad requires_grad_": "use tape.watch(x), or a parameter's trainable",
        "to": "tensors follow use_device(), and astype() changes their type",
        "cuda cpu": "tensors follow use_device(), and numpy() reads one back",
        "view": "use reshape()",
        "permute": "use transpose()",
        "unsqueeze": "use ops.expand_dims(x, axis)",
        "clone": "use copy()",
    }
)
ON_OPTIMIZERS = _table(
    {
        "zero_grad": "gradients never add up: call step(tape.gradients(loss, model.parameters()))",
        "apply_gradients": "use step(gradients)",
        "state_dict load_state_dict": "use ml.training.save() and ml.training.load()",
        "param_groups": "set lr on the optimiser, or give it a Group for some weights",
    }
)
_KERAS_LAYERS = {
    "Dense": "Linear(in_features, out_features)",
    "BatchNormalization": "BatchNorm1d or L.BatchNorm2d",
    "LayerNormalization": "LayerNorm",
    "GroupNormalization": "GroupNorm",
    "MultiHeadAttention": "MultiheadAttention",
    "SimpleRNN": "RNN",
    "Bidirectional": "LSTM(..., bidirectional=True)",
    "Activation": "ReLU, L.Softmax or another layer of the activation's name",
    "SpatialDropout2D": "Dropout2d",
    "SeparableConv2D DepthwiseConv2D": "Conv2d(..., groups=in_channels)",
    "TextVectorization": "Tokenizer",
    "Normalization StringLookup CategoryEncoding": "Columns",
    "RandomFlip": "RandomHorizontalFlip or L.RandomVerticalFlip",
    **{
        theirs.format(rank): ours.format(rank)
        for rank in (1, 2, 3)
        for theirs, ours in {
            "Conv{}D": "Conv{}d",
            "Conv{}DTranspose": "ConvTranspose{}d",
            "MaxPooling{0}D MaxPool{0}D": "MaxPool{}d",
            "AveragePooling{0}D AvgPool{0}D": "AvgPool{}d",
            "GlobalAveragePooling{}D": "GlobalAvgPool",
            "GlobalMaxPooling{}D": "GlobalMaxPool",
            "ZeroPadding{}D": "ZeroPad{}d",
            "UpSampling{}D": "Upsample",
        }.items()
    },
}
IN_LAYERS = _table(
    {
        **{theirs: f"use L.{ours}" for theirs, ours in _KERAS_LAYERS.items()},
        "Sequential": "use ml.Sequential",
        "Input InputLayer": "use ml.Input, with ml.Graph",
        "Layer Module": "use ml.Layer",
        "Parameter": "use ml.param() in a layer's class, or ml.Parameter",
        "ModuleList ModuleDict": "hold the layers in a field of a plain list or dict",
        "Lambda": "call ops in an ml.Graph, or in the forward of an ml.Layer",
    }
)
IN_PACKAGE = _table(
    {
        "Model": "use ml.Graph(inputs, outputs), or a subclass of ml.Layer",
        "Module": "use ml.Layer",
        "nn": "use ml.layers, and ml.ops for functions",
        "optim optimizers callbacks": "use ml.training",
        "losses": "the losses are in ml.layers",
        "Trainer": "use ml.training.Trainer",
        "no_grad inference_mode": "gradients are recorded only inside `with ml.Tape():`",
        "GradientTape": "use ml.Tape",
        "load_model": "use ml.load()",
        "manual_seed": "use ml.seed()",
        "tensor": "use ml.Tensor()",
    }
)
IN_TRAINING = _table(
    {
        "EarlyStopping": "write Trainer(..., patience=3, keep_best=True)",
        "ModelCheckpoint": "write fit(..., checkpoint=path)",
        "ReduceLROnPlateau": "give the optimiser schedule=PlateauSchedule()",
        "StepLR": "give the optimiser schedule=StepSchedule(step_size)",
        "CosineAnnealingLR CosineDecay": "give the optimiser schedule=CosineSchedule(steps)",
        "DataLoader": "give fit() the arrays or PyTorch's DataLoader, or use training.batches()",
    }
)


def missing(owner: str, name: str, habits: Mapping[str, str]) -> AttributeError:
    """The error for an attribute that does not exist, with our spelling if it is a known habit."""
    hint = f": {habits[name]}" if name in habits else ""
    return AttributeError(f"{owner} has no attribute {name!r}{hint}")


class _Absent:
    """A class attribute that raises when it is read, so that `hasattr` stays false."""

    def __init__(self, name: str, habits: Mapping[str, str]) -> None:
        self._name, self._habits = name, habits

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise missing(owner.__name__, self._name, self._habits)


def explains(habits: Mapping[str, str]) -> Callable[[_Class], _Class]:
    """Make a class explain these names. A `__getattr__` would slow down all its attributes."""

    def listed(self: Any) -> list[str]:
        return [name for name in object.__dir__(self) if name not in habits or hasattr(self, name)]

    def decorate(cls: _Class) -> _Class:
        for name in habits:
            setattr(cls, name, _Absent(name, habits))
        cls.__dir__ = listed  # type: ignore[method-assign, assignment]
        return cls

    return decorate
