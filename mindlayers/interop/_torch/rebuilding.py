"""Follows a module's code again and again, giving something up each time, until that succeeds.

`Concessions` lists what can be given up, such as a free axis or a child's own graph.
"""

import os
import sys
import traceback
from functools import partial
from typing import Any

from torch import nn

from mindlayers._dtypes import HALVES
from mindlayers._errors import MindLayersError, TraceError
from mindlayers._layer.layer import Layer
from mindlayers.interop._torch.aliases import NeedsSharing
from mindlayers.interop._torch.attempt import Attempt
from mindlayers.interop._torch.attention import SharedDropout
from mindlayers.interop._torch.example import Unsupported
from mindlayers.interop._torch.following import Follower
from mindlayers.interop._torch.gradients import Kind
from mindlayers.interop._torch.original import Original
from mindlayers.interop._torch.parts import Parts
from mindlayers.interop._torch.recording import (
    CannotStandAlone,
    Concessions,
    Draft,
    ModuleFault,
    kind_of,
)
from mindlayers.interop._torch.sizes import NeedsValue, Sizes


class Rebuilding:
    def __init__(self, original: Original, parts: Parts, containers: list[Layer]) -> None:
        self.original, self.parts, self.containers = original, parts, containers
        has_own_switch = any(type(m).train is not nn.Module.train for m in parts.root.modules())
        self.concessions = Concessions(
            follows_constants=has_own_switch or original.precision in HALVES
        )
        self.composites = [m for m in parts.root.modules() if id(m) not in parts.layers]
        self._kinds: dict[Any, Kind] = {}
        self.skips_layers = False  # whether the last draft has LayerDrop
        self._supposed: set[str] = set()
        self._merged_for_inference: set[Any] | None = None

    def draft(self) -> Draft:
        """Recordings of both modes. It raises `Unsupported` if inference cannot be followed."""
        while True:
            inference, error = self._attempt(None)
            if self._keep_attention_apart(error):
                continue
            self._supposed = inference.sizes.supposed
            if error is not None:
                self._concede_inference(inference, error)
                continue
            if self._merged_for_inference is None:
                self._merged_for_inference = set(self.concessions.merged)
            norms = len(self.parts.norms)
            training, error = self._attempt(inference)
            if self._keep_attention_apart(error):
                continue
            self.skips_layers = error is None and bool(training.follower.skips.count)
            if error is not None and not self._concede_training(training.running, error):
                return Draft(inference.recordings, {})
            if error is None and len(self.parts.norms) == norms:  # else inference lacks the layers
                return Draft(inference.recordings, training.recordings)

    def resting(self) -> list[Any]:
        """The modules whose own code acts in training as it does in inference."""
        return [m for m in self.composites if kind_of(m) in self.concessions.inference_only]

    def _attempt(self, inference: Attempt | None) -> tuple[Attempt, Exception | None]:
        """Run in inference, or else in training, with the names that inference gave to sizes."""
        example, training = self.original.example, inference is not None
        sizes = Sizes(example.sizes, self.concessions.literal_axes, fixes_axes=not training)
        sizes.origins |= inference.sizes.origins if inference else {}
        follows, resting = self.concessions.follows_constants, self.resting()
        follower = Follower(self.parts, sizes, self._kinds, self.concessions)
        attempt = Attempt(follower, self.concessions, training)
        # Inference is reached from training, so that what `eval()` merges or caches is recorded.
        self.original.enter(training or follows, resting)
        switch = partial(self.original.switch, False, resting)
        try:
            attempt.run(example, switch if follows and not training else lambda: None)
        except NeedsSharing:
            self.concessions.sharing = self.original.sharing(sizes.typical)
            return self._attempt(inference)
        except Exception as error:  # the module's own code may raise anything
            if follower.packing.was_cut and isinstance(error, TraceError):
                self.concessions.keeps_packed_shapes = True
                return self._attempt(inference)
            return attempt, error
        finally:
            self.containers += attempt.built.values()
        return attempt, None

    def concede(self, error: Exception) -> None:
        """Give something up after a draft has proved wrong, or raise `Unsupported`."""
        if isinstance(error, ModuleFault):
            if self._concede_training([error.module], error):
                return
        elif self._take_sizes_literally() or self._merge(self.composites) or self._fold_constants():
            return
        raise Unsupported(str(error)) from error

    def _concede_inference(self, attempt: Attempt, error: Exception) -> None:
        self._merged_for_inference = None
        if needed := attempt.sizes.needed - self.concessions.fixed_axes:
            if not (attempt.sizes.needed & self._supposed and self._take_sizes_literally()):
                self.concessions.fixed_axes |= needed - {"batch"} or needed  # it may cancel out
        elif isinstance(error, CannotStandAlone) and self._merge([error.module]):
            return
        elif not (
            self._merge_after(error) or self._take_sizes_literally() or self._fold_constants()
        ):
            raise Unsupported(self._describe(attempt.running, error)) from error

    def _concede_training(self, running: list[Any], error: Exception) -> bool:
        if isinstance(error, CannotStandAlone) and self._merge([error.module]):
            return True
        if not isinstance(error, ModuleFault | NeedsValue) and self._merge_after(error):
            return True
        # Merging has not helped, so the structure need not pay for it.
        self.concessions.merged = set(self._merged_for_inference or ())
        given_up = self.concessions.inference_only
        inside = [m for m in running if id(m) not in self.parts.layers]
        for suspects in *([m] for m in reversed(inside)), [*self.composites, self.parts.root]:
            kinds = {kind_of(m) for m in suspects if type(m) is not nn.Sequential} - given_up.keys()
            if kinds:
                reason = f"code for training cannot be converted: {self._describe(running, error)}"
                given_up.update(dict.fromkeys(kinds, reason))
                return True
        return False

    def _keep_attention_apart(self, error: Exception | None) -> bool:
        self.concessions.fuses_attention &= not isinstance(error, SharedDropout)
        return isinstance(error, SharedDropout)

    def _take_sizes_literally(self) -> bool:
        new = self._supposed - self.concessions.literal_axes
        if new:  # and merge afresh, as the supposed sizes may have been the only trouble
            self.concessions.literal_axes |= new
            self.concessions.merged = set()
        return bool(new)

    def _fold_constants(self) -> bool:
        followed = self.concessions.follows_constants
        if followed:  # and start afresh, as they may have been the only trouble
            self.concessions = Concessions()
        return followed

    def _merge(self, modules: list[Any]) -> bool:
        new = set(map(kind_of, modules)) - self.concessions.merged
        self.concessions.merged |= new
        return bool(new)

    def _merge_after(self, error: Exception) -> bool:
        """An unexpected error may mean that a tensor left its module other than as a result."""
        return not isinstance(error, Unsupported) and self._merge(self.composites)

    def _describe(self, running: list[Any], error: Exception) -> str:
        """Say what went wrong, in the innermost of the modules that were running."""
        if not running:
            return _reason(error)
        module = running[-1]
        path = next(name for name, other in self.parts.root.named_modules() if other is module)
        return f"in {type(module).__name__}{f' at {path!r}' if path else ''}, {_reason(error)}"


def _reason(error: Exception) -> str:
    """Our own message, or else the place in the module's code whose call could not be followed."""
    if isinstance(error, Unsupported | ModuleFault | NeedsValue | MindLayersError):
        return str(error)
    frames = list(traceback.walk_tb(error.__traceback__))
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    ours = ("torch", "mindlayers", *sys.stdlib_module_names)
    own = [place for place, package in enumerate(packages) if package not in ours]
    if not own:
        return "it uses a feature of PyTorch that mindlayers cannot follow"
    frame, line = frames[own[-1]]
    place = f"line {line} of {os.path.basename(frame.f_code.co_filename)}"
    if own[-1] == len(frames) - 1:
        if isinstance(error, RuntimeError):  # from PyTorch's C++ code, about its own insides
            return f"{place} uses a feature of PyTorch that mindlayers cannot follow"
        said = str(error).strip().partition("\n")[0]
        return f"{place} cannot run without real values ({type(error).__name__}: {said})"
    called = frames[own[-1] + 1][0]
    name = called.f_code.co_name
    if name == "__torch_function__":  # PyTorch has handed the call to our `Follower`.
        name = called.f_locals["function"].__name__
    return f"{place} calls {name} in a way that mindlayers cannot follow"
