"""The base class of every layer and model."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import IO, TYPE_CHECKING, Any, Literal, Protocol, Self, TypeVar, overload

from numpy.typing import NDArray

from mindlayers._backends import host_only
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._errors import FormatError, SettingError, with_article
from mindlayers._module import calling, drawn, precision, walk, withheld
from mindlayers._module.attributes import SET_OUTSIDE, detached, own_state
from mindlayers._module.compare import first_difference
from mindlayers._module.declared import Declared
from mindlayers._module.fields import Field, ParameterRule
from mindlayers._module.module import Module

if TYPE_CHECKING:
    from mindlayers._layer.summary import Summary
    from mindlayers._module.precision import PrecisionReport
    from mindlayers.serialization.quantization import QuantizationReport

Result = TypeVar("Result", covariant=True)


class _Gives(Protocol[Result]):
    """A layer whose `forward` returns `Result`. It gives calls and `predict` their types."""

    def forward(self, *args: Any, **kwargs: Any) -> Result: ...


class _NoSuchPart(SettingError, KeyError, IndexError):
    """A name or position that a model does not have."""

    def __str__(self) -> str:
        return str(self.args[0])


class Layer(Declared):
    """The base class of layers and models. A subclass declares typed fields and a `forward`.

    It then has a constructor, gradients and saving, and runs on both devices.

    The `type` is the name under which files record the class. Raise `version` when its fields
    change, and give `migrations={1: upgrade}` to turn the saved fields of one version into those of
    the next.

    >>> from mindlayers import ops, param
    >>> class Gain(Layer, type="example.Gain"):
    ...     size: int
    ...     gain: Parameter = param(lambda layer: (layer.size,), init=2.0)
    ...     def forward(self, x):
    ...         return x * self.gain
    >>> Layer.from_json(Gain(2).to_json()).predict([1.0, 3.0])
    array([2., 6.], dtype=float32)
    """

    _: KW_ONLY
    name: str | None = None
    precision: Literal["float64", "float32", "float16", "bfloat16"] | None = None

    def __call__(self: _Gives[Result], /, *args: Any, **kwargs: Any) -> Result:
        """Run `forward` on tensors or arrays, and give tensors.

        An open tape records the call. With symbolic inputs, the call becomes a step of a `Graph`.
        """
        return calling.call(self, args, kwargs)  # type: ignore[arg-type, no-any-return]

    @overload
    def predict(self: _Gives[Tensor], /, *arrays: Any, **named: Any) -> NDArray[Any]: ...
    @overload
    def predict(
        self: _Gives[tuple[Any, ...]], /, *arrays: Any, **named: Any
    ) -> tuple[NDArray[Any] | Any, ...]: ...
    @overload
    def predict(
        self: _Gives[Mapping[str, Any]], /, *arrays: Any, **named: Any
    ) -> dict[str, NDArray[Any] | Any]: ...
    @overload
    def predict(self, /, *arrays: Any, **named: Any) -> NDArray[Any] | Any: ...
    def predict(self, /, *arrays: Any, **named: Any) -> NDArray[Any] | Any:
        """Run inference as fast as possible, on either device.

        It takes the inputs of `forward`, and gives a new NumPy array in place of each tensor.
        """
        from mindlayers._compile import predict

        withheld.check(self)
        return predict(self, arrays, named)

    def classify(self, /, *arrays: Any, **named: Any) -> NDArray[Any]:
        """The name of the likeliest class of each sample. It takes what `predict` takes.

        The names are `metadata["classes"]`, of this model or of the one inside it that gives its
        scores. With two classes, one logit or probability is that of the second. A model that
        scores each position gives a name for each, and one that gives a dict is read at "logits".
        """
        from mindlayers._layer.classifying import classify

        return classify(self, arrays, named)

    def _values(self) -> dict[str, Any]:
        withheld.check(self)  # every file, copy and comparison starts here
        return super()._values()

    def _built(self, field: Field, given: Any, fresh: bool) -> Any:
        built = super()._built(field, given, fresh)
        if given is None and isinstance(field.rule, ParameterRule):
            drawn.note_new(self, built)
        return built

    def __reduce__(self) -> tuple[Any, ...]:
        restore, arguments, (state, notes) = super().__reduce__()
        return restore, arguments, (state, {**notes, **drawn.notes_of(self)})

    @property
    def metadata(self) -> dict[str, Any]:
        """The user's own JSON values, saved with the layer."""
        return self._metadata

    @metadata.setter
    def metadata(self, values: dict[str, Any]) -> None:
        if not isinstance(values, Mapping):
            raise SettingError(f"expected a dict as metadata, found {values!r:.60}")
        self.__dict__["_metadata"] = dict(values)

    @overload
    def __getitem__(self, key: int | slice) -> Layer: ...
    @overload
    def __getitem__(self, key: str) -> Part: ...
    def __getitem__(self, key: int | str | slice) -> Module | Parameter:
        """A child layer by position, or a child or parameter by dotted name."""
        self._check_alive()
        if isinstance(key, str):
            found = walk.find(self, key)
            if found is None:
                known = ", ".join(map(repr, list(self._members)[:20])) or "none"
                raise _NoSuchPart(f"{self._describe()} has no part {key!r}; its parts: {known}")
            return found
        if isinstance(key, slice):
            raise _NoSuchPart(
                f"{self._describe()} cannot be sliced, as a list of its parts would lose how they "
                "are wired: build a new Graph that ends at the tensor you want"
            )
        children = self._children()
        try:
            return children[key]
        except (IndexError, TypeError):
            message = f"{self._describe()} has {len(children)} children, so none at {key!r}"
            raise _NoSuchPart(message) from None

    def __contains__(self, part: object) -> bool:
        """Whether a part, or a part of that dotted name, is inside this layer."""
        if isinstance(part, str):
            return walk.find(self, part) is not None
        return any(item is part for path, item in walk.walk(self) if path)

    def parameters(self) -> list[Parameter]:
        """Every parameter once, running statistics included."""
        return list(walk.parameters_in(self).values())

    def named_parameters(self) -> dict[str, Parameter]:
        """Every parameter by dotted name; a shared one under the first name it has."""
        return walk.parameters_in(self)

    def freeze(self) -> Self:
        """Stop every parameter from changing in training, for all layers that share it."""
        for parameter in self.parameters():
            parameter.trainable = False
        return self

    def unfreeze(self) -> Self:
        """Let every parameter change in training again, except for running statistics."""
        for parameter in self.parameters():
            parameter.trainable = True
        return self

    def accept_training_differences(self) -> Self:
        """Let a converted model train, although it will not train exactly as its original does.

        Until then training is refused with the cause. A saved file remembers the choice.
        """
        for part in walk.layers_in(self):
            part._forget_training_differences()
        return self

    def set_precision(self, compute: str | None, storage: str | None = None) -> PrecisionReport:
        """Set the precision of this layer and all inside it.

        Weights are widened to suit `compute`, and narrowed only when `storage` says so. Buffers
        and constants are never narrowed, and a weight that `storage` cannot hold keeps its type.
        The report names those weights. A `compute` that cannot hold a weight is refused.
        """
        return precision.set_precision(self, compute, storage)

    def replace(self, **changes: Any) -> Self:
        """A new layer with some fields changed. It shares the other weights and children.

        If a weight or child depends on a changed field, pass that too, or None to make a new one.
        """
        from mindlayers._module.unsaved import unsaved_attribute

        layer = self._replaced(changes)
        if changes.keys() <= {"name", "precision"}:
            layer.__dict__.update(detached(own_state(self)))
            layer._cache[SET_OUTSIDE] = self._cache.get(SET_OUTSIDE, frozenset())
        elif reason := unsaved_attribute(self):
            raise SettingError(f"{self._describe()} cannot be rebuilt with new fields: {reason}")
        layer._host_only = self._host_only
        drawn.inherit(layer, self)
        layer.metadata.update(copy.deepcopy(self.metadata))
        return layer

    def compatibility_layer(self) -> Self:
        """An equal copy that always runs on NumPy."""
        with host_only():
            twin = copy.deepcopy(self)
        for part in walk.layers_in(twin):
            part._host_only = True
        return twin

    def equals(self, other: object) -> bool:
        """Whether settings, weights (bit for bit) and sharing are the same. Metadata is ignored."""
        return first_difference(self, other) is None

    def summary(self, /, *inputs: Any, **named: Any) -> Summary:
        """A table of layers, sizes and precisions, and of shapes where the inputs are known.

        `inputs` are arrays or `Input`s. A `Graph` needs none.
        """
        from mindlayers._layer.summary import summarize

        with withheld.ignored():
            return summarize(self, inputs, named)

    def _repr_html_(self) -> str | None:
        return None if self._freed_at else self.summary()._repr_html_()

    def to_json(self, *, weights: str = "base64", portable: bool = False) -> str:
        """The whole model as one strict JSON text."""
        from mindlayers._persistence import saving

        return saving.to_json(self, weights=weights, portable=portable)

    @classmethod
    def from_json(cls, text: str | bytes, verify: bool = True) -> Self:
        """Read `to_json`'s text, and check that it holds a layer of this class."""
        from mindlayers._persistence import loading

        found = loading.from_json(text, verify=verify)
        if not isinstance(found, cls):
            expected, kind = with_article(cls.__name__), with_article(type(found).__name__)
            raise FormatError(f"expected {expected}, found {kind}")
        return found

    def save(
        self,
        path: str | os.PathLike[str] | IO[bytes],
        weights: str = "base64",
        quantize: str | None = None,
        portable: bool = False,
        examples: tuple[Any, ...] | Mapping[str, Any] | TensorLike | None = None,
        durable: bool = True,
        overwrite: bool = False,
    ) -> QuantizationReport | None:
        """Write the model as JSON, atomically.

        `weights` is `"base64"`, `"numbers"` or `"sidecar"`. `quantize` narrows what is written to
        `"float16"`, `"bfloat16"` or `"int8"`, and the result then reports the error. `portable`
        stores custom layers so that they load without their class. `examples` are inputs, stored
        with their outputs. `durable=False` skips fsync.

        An earlier model at `path` is replaced. A save that would lose more, such as a checkpoint's
        run or the exact weights that are being quantized, is refused without `overwrite=True`.
        """
        from mindlayers._persistence import saving

        return saving.save(
            self,
            path,
            weights=weights,
            quantize=quantize,
            portable=portable,
            examples=examples,
            durable=durable,
            overwrite=overwrite,
        )


if TYPE_CHECKING:

    class Part(Layer, Parameter):  # type: ignore[misc]
        """What `model["name"]` gives: a layer or a parameter.

        Only the name tells which, so a type checker is told to allow the methods of both.
        """
else:
    Part = Layer | Parameter
