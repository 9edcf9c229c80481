"""A layer class's fields: read from its annotations, and filled from a constructor's arguments."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Number
from types import FrameType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    TypeAlias,
    TypeVar,
    get_origin,
    get_type_hints,
)

import numpy as np
from numpy.typing import ArrayLike

from mindlayers._core.parameter import Parameter, as_parameter
from mindlayers._core.refcount import Counted
from mindlayers._errors import SettingError
from mindlayers.init import _PerLayer, fan_in_uniform
from mindlayers.serialization import limits
from mindlayers.serialization.fields import FieldType, field_type

REQUIRED: Any = object()

# `OrArray[T]` marks a field that the constructor also accepts as any array. A type checker gives a
# field and its argument the same type. `T | Any` accepts any argument, yet checks uses as `T`.
T = TypeVar("T")
if TYPE_CHECKING:
    OrArray: TypeAlias = T | Any
else:
    OrArray = Annotated[T, "or an array"]


@dataclass(frozen=True)
class ParameterRule:
    """How to make a weight, as `param` declares it."""

    shape: Any
    init: Any
    trainable: bool

    def build(self, layer: Any, given: Any, storage: str, draw: bool) -> Any:
        """The field's value: a parameter, None, or a dict of parameters."""
        shape = self.shape(layer) if callable(self.shape) else self.shape
        if not isinstance(shape, dict):
            return self._one(layer, shape, given, storage, draw)
        given = {} if given is None else given
        if not isinstance(given, dict) or given.keys() - shape.keys():
            found = list(given) if isinstance(given, dict) else type(given).__name__
            raise SettingError(f"expected a dict with keys among {list(shape)}, found {found}")
        built = {}
        for name, one in shape.items():
            try:
                built[name] = self._one(layer, one, given.get(name), storage, draw)
            except SettingError as error:
                raise SettingError(f"{name}: {error}") from None
        return built

    def _one(
        self, layer: Any, shape: Any, given: Any, storage: str, draw: bool
    ) -> Parameter | None:
        if shape is None:
            if given is not None:
                raise SettingError("expected None, as the other settings leave this parameter out")
            return None
        shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        if not all(isinstance(size, Integral) and int(size) >= 0 for size in shape):
            raise SettingError(f"expected a shape of whole numbers from 0, found {shape!r:.60}")
        if math.prod(map(int, shape)) > limits.ELEMENTS:
            raise SettingError(f"expected a shape that some memory could hold, found {shape}")
        if given is None and not draw:
            raise SettingError(f"expected a parameter of shape {shape}, found none")
        parameter = as_parameter(self._initial(layer, shape) if given is None else given, storage)
        if parameter.shape != shape:
            raise SettingError(f"expected shape {shape}, found {parameter.shape}")
        if not self.trainable:
            parameter._buffer = True
        return parameter

    def _initial(self, layer: Any, shape: tuple[int, ...]) -> Any:
        init = self.init.choose(layer) if isinstance(self.init, _PerLayer) else self.init
        values = init(shape) if callable(init) else init
        if callable(values):
            raise SettingError(
                "expected init to give an array, found a function: write init=f(...)"
            )
        if isinstance(values, Number):
            return np.full(shape, values)
        if isinstance(values, str) or values is None:
            raise SettingError(
                "expected init to be a number, an array or a function such as init.zeros, "
                f"found {values!r:.60}"
            )
        return values


@dataclass(frozen=True)
class ChildRule:
    """How to build a child layer, as `child` declares it."""

    build: Callable[[Any], Any]


def param(
    shape: Callable[[Any], Any] | tuple[int, ...] | int,
    init: Callable[[tuple[int, ...]], Any] | _PerLayer | ArrayLike = fan_in_uniform,
    *,
    trainable: bool = True,
) -> Any:
    """Declare a layer's weight. The constructor makes it, unless it is passed in by keyword.

    `shape` is a shape, or a function from the layer to one. The function may give None to leave the
    weight out, or a dict of shapes for weights whose names depend on the settings. `init` is a
    number, an array or a function of the shape (see `mindlayers.init`). With `trainable=False` the
    weight never gets a gradient.
    """
    return ParameterRule(shape, init, trainable)


def child(build: Callable[[Any], Any]) -> Any:
    """Declare a part that the constructor builds from the layer, unless it is passed by keyword.

    `build` gives a layer, None, or a list or dict of layers.
    """
    if not callable(build) or isinstance(build, Counted | type):
        raise SettingError(
            f"child: expected a function such as lambda layer: Linear(4, 4), found {build!r:.60}"
        )
    return ChildRule(build)


class _UndefinedName(SettingError):
    """An annotation names something that does not exist, or not yet."""


@dataclass
class Field:
    """One annotated name of a class body: a setting, a weight or a child."""

    name: str
    annotation: Any
    owner: type
    default: Any = REQUIRED
    factory: Any = REQUIRED
    rule: ParameterRule | ChildRule | None = None
    keyword_only: bool = False
    _type: FieldType | None = None
    _local_names: dict[str, Any] | None = None

    @property
    def type(self) -> FieldType:
        """The type that checks and saves a value. It is built on first use, for a quick import."""
        return self._type or self._resolve()

    def resolve_early(self, local_names: dict[str, Any]) -> None:
        """Check the annotation now, unless it names something that is defined further down."""
        self._local_names = {n: v for n, v in local_names.items() if n in str(self.annotation)}
        with suppress(_UndefinedName):
            self._resolve()

    def _resolve(self) -> FieldType:
        holder = type("", (), {"__annotations__": {"it": self.annotation}})
        holder.__module__ = self.owner.__module__
        names = {**(self._local_names or {}), self.owner.__name__: self.owner}
        try:
            hint = get_type_hints(holder, localns=names, include_extras=True)["it"]
            self._type = field_type(hint)
        except (SettingError, NameError) as error:
            kind = _UndefinedName if isinstance(error, NameError) else SettingError
            raise kind(f"{self.owner.__name__}.{self.name}: {error}") from None
        self._local_names = None
        return self._type

    @property
    def required(self) -> bool:
        return self.default is REQUIRED and self.factory is REQUIRED and self.rule is None

    def default_value(self) -> Any:
        return self.default if self.factory is REQUIRED else self.factory()


def declared_fields(cls: type) -> list[Field]:
    """The fields that a class body itself declares."""
    annotations = dict(inspect.get_annotations(cls))
    for name, value in vars(cls).items():
        if isinstance(value, ParameterRule | ChildRule):
            annotations.setdefault(name, Any)
    fields = []
    keyword_only = False
    for name, annotation in annotations.items():
        text = annotation if isinstance(annotation, str) else ""
        keyword_only |= annotation is dataclasses.KW_ONLY or text.endswith("KW_ONLY")
        shared = ClassVar in (annotation, get_origin(annotation)) or "ClassVar" in text
        if name.startswith("_") or shared:
            continue
        field = Field(
            name, annotation, cls, vars(cls).get(name, REQUIRED), keyword_only=keyword_only
        )
        if isinstance(field.default, ParameterRule | ChildRule):
            field.rule, field.default, field.keyword_only = field.default, REQUIRED, True
            delattr(cls, name)
        elif isinstance(spec := field.default, dataclasses.Field):
            field.default, field.factory = (
                REQUIRED if given is dataclasses.MISSING else given
                for given in (spec.default, spec.default_factory)
            )
            field.keyword_only |= spec.kw_only is True
            delattr(cls, name)
        fields.append(field)
    return fields + _new_defaults(cls, annotations)


def inherited_fields(cls: type) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    for base in reversed(cls.__bases__):
        fields.update(getattr(base, "_fields", {}))
    return fields


def _new_defaults(cls: type, annotated: dict[str, Any]) -> list[Field]:
    """The inherited settings to which a class body gives a value without an annotation."""
    body = {name: value for name, value in vars(cls).items() if not hasattr(value, "__get__")}
    return [
        dataclasses.replace(field, default=body[name], factory=REQUIRED)
        for name, field in inherited_fields(cls).items()
        if name in body and name not in annotated and field.rule is None
    ]


def defining_names() -> dict[str, Any]:
    """The local variables around the class statement that is running.

    An annotation that is kept as text may name one of them, such as a class defined in the same
    function. Python keeps no link from a class to that scope, so this reads the call stack.
    """
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code.co_name != "__init_subclass__":
        frame = frame.f_back
    while frame and frame.f_code.co_name in ("__init_subclass__", "__new__"):
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals)


class ArgumentError(SettingError, TypeError):
    """A call that does not fit the signature."""


_FOREIGN_ARGUMENTS = {
    "inplace": "mindlayers reuses memory by itself",
    "device": "models follow use_device()",
    "dtype": "use precision=",
    "batch_first": "sequences are always batch first",
    "activation": "put the activation after this layer, as in L.ReLU()",
    "return_sequences": "every step is given; put L.LastStep() after this layer for the last one",
    "mask_zero": "give sequences without padding, as a list, and they are masked for you",
    "input_shape": "a layer is told its input's size by its first setting",
    "learning_rate": "write lr=",
    "params": "an optimiser updates the weights that it is given gradients for",
}


def bind_arguments(
    fields: dict[str, Field], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """A constructor's arguments by field name."""
    positional = [name for name, field in fields.items() if not field.keyword_only]
    if len(args) > len(positional):
        hint = ": put the layers in one list" if positional == ["layers"] else ""
        raise ArgumentError(
            f"expected at most {len(positional)} positional arguments "
            f"({', '.join(positional)}), found {len(args)}{hint}"
        )
    given = dict(zip(positional, args))
    for name, value in kwargs.items():
        if name in given:
            raise ArgumentError(f"{name} was given twice")
        if name == "bias" and isinstance(value, bool) and "use_bias" in fields:
            raise ArgumentError(f"bias is the parameter itself; write use_bias={value}")
        if name not in fields:
            hint = _FOREIGN_ARGUMENTS.get(name) or f"expected one of {', '.join(fields)}"
            raise ArgumentError(f"unknown setting {name!r}: {hint}")
        given[name] = value
    return given


def signature_of(fields: dict[str, Field]) -> inspect.Signature:
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY

    def default(field: Field) -> Any:
        if field.required:
            return inspect.Parameter.empty
        return None if field.rule else field.default_value()

    parameters = [
        inspect.Parameter(
            field.name,
            kinds[field.keyword_only],
            default=default(field),
            annotation=field.annotation,
        )
        for field in sorted(fields.values(), key=lambda field: field.keyword_only)
    ]
    return inspect.Signature(parameters, __validate_parameters__=False)
