"""Converts losses and metrics between the forms that users give, trainers hold and files store."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers.serialization.fields import checked_argument
from mindlayers.training._configured import Rate, Record, checked_record
from mindlayers.training._functions import Function, FunctionLoss, without_partial
from mindlayers.training._named_outputs import LossPerOutput

_Called: TypeAlias = Layer | Callable[[Any, Any], Any]
GivenLoss: TypeAlias = _Called | Mapping[str, _Called | tuple[_Called, float]]
GivenMetrics: TypeAlias = Sequence[str | _Called] | Mapping[str, str | _Called]


def held_loss(given: Any) -> Any:
    """A function or a dict of losses as a layer. Anything else is left for its field to check."""
    if isinstance(given, str):
        raise SettingError(
            f"expected a layer such as MSELoss(), or a function, found {given!r:.60}"
        )
    if not isinstance(given, Mapping):
        given = _held_function(given)
        return FunctionLoss(given) if isinstance(given, Function) else given
    if not given:
        raise SettingError("expected a loss for at least one output, found an empty dict")
    losses, factors = {}, {}
    for name, loss in given.items():
        loss, factor = loss if isinstance(loss, tuple) and len(loss) == 2 else (loss, 1.0)
        if isinstance(loss, Mapping):
            raise SettingError(f"{name}: expected a layer or a function, found a dict")
        losses[name], factors[name] = held_loss(loss), checked_argument(name, factor, Rate)
    return LossPerOutput(losses, factors)


def held_metrics(given: Any) -> Any:
    if isinstance(given, Mapping):
        return {name: _held_function(metric) for name, metric in given.items()}
    if isinstance(given, str):
        raise SettingError(f"expected a list such as [{given!r:.60}], found one name")
    if isinstance(given, list | tuple) and any(map(callable, given)):
        named = {_name_of(metric): metric for metric in given}
        if len(named) < len(given) or "<lambda>" in named:
            raise SettingError(
                "expected a name for each metric, but one is a lambda or two have the same name. "
                "Give a dict, as in {'name': function}"
            )
        return held_metrics(named)
    return given


def _name_of(metric: Any) -> str:
    if isinstance(metric, str):
        return metric
    return str(getattr(without_partial(metric), "__name__", type(metric).__name__))


def _held_function(given: Any) -> Any:
    is_plain = callable(given) and not isinstance(given, Layer | Function)
    return Function.of(given) if is_plain else given


def saved_scores(loss: Layer, metrics: Any) -> Record:
    """The settings `loss` and `metrics` for a checkpoint, with a record for each function."""
    if isinstance(metrics, Mapping):
        metrics = {n: m.record if isinstance(m, Function) else m for n, m in metrics.items()}
    return {"loss": _saved_loss(loss), "metrics": metrics}


def _saved_loss(loss: Layer) -> Any:
    if isinstance(loss, LossPerOutput):
        parts = {name: (_saved_loss(one), loss.factors[name]) for name, one in loss.losses.items()}
        return {"outputs": parts}
    return loss.function.record if isinstance(loss, FunctionLoss) else loss


def read_scores(record: Any, place: str) -> Record:
    """What `saved_scores` wrote, from a trainer's record, which may come from any file."""
    settings = record.get("settings") if isinstance(record, dict) else None
    if not isinstance(settings, dict):
        return {}  # the check of the whole record reports this

    def read(value: Any, name: str) -> Any:
        return Function.from_record(value, f"{place}.{name}") if isinstance(value, dict) else value

    loss, metrics = settings.get("loss"), settings.get("metrics", ())
    if isinstance(loss, dict) and "outputs" in loss:
        parts = checked_record(loss, {"outputs": dict[str, tuple[Any, float]]}, f"{place}.loss")
        loss = {n: (read(one, "loss"), factor) for n, (one, factor) in parts["outputs"].items()}
    else:
        loss = read(loss, "loss")
    if isinstance(metrics, dict):
        metrics = {name: read(metric, "metrics") for name, metric in metrics.items()}
    return {"loss": loss, "metrics": metrics}


def give_functions(name: str, saved: Any, given: Any, verify: bool) -> None:
    """Put the `given` functions into a loaded loss or dict of metrics. Its layers stay as saved."""
    wanted = _functions(saved)
    found = _functions(held_loss(given) if name == "loss" else held_metrics(given))
    for key, function in found.items():
        place = name if key is None else f"{name}[{key!r}]"
        if key not in wanted:
            raise SettingError(f"{place}: the run had no function here, found {function!r}")
        if verify and function != wanted[key]:
            raise SettingError(
                f"{place}: the run used {wanted[key]!r}, found {function!r}, whose code or "
                "constants differ. If the change is meant, pass verify=False"
            )
        vars(wanted[key]).update(vars(function))
    if not found:
        raise SettingError(
            f"{name}: expected only functions here, as the checkpoint already holds everything else"
        )


def _functions(held: Any) -> dict[str | None, Function]:
    parts = held.losses if isinstance(held, LossPerOutput) else held
    named = parts.items() if isinstance(parts, Mapping) else [(None, parts)]
    found = {key: part.function if isinstance(part, FunctionLoss) else part for key, part in named}
    return {key: part for key, part in found.items() if isinstance(part, Function)}
