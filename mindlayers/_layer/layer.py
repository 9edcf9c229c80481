"""The base class of every layer and model."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import (
    IO,
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from numpy.typing import NDArray

from mindlayers._backends import host_only
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._errors import FormatError, SettingError, with_article
from mindlayers._layer import probing
from mindlayers._layer.labels import describe_cut, settle_labels
from mindlayers._layer.probing import Call
from mindlayers._layer.rebuilding import NoSuchPart, map_named_leaves, route_to, scope_at
from mindlayers._layer.replacing import replace_parts
from mindlayers._layer.watching import watchers
from mindlayers._module import calling, drawn, precision, walk, withheld
from mindlayers._module.attributes import SET_OUTSIDE, detached, own_state
from mindlayers._module.compare import first_difference
from mindlayers._module.declared import Declared
from mindlayers._module.fields import Field, ParameterRule
from mindlayers._module.module import Module
from mindlayers._module.nesting import blame_depth
from mindlayers._module.unsaved import unsaved_attribute
from mindlayers._tree import leaves

if TYPE_CHECKING:
    from mindlayers._layer.summary import Summary
    from mindlayers._module.precision import PrecisionReport
    from mindlayers.serialization.quantization import QuantizationReport

Result = TypeVar("Result", covariant=True)
Ends: TypeAlias = str | list[str]  # the dotted names of the parts at which a model is to end


class _Gives(Protocol[Result]):
    """A layer whose `forward` returns `Result`. It gives calls and `predict` their types."""

    def forward(self, *args: Any, **kwargs: Any) -> Result: ...


class Layer(Declared):
    """The base class of layers and models. A subclass declares typed fields and a `forward`.

    The class then has a constructor, gradients and saving, and runs on the CPU and the GPU.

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

    # `Truncated` sets this, as this module cannot import a subclass of its own class.
    _truncate: ClassVar[Callable[[Layer, Ends, Call | None], Layer]]

    def __call__(self: _Gives[Result], /, *args: Any, **kwargs: Any) -> Result:
        """Run `forward` on tensors or arrays, and give tensors.

        An open tape records the call. With symbolic inputs, the call becomes a step of a `Graph`.
        """
        layer: Any = self
        outputs: Result = calling.call(layer, args, kwargs)
        for note in watchers.get():
            note(layer, Call(args, kwargs), outputs)
        return outputs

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
        """Give the model's outputs for these inputs, without training. This is the fastest call.

        It takes the inputs of `forward`, and gives a new NumPy array in place of each tensor.
        """
        from mindlayers._compile import predict

        withheld.check(self)
        try:
            return predict(self, arrays, named)
        except RecursionError:
            blame_depth(self)
            raise

    def classify(self, /, *arrays: Any, **named: Any) -> NDArray[Any]:
        """Give the name of each sample's likeliest class. The inputs are those of `predict`.

        The names are `metadata["classes"]`, of this model or of the one inside it that gives its
        scores. If the model gives a dict, its "logits" are read. If it gives a single score for two
        classes, that is the score of the second. If it scores each position, the result has a
        name for each, and "" in the padding of sequences.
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
        """A dict of JSON values that is saved with the layer, such as its class names."""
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
        """A child layer by position, or a child or parameter by dotted name.

        A prefix, such as "blocks" for "blocks.0" and "blocks.1", gives a group of those parts,
        which you can freeze or list. You may leave "network." off the start of a name.
        """
        self._check_alive()
        if isinstance(key, str):
            found = self._find(key)
            if found is None:
                known = ", ".join(map(repr, list(self._members)[:20])) or "none"
                raise NoSuchPart(f"{self._describe()} has no part {key!r}; its parts: {known}")
            return found
        if isinstance(key, slice):
            raise NoSuchPart(
                f"{self._describe()} cannot be sliced, as a list of its parts would lose how they "
                "are wired: use up_to(name) for a model that ends at a part"
            )
        children = self._children()
        try:
            return children[key]
        except (IndexError, TypeError):
            message = f"{self._describe()} has {len(children)} children, so none at {key!r}"
            raise NoSuchPart(message) from None

    def _find(self, key: str) -> Module | Parameter | None:
        for name in key, f"network.{key}":
            if (found := walk.find(self, name)) is not None:
                return found
            if parts := walk.parts_under(self, name):
                return _Parts(parts)
        return None

    def __contains__(self, part: object) -> bool:
        """Whether a part, or a part of that dotted name, is inside this layer."""
        if isinstance(part, str):
            return self._find(part) is not None
        return any(item is part for path, item in walk.walk(self) if path)

    def parameters(self) -> list[Parameter]:
        """List all parameters, including running statistics. A shared one is listed once."""
        return list(walk.parameters_in(self).values())

    def named_parameters(self) -> dict[str, Parameter]:
        """Give all parameters by their dotted names. A shared one appears under its first name."""
        return walk.parameters_in(self)

    def freeze(self) -> Self:
        """Keep training from changing this layer's parameters, also where they are shared."""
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

        Without this call, training raises an error that names the difference. A saved file
        remembers the choice.
        """
        for part in walk.layers_in(self):
            part._forget_training_differences()
        return self

    def set_precision(self, compute: str | None, storage: str | None = None) -> PrecisionReport:
        """Set the precision in which this layer and its children compute, and store their weights.

        Weights are widened to suit `compute`, and narrowed only when `storage` says so. Buffers
        and constants are never narrowed, and a weight that `storage` cannot hold keeps its type.
        `storage="int8"` holds each weight matrix in one byte a value, with a scale for each row.
        The returned report names the weights that kept their type. If a weight would overflow in
        `compute`, the call is refused.
        """
        return precision.set_precision(self, compute, storage)

    def replace(self, parts: Mapping[str, Any] | None = None, /, **changes: Any) -> Self:
        """Make a new model with some parts or fields changed. It shares all the others.

        A part is named at any depth, as in `replace({"encoder.0.fc": new})` or `replace(head=new)`.
        One that does not fit is refused. A weight is replaced in every layer that is tied to it.
        Class names stay unless the head that makes the scores is replaced.

        If a weight or child depends on a changed field, pass that too, or None to make a new one.
        """
        if parts is not None and not isinstance(parts, Mapping):
            raise SettingError(f"replace: expected a dict of parts by name, found {parts!r:.60}")
        changes = {**(parts or {}), **changes}
        fields = {name: value for name, value in changes.items() if name in self._fields}
        if all(
            isinstance(v, Layer) and isinstance(self._members.get(n), Layer)
            for n, v in fields.items()
        ):
            fields = {}  # Only children change, so they are checked like parts at any other depth.
        deeper = {name: value for name, value in changes.items() if name not in fields}
        layer = self._with_fields(fields) if fields or not deeper else self
        return replace_parts(layer, deeper) if deeper else layer

    def _with_fields(self, changes: dict[str, Any]) -> Self:
        layer = self._replaced(changes)
        is_renaming = changes.keys() <= {"name", "precision"}
        if is_renaming:
            layer.__dict__.update(detached(own_state(self)))
            layer._cache[SET_OUTSIDE] = self._cache.get(SET_OUTSIDE, frozenset())
        else:
            self._refuse_to_lose_attributes()
        layer._host_only = self._host_only
        drawn.inherit(layer, self)
        layer.metadata.update(copy.deepcopy(self.metadata))
        if not is_renaming:
            settle_labels(layer, self)
        return layer

    def _with_parts(self, changed: Mapping[str, Any]) -> Self:
        """A bare copy of the layer, with these members in place of those that have their keys."""
        self._refuse_to_lose_attributes()

        def swapped(path: str, leaf: Any) -> Any:
            return changed[path] if path in changed and leaf is self._members[path] else leaf

        values = self._values()
        for name, field in self._fields.items():
            is_weight = isinstance(field.rule, ParameterRule)
            is_inline = name in self._inline or (is_weight and isinstance(values[name], dict))
            if any(isinstance(leaf, Module | Parameter) for leaf in leaves(values[name])):
                value = map_named_leaves(swapped, values[name], "" if is_inline else name)
                values[name] = value if is_weight else self._checked(field, value)
        return self._restore(values)

    def _refuse_to_lose_attributes(self) -> None:
        if reason := unsaved_attribute(self):
            raise SettingError(f"{self._describe()} cannot be rebuilt with new fields: {reason}")

    def up_to(self, parts: str | Sequence[str]) -> Layer:
        """Make a model that ends at the part with this dotted name, and shares the weights.

        It takes the same inputs. For a list of names, it gives a dict of those parts' outputs.
        """
        ends = list(dict.fromkeys(parts)) if isinstance(parts, list | tuple) else parts
        if not isinstance(ends, str | list) or not ends:
            raise SettingError(f"up_to: expected a name or a list of names, found {parts!r:.60}")
        for name in leaves(ends):
            if scope_at(self, name):
                continue
            owner, key = route_to(self, name)[-1]
            if isinstance(owner._members[key], Parameter):
                raise SettingError(f"up_to: expected a layer, but {name!r} is a weight")
        return self._cut_at(ends, probing.likeliest_call(self))

    def _cut_at(self, ends: Ends, call: Call | None) -> Layer:
        """`_up_to`, with the metadata that still holds for the shorter model."""
        shorter = self._up_to(ends, call)
        shorter._host_only = self._host_only
        describe_cut(shorter, self)
        return shorter

    def _up_to(self, ends: Ends, call: Call | None) -> Layer:
        """A new model that ends at these parts. `call` is one that this layer takes, if known."""
        return Layer._truncate(self, ends, call)

    def compatibility_layer(self) -> Self:
        """Make a copy that always runs on NumPy, whatever the current device is."""
        with host_only():
            twin = copy.deepcopy(self)
        for part in walk.layers_in(twin):
            part._host_only = True
        return twin

    def equals(self, other: object) -> bool:
        """Whether settings, weights (bit for bit) and sharing are the same. Metadata is ignored."""
        return first_difference(self, other) is None

    def summary(self, /, *inputs: Any, **named: Any) -> Summary:
        """Make a table of the layers, with their names, numbers of parameters and precisions.

        To see the output shapes too, give example `inputs`, as arrays or `Input`s. A `Graph`
        needs none.
        """
        from mindlayers._layer.summary import summarize

        with withheld.ignored():
            return summarize(self, inputs, named)

    def _repr_html_(self) -> str | None:
        return None if self._freed_at else self.summary()._repr_html_()

    def to_json(self, *, weights: str = "base64", portable: bool = False) -> str:
        """Give the whole model as JSON text. The options are those of `save`."""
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

        `weights` says how they are written: as `"base64"`, as readable `"numbers"`, or in a
        `"sidecar"` file beside the JSON. `quantize` writes them as `"float16"`, `"bfloat16"` or
        `"int8"`, and makes `save` return a report of the rounding error. `portable` stores custom
        layers so that they load without their class. `examples` are inputs that are stored with
        their outputs, for `mindlayers verify`. `durable=False` does not wait for the disk.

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


class _Parts(Layer):
    """The parts of a model whose dotted names start alike, such as those of a list of blocks."""

    parts: dict[str, Layer | Parameter]

    _inline = ("parts",)

    def _find_members(self) -> dict[str, Any]:
        return dict(self.parts)

    def forward(self, *_: Any, **__: Any) -> Any:
        raise SettingError(
            f"the parts {list(self.parts)[:8]} are joined by steps of the model around them, and "
            "cannot be called alone: use up_to(name) on that model"
        )
