"""Converting a module as closely as it allows: attempt after attempt, each conceding a little."""

import warnings
from functools import partial
from typing import Any

from torch import nn

from mindlayers._core import scope
from mindlayers._core.layer import Layer
from mindlayers._core.structure import map_leaves
from mindlayers._core.tensor import Tensor, as_array
from mindlayers._core.walk import layers_in
from mindlayers._errors import FormatError, MindLayersError, MindLayersWarning, SettingError
from mindlayers.interop._torch.attempt import Attempt, CannotStandAlone, Concessions, kind_of
from mindlayers.interop._torch.calls import is_batch_first
from mindlayers.interop._torch.example import Example, Unsupported, dtype_name, tensors_in
from mindlayers.interop._torch.exporting import through_onnx
from mindlayers.interop._torch.parts import Parts


def convert(module: Any, example_inputs: Any) -> Layer:
    if not isinstance(module, nn.Module):
        raise SettingError(f"from_torch: expected a torch.nn.Module, found {type(module).__name__}")
    example = Example(module, example_inputs)
    with scope.using(scope.tape, None):
        try:
            model, remarks = _Conversion(module, example).run()
        except Unsupported as unsupported:
            reason = str(unsupported)
        else:
            for remark in remarks:
                warnings.warn(f"from_torch: {remark}", MindLayersWarning, stacklevel=3)
            return model
        name = type(module).__name__
        try:
            model = through_onnx(module, example)
            example.check(model(*_inputs(example)))
        except (Unsupported, MindLayersError) as error:
            raise FormatError(
                f"from_torch: {name} cannot be rebuilt from layers ({reason}), "
                f"nor through an exported graph ({error})"
            ) from error
    warnings.warn(
        f"from_torch: {name} went through an exported ONNX graph ({reason}). Its structure, some "
        "parameter names and the training behaviour of dropout and batch norm are not kept",
        MindLayersWarning,
        stacklevel=3,
    )
    return model


def _inputs(example: Example) -> list[Tensor]:
    return [Tensor(as_array(x), dtype_name(x.dtype)) for x in tensors_in(example.arguments())]


def _cut(axis: int, size: int, leaf: Any) -> Any:
    fits = getattr(leaf, "shape", ())[axis : axis + 1] == (size,)
    return leaf.narrow(axis, 0, 1) if fits else leaf


class _Conversion:
    def __init__(self, module: Any, example: Example) -> None:
        self.module, self.example = module, example
        try:
            self.parts = Parts(module)
        except MindLayersError as error:
            raise Unsupported(str(error)) from error
        self.concessions = Concessions()
        self.containers: list[Layer] = []
        self._remark_on_training = ""
        self.composites = [m for m in module.modules() if id(m) not in self.parts.layers]

    def run(self) -> tuple[Layer, list[str]]:
        """The model, and what the user should know about it."""
        model = self.parts.layers.get(id(self.module))
        if model is not None and is_batch_first(self.module) and not self._has_hooks():
            try:
                self.example.check(model(*self.example.arguments()))
                return model, []
            except MindLayersError as error:
                raise Unsupported(str(error)) from error
        model = None
        while model is None:
            model = self._attempt()
        self._disown_discarded(model)
        remarks = []
        first = tensors_in(self.example.arguments())[:1]
        if "batch" in self.concessions.fixed_axes and first[0].ndim > 1:
            remarks.append(
                f"the first axis is fixed at {len(first[0])}, as the module needs its size as a "
                "plain number; x.size(0) stays free where len(x) does not"
            )
        if self.concessions.inference_only:
            remarks.append(self._remark_on_training)
        return model, remarks

    def _has_hooks(self) -> bool:
        return bool(self.module._forward_hooks or self.module._forward_pre_hooks)

    def _attempt(self) -> Layer | None:
        """A model that gives PyTorch's outputs, or None after making one more concession."""
        attempt = Attempt(self.module, self.parts, self.concessions)
        try:
            model = attempt.run(self.example.arguments())
            self.example.check(model(*_inputs(self.example)))
        except Exception as error:  # the module's own code may raise anything
            self._concede(attempt, error)
            return None
        finally:
            self.containers += attempt.containers
        return None if self._fix_what_branches(attempt, model) else model

    def _fix_what_branches(self, attempt: Attempt, model: Layer) -> bool:
        """Fix the axes of the first comparison of sizes whose other answer would matter."""
        for place, guess in attempt.sizes.guesses.items():
            harmless = guess.holds_above_one and self._fits_one(
                model, *attempt.axes[min(guess.axes)]
            )
            if not harmless and not self._only_raises(place):
                self.concessions.fixed_axes |= guess.axes
                return True
        return False

    def _fits_one(self, model: Layer, axis: int, size: int) -> bool:
        """Whether the model is right when the example is cut to size 1 on an axis."""
        try:
            cut = Example(
                self.module, map_leaves(partial(_cut, axis, size), self.example.arguments())
            )
            cut.check(model(*_inputs(cut)))
        except (Unsupported, MindLayersError):
            return False
        return True

    def _only_raises(self, place: Any) -> bool:
        """Whether a comparison is one of the module's own checks on its input."""
        other = Attempt(self.module, self.parts, self.concessions, reverse=place)
        try:
            other.run(self.example.arguments())
        except Exception as error:
            refusal = isinstance(error, AssertionError | ValueError | RuntimeError)
            return refusal and not isinstance(error, MindLayersError)
        finally:
            self.containers += other.containers
        return False

    def _concede(self, attempt: Attempt, error: Exception) -> None:
        concessions = self.concessions
        inside = [m for m in attempt.running if id(m) not in self.parts.layers]
        suspects = {type(m) for m in inside[-1:] or self.composites} - {nn.Sequential}
        kinds = set(map(kind_of, self.composites))
        reason = self._describe(attempt, error)
        if attempt.sizes.needed:
            concessions.fixed_axes |= attempt.sizes.needed
        elif isinstance(error, CannotStandAlone):
            concessions.merged.add(kind_of(attempt.running[-1]))
        elif not isinstance(error, Unsupported) and not kinds <= concessions.merged:
            concessions.merged |= kinds  # a tensor may have left its module other than as a result
        elif not suspects <= concessions.inference_only:
            concessions.inference_only |= suspects
            self._remark_on_training = (
                f"what runs only in training mode is left out ({reason}); "
                "dropout and batch norm layers still follow the mode"
            )
        elif not attempt.running and not kinds <= concessions.merged:
            concessions.merged |= kinds
        else:
            raise Unsupported(reason) from error

    def _describe(self, attempt: Attempt, error: Exception) -> str:
        if not attempt.running:
            return str(error)
        module = attempt.running[-1]
        path = next(name for name, other in self.module.named_modules() if other is module)
        return f"in {type(module).__name__}{f' at {path!r}' if path else ''}, {error}"

    def _disown_discarded(self, model: Layer) -> None:
        """Or `free_ref` would spare their parts until the garbage collector had run."""
        kept = set(map(id, layers_in(model)))
        for container in (*self.containers, *self.parts.layers.values()):
            if id(container) not in kept:
                for part in container._owned():
                    part._owners.pop(id(container), None)
