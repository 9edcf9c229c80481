"""Converting a module draft after draft, until one passes the checks against PyTorch."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from mindlayers._context import scope
from mindlayers._core import random
from mindlayers._errors import FormatError, MindLayersError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module.walk import layers_in
from mindlayers.interop._safetensors import STALE_WEIGHTS
from mindlayers.interop._torch.assembly import Assembly, Differences, Verdicts
from mindlayers.interop._torch.checking import Checker
from mindlayers.interop._torch.example import Example, Unsupported
from mindlayers.interop._torch.original import Original
from mindlayers.interop._torch.parts import Parts
from mindlayers.interop._torch.probing import Prober, samples
from mindlayers.interop._torch.rebuilding import Rebuilding
from mindlayers.interop._torch.recording import Draft, ModuleFault, kind_of
from mindlayers.interop._torch.snapshot import preserved


def convert(module: Any, example_inputs: Any) -> Layer:
    _require_convertible(module)
    with _neutral_settings(), _without_caches(module), preserved(module) as snapshot:
        original = Original(module, Example(module, example_inputs), snapshot)
        original.require_repeatable()
        try:
            return _Conversion(original).run()
        except Unsupported as error:
            name = type(module).__name__
            raise FormatError(
                f"from_torch: {name} cannot be converted: {error}. Write that step with other "
                "PyTorch functions, or convert the modules before and after it separately"
            ) from error


def _require_convertible(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise SettingError(f"from_torch: expected a torch.nn.Module, found {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise SettingError(
            "from_torch: TorchScript cannot be converted; pass the module that it was made from"
        )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            remedy = "load its weights" if tensor.is_meta else "call the lazy module once"
            raise SettingError(f"from_torch: {name!r} has no values yet: {remedy} first")
        if tensor.layout != torch.strided:
            raise SettingError(f"from_torch: {name!r} is sparse: replace it with its to_dense()")


@contextmanager
def _neutral_settings() -> Iterator[None]:
    """Switch off the caller's modes, such as autocast, and restore the random state afterwards."""
    fused, step = torch.backends.mha.get_fastpath_enabled(), random.state.step
    # PyTorch's fused route for transformers leaves padded positions out, and cuDNN draws its own
    # random numbers.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            torch.backends.cudnn.flags(enabled=False),
            scope.using(scope.tape, None),
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore"),  # those of the module, for inputs of ours
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        random.state.step = step


@contextmanager
def _without_caches(module: Any) -> Iterator[None]:
    """Stop a model of transformers from returning its keys and values, which are no tensors."""
    configs = [getattr(part, "config", None) for part in module.modules()]
    caching = [config for config in configs if getattr(config, "use_cache", None) is True]
    try:
        for config in caching:
            config.use_cache = False  # type: ignore[union-attr]
        yield
    finally:
        for config in caching:
            config.use_cache = True  # type: ignore[union-attr]


class _Conversion:
    def __init__(self, original: Original) -> None:
        self.original = original
        example = original.example
        original.enter_settled_training(example.variant(next(samples(example, set()))))
        try:
            self.parts = Parts(original.module)
        except MindLayersError as error:
            raise Unsupported(str(error)) from error
        self.checker = Checker(original, self.parts)
        self.containers: list[Layer] = []
        self.rebuilding = Rebuilding(original, self.parts, self.containers)
        self.fixes_axes = False

    def run(self) -> Layer:
        model = None
        while model is None:
            draft = self.rebuilding.draft()
            try:
                model = self._checked(draft)
            except (Unsupported, ModuleFault, MindLayersError) as error:
                self.rebuilding.concede(error)
        self._detach_discarded(model)
        return model

    def _assembled(self, draft: Draft, verdicts: Verdicts) -> Layer:
        self.original.snapshot.restore()
        return Assembly(draft, self.parts, verdicts, self.containers).model()

    def _checked(self, draft: Draft) -> Layer | None:
        """Check the draft against PyTorch, and give its model. None asks for another draft."""
        arguments, fixed = self.original.example.arguments, self.rebuilding.concessions.fixed_axes
        # A shortcut for size 1 seldom changes the result, so the checks get to see those sizes.
        inference, training = (
            [c for found in mode.values() for c in found.conditions if c.fails_only_at_one()]
            for mode in draft
        )
        texts = {condition.text for condition in (*inference, *training)}
        verdicts = Verdicts(texts, texts, fixes_axes=True)
        model = self._assembled(draft, verdicts).accept_training_differences()
        self.checker.check(model, arguments)
        prober, resting = Prober(self.checker, model, fixed), self.rebuilding.resting()
        every = [c for mode in draft for found in mode.values() for c in found.conditions]
        # Where a gradient is known to be lost, comparing them would only hide where.
        gradients = not any(r.lost_gradients for mode in draft for r in mode.values())
        compare = partial(self._compared, prober, gradients)
        with self.checker.after_training(model) as follows_weights:
            if axes := prober.wrong_axes(every):
                fixed |= axes
                self.fixes_axes = True
                return None
            skips = self.rebuilding.skips_layers
            if skips and not self.checker.skips_alike(model, prober.sample(), resting):
                self.rebuilding.concessions.skips_layers = False
                return None
            verdicts = replace(verdicts, fixes_axes=self.fixes_axes)
            verdicts.waived = prober.waived(inference, prober.at_one.get)
            kept = [condition for condition in inference if condition.text not in verdicts.waived]
            verdicts.further = prober.further_conditions(kept)
            if not all(c.holds(self.original.example.sizes) for c in (*kept, *verdicts.further)):
                raise Unsupported("its code computes differently for an axis of size 1")
            causes = self.original.training_differences(prober.sizes, resting)
            causes += [STALE_WEIGHTS] * (not follows_weights)
            found: Differences = [(cause, "training", None) for cause in causes]
            if found:
                found += compare(training=False)
            elif found := compare(training=True):
                found = compare(training=False) or found  # which any tape then refuses
            else:
                trains_right = cache(partial(prober.trains_right, resting=resting))
                verdicts.waived_in_training = prober.waived(training or inference, trains_right)
        # A gradient can also differ only at the module's own weights, such as at a zero.
        verdicts.differences = [*self._given_up(), *(found or compare(training=False))]
        return self._assembled(draft, verdicts)

    def _given_up(self) -> Differences:
        """The differences of the modules that act in training as they do in inference."""
        modules = list(self.parts.root.modules())
        return [
            (cause, "training", [m for m in modules if kind_of(m) == kind])
            for kind, cause in self.rebuilding.concessions.inference_only.items()
        ]

    def _compared(self, prober: Prober, gradients: bool, *, training: bool) -> Differences:
        """Compare one pass with PyTorch's. In inference, only gradients are still unchecked."""
        mode = {"training": training, "gradients": gradients}
        try:
            if training or gradients:
                self.checker.check(
                    prober.model, prober.sample(), resting=self.rebuilding.resting(), **mode
                )
        except Unsupported as error:
            cause = f"{'in training, ' * training}{error}{self._hooks()}"
            return [(cause, "training" if training else "gradients", None)]
        return []

    def _hooks(self) -> str:
        """A hint at the likeliest cause of a gradient that differs."""
        root = self.parts.root
        hooked = [n for n, m in root.named_modules() if m._backward_hooks or m._backward_pre_hooks]
        hooked += [name for name, weight in root.named_parameters() if weight._backward_hooks]
        return f" (there is a backward hook on {hooked[0]!r})" if hooked else ""

    def _detach_discarded(self, model: Layer) -> None:
        """Detach discarded containers, so that `free_ref` frees their children at once."""
        kept = set(map(id, layers_in(model)))
        for container in (*self.containers, *self.parts.layers.values()):
            if id(container) not in kept:
                for part in container._owned():
                    part._owners.pop(id(container), None)
