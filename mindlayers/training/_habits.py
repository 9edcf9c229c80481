"""Tells users of Keras, PyTorch and scikit-learn how a `Trainer` spells what they have written."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from mindlayers._errors import SettingError
from mindlayers._module.fields import ArgumentError

Method = TypeVar("Method", bound=Callable[..., Any])

_STREAM = "pass it as x"
_ARGUMENTS = {
    "validation_data": "write validation=(x, y)",
    "validation_split": "write validation=0.2",
    "validation_fraction": "write validation=0.2",
    "eval_set": "write validation=(x, y)",
    "val_dataloaders": "write validation=loader",
    "train_dataloaders": _STREAM,
    "X": _STREAM,
    "validation_batch_size": "validation uses batch_size",
    "validation_freq": "validation follows every epoch",
    "validation_steps": "give validation=lambda: itertools.islice(batches, steps)",
    "verbose": "write progress=False to hide the bar of fit(); evaluate() prints nothing",
    "max_epochs": "write epochs=",
    "num_epochs": "write epochs=",
    "max_iter": "write epochs=",
    "initial_epoch": "epochs counts from the start of the run, and the trainer knows its epoch",
    "steps_per_epoch": "write max_steps=, or give lambda: itertools.islice(batches, steps) as x",
    "steps": "give itertools.islice(batches, steps) as x",
    "ckpt_path": "write checkpoint=path, resume=True",
    "resume_from_checkpoint": "write checkpoint=path, resume=True",
    "return_dict": "the scores always come as a dict",
    "sampler": "give a DataLoader as x, or write shuffle=False",
    "seed": "write Trainer(..., seed=0)",
    "random_state": "write Trainer(..., seed=0)",
    "metrics": "write Trainer(..., metrics=[...])",
    "patience": "write Trainer(..., patience=3)",
    "early_stopping": "write Trainer(..., patience=3, keep_best=True)",
    "lr": "give it to the optimiser, as in Adam(lr=0.001)",
    "learning_rate": "give it to the optimiser, as in Adam(lr=0.001)",
}
_METHODS = {
    "compile": "give the loss, the optimiser and the metrics to Trainer(model, loss, optimizer)",
    "train": "write trainer.fit(x, y)",
    "train_on_batch": "write trainer.fit(batches), or a loop of your own with a Tape",
    "fit_generator": "write trainer.fit(lambda: batches())",
    "partial_fit": "write trainer.fit(x, y, new_epoch=True)",
    "test": "write trainer.evaluate(x, y)",
    "validate": "write trainer.evaluate(x, y)",
    "score": "write trainer.evaluate(x, y)",
    "predict": "write trainer.model.predict(x)",
    "classify": "write trainer.model.classify(x)",
    "save_checkpoint": "write trainer.save(path)",
}
_LOSSES = {
    "CrossEntropyLoss": "crossentropy categoricalcrossentropy sparsecategoricalcrossentropy ce log",
    "BCEWithLogitsLoss": "binarycrossentropy bce bcewithlogits",
    "MSELoss": "mse meansquarederror squarederror l2",
    "L1Loss": "mae meanabsoluteerror l1",
    "HuberLoss": "huber smoothl1",
    "KLDivLoss": "kldivergence kldiv kld",
    "NLLLoss": "nll",
}
_OPTIMIZERS = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "LBFGS")


class _NoSuchMethod(SettingError, AttributeError):
    """A method of another library's trainers or models."""


def with_argument_hints(method: Method) -> Method:
    """Wrap a method so that an unknown keyword gets an error that says what to write instead."""
    known = list(inspect.signature(method).parameters)[1:]

    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            if name not in known:
                similar = [f"write {n}=" for n in difflib.get_close_matches(name, known, 1)]
                hint = _ARGUMENTS.get(name) or [*similar, f"it takes {', '.join(known)}"][0]
                raise ArgumentError(f"{method.__name__}() has no argument {name!r}: {hint}")
        return method(*args, **kwargs)

    return checked  # type: ignore[return-value]


def no_such_attribute(name: str) -> AttributeError:
    if name in _METHODS:
        return _NoSuchMethod(f"a Trainer has no {name}(): {_METHODS[name]}")
    return AttributeError(f"'Trainer' object has no attribute {name!r}")


def refuse_names(setting: str, value: object) -> None:
    """Refuse a loss or an optimiser that is given by its name, or is PyTorch's or Keras's."""
    is_foreign = type(value).__module__.partition(".")[0] in ("torch", "keras")
    if setting not in ("loss", "optimizer") or not (isinstance(value, str) or is_foreign):
        return
    given = value if isinstance(value, str) else type(value).__name__
    key = given.lower().replace("_", "").removesuffix("loss")
    if setting == "loss":
        ours = next((n for n, keys in _LOSSES.items() if key in keys.split()), None)
        spelling = f"mindlayers.layers.{ours or 'CrossEntropyLoss'}()"
    else:
        ours = next((n for n in _OPTIMIZERS if n.lower() == key), None)
        spelling = f"mindlayers.training.{ours or 'Adam'}(lr=0.001)"
    found = repr(value) if isinstance(value, str) else f"another library's {given}"
    spelling += "" if ours else " or the like"
    raise SettingError(f"{setting}: expected an object, found {found:.60}; write {spelling}")
