"""The module as PyTorch runs it, which is what a converted model is held to."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mindlayers._core.tensor import as_array
from mindlayers._errors import FormatError, InputError
from mindlayers._tree import map_leaves
from mindlayers.interop._torch.aliases import Sharing, SharingWatch
from mindlayers.interop._torch.chance import Chance
from mindlayers.interop._torch.draws import FixedDraws, pattern
from mindlayers.interop._torch.example import Example, copied, dtype_name, tensors_in
from mindlayers.interop._torch.parts import own_state
from mindlayers.interop._torch.snapshot import Snapshot, preserved

# A count that is past any warm-up, and one short of a multiple of all the usual periods.
_MUCH_LATER = 2**7 * 3**2 * 5**4 * 7 - 1


class Result(NamedTuple):
    """What one pass gave. The keys are the ids of PyTorch's tensors, or the places of inputs."""

    outputs: list[Any]
    gradients: dict[int, Any]  # None where PyTorch could not give one
    state: dict[int, Any]  # the weights and buffers that it changed


class Original:
    def __init__(self, module: Any, example: Example, snapshot: Snapshot) -> None:
        self.module, self.example, self.snapshot = module, example, snapshot
        self._chance = Chance()
        self.tosses: tuple[float, ...] = ()  # see `FixedDraws`
        # Each tensor of the state dict, with a module that holds it and its name there.
        self.state = [(m, name, x) for m in module.modules() for name, x in own_state(m).items()]
        # In a module that is in training mode, a part in eval mode was put there on purpose.
        self._resting = [m for m in module.modules() if module.training and not m.training]
        # `train` may be the module's own. Where it fails, or rewrites weights as LoRA's may, the
        # modes are set directly.
        rewrites = {}
        for training in False, True:
            snapshot.restore()
            with suppress(Exception):
                module.train(training)
                rewrites[training] = bool(snapshot.changed_tensors())
        self._has_switch = {False: False in rewrites, True: rewrites.get(True) is False}
        self._rewrites_weights, merges = rewrites.get(True), rewrites.get(False)
        try:
            with torch.no_grad():
                self.enter(training=False)
                self.outputs = example.call(module, copied(example.arguments))
        except Exception as error:
            raise InputError(
                f"from_torch: the module fails on the example inputs: {error}"
            ) from error
        snapshot.changed_tensors()
        if not tensors_in(self.outputs):
            raise InputError("from_torch: expected the module to give tensors, found none")
        found = (*tensors_in((self.outputs, example.arguments)), *module.parameters())
        floats = [x.dtype for x in found if x.is_floating_point()] or [torch.float32]
        self.coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
        self.epsilon: float = torch.finfo(self.coarsest).eps
        self.outputs = map_leaves(lambda y: y.clone() if torch.is_tensor(y) else y, self.outputs)
        if merges:  # merged weights may stay apart only if the answers are the same
            with torch.no_grad():
                self._has_switch[False] = False
                self.enter(training=False)
                wanted, share = tensors_in(self.outputs), self.epsilon**0.5
                self._has_switch[False] = not self._gives(wanted, example.arguments, False, share)

    def enter(self, training: bool, resting: Collection[Any] = ()) -> None:
        """Restore the module, and put it in a mode. The `resting` modules stay in eval mode."""
        self.snapshot.restore()
        self.switch(training, resting)

    def switch(self, training: bool, resting: Collection[Any] = ()) -> None:
        if self._has_switch[training]:
            self.module.train(training)
        else:
            for module in self.module.modules():
                module.training = training
        for module in (*self._resting, *resting):
            module.training = False

    def enter_settled_training(self, arguments: Any) -> None:
        """Training mode, with the parts in eval mode that `forward` itself puts there."""
        with suppress(Exception):  # the training check reports it
            self.run(arguments, training=True)
        self.snapshot.changed_tensors()  # from here on, every pass reads these in full
        self.enter(True, [module for module in self.module.modules() if not module.training])

    @contextmanager
    def trained(self) -> Iterator[None]:
        """Start each pass from other weights, as if the module had been trained for a while."""
        first = self.snapshot
        self.enter(training=True)
        generator = torch.Generator().manual_seed(0)
        for x in self.module.parameters():
            if x.requires_grad and x.is_floating_point() and x.numel():
                _move(x.data, generator)
        try:
            with preserved(self.module) as self.snapshot:
                self.snapshot.volatile = first.volatile
                yield
        finally:
            self.snapshot = first
            first.restore()

    def run(
        self,
        arguments: Any,
        *,
        training: bool,
        gradients: bool = False,
        resting: Collection[Any] = (),
        shake: int = 0,
    ) -> Result:
        """One pass from the module's first state, with fixed draws in place of random ones.

        A `shake` of 1 or -1 first shifts weights and inputs by some rounding errors.
        """
        try:
            outputs, found = self._pass(arguments, training, resting, shake, gradients, gradients)
        except RuntimeError:
            if not gradients:
                raise
            # Some modules cannot take inputs that need a gradient. The weights' are still checked.
            outputs, found = self._pass(arguments, training, resting, shake, True, False)
            found |= dict.fromkeys(range(len(tensors_in(arguments))))
        state = {
            id(x): as_array(now).copy()
            for holder, name, x in (self.state if training else ())
            if not self.snapshot.holds_first(id(x), now := getattr(holder, name, x).detach())
        }
        return Result([as_array(y).copy() for y in outputs], found, state)

    def _pass(
        self,
        arguments: Any,
        training: bool,
        resting: Collection[Any],
        shake: int,
        of_weights: bool,
        of_inputs: bool,
    ) -> tuple[list[Any], dict[int, Any]]:
        """The outputs, and the gradients that are asked for."""
        self.enter(training, resting)
        arguments = copied(arguments)
        inputs = dict(enumerate(tensors_in(arguments)))
        if shake:
            self._shake([*inputs.values(), *self.module.parameters()], shake)
        for x in inputs.values():
            x.requires_grad_(of_inputs and x.is_floating_point())
        with torch.set_grad_enabled(of_weights):
            outputs = self._call(arguments, fixed=True)
        sources = {**inputs, **{id(p): p for p in self.module.parameters()}}
        return outputs, self._gradients(outputs, sources) if of_weights else {}

    def _call(self, arguments: Any, fixed: bool) -> list[Any]:
        # A GPU's fused attention would draw its own numbers.
        plain = sdpa_kernel(SDPBackend.MATH) if torch.cuda.is_initialized() else nullcontext()
        with FixedDraws(self.tosses) if fixed else nullcontext(), plain:
            return tensors_in(self.example.call(self.module, copied(arguments)))

    def _shake(self, tensors: list[Any], direction: int) -> None:
        generator = torch.Generator().manual_seed(0)
        torch.autograd.graph.increment_version(tensors)  # so that the snapshot notices
        for x in (x.data for x in tensors if x.is_floating_point()):
            step = direction * max(torch.finfo(x.dtype).eps, min(64 * self.epsilon, 1e-5))
            x += x * (torch.randn(x.shape, generator=generator) * step).to(x)

    def arriving(self, place: int, shape: Any) -> Any:
        """The gradient given to an output. It is large, so that any clipping on the way shows."""
        return pattern(shape, place + 1) * (1 if self.coarsest == torch.float16 else 1024)

    def _gradients(self, outputs: list[Any], sources: dict[int, Any]) -> dict[int, Any]:
        followed = {place: y for place, y in enumerate(outputs) if y.requires_grad}
        given = [torch.as_tensor(self.arriving(p, y.shape)).to(y) for p, y in followed.items()]
        # `backward` serves where `autograd.grad` does not, as under checkpointing, but it also
        # fills the `.grad` of tensors outside the module.
        before = {leaf: leaf.grad for leaf in _leaves_behind(followed.values())}
        try:
            for leaf in before:
                leaf.grad = None
            with FixedDraws():
                torch.autograd.backward(list(followed.values()), given, retain_graph=True)
            found = {key: x.grad for key, x in sources.items() if x.grad is not None}
            return {key: condensed(as_array(g.to_dense())) for key, g in found.items()}
        finally:
            for leaf, gradient in before.items():
                leaf.grad = gradient

    def sharing(self, sizes: dict[str, int]) -> Sharing:
        """Which calls of `reshape` and its like give views, at these sizes or the example's."""
        for arguments in self.example.variant(sizes), self.example.arguments:
            watch, has_run = SharingWatch(), False
            for training in False, True:
                self.enter(training)
                with suppress(Exception), torch.no_grad(), watch:
                    self._call(arguments, fixed=False)
                    has_run = True
            if has_run:
                break
        return watch.sharing

    def _has_drawn(self) -> bool:
        return self._chance.was_used or self.snapshot.has_drawn()

    def require_repeatable(self) -> None:
        """Refuse a module whose outputs in inference depend on more than its inputs."""
        name, arguments = type(self.module).__name__, self.example.arguments
        self.enter(training=False)
        with torch.no_grad():
            with self._chance:
                first = copied(self._call(arguments, fixed=False))
            if self._has_drawn() and not all(
                self._gives(first, arguments, fixed=False) for _ in range(16)
            ):
                raise FormatError(
                    f"from_torch: {name} is random in inference, or changes from call to call, "
                    "and a converted model is not. Draw random numbers only `if self.training`, "
                    "or pass them as an input"
                )
        if names := self._carried_state({}, training=False):
            raise FormatError(
                f"from_torch: {name} carries state from one call to the next, in {names}, and a "
                "converted model does not. Pass the state as an input, and return the new state"
            )

    def training_differences(self, sizes: dict[str, int], resting: Collection[Any]) -> list[str]:
        """Why no converted model can train like this module, however it was converted."""
        causes = []
        if self._rewrites_weights:
            causes.append("its train() method rewrites weights; convert it in training mode")
        with suppress(Exception):  # the training check reports it
            with self._chance:
                self.run(self.example.variant(sizes), training=True, resting=resting)
            if pair := self._overlapping():
                causes.append(
                    "{!r} and {!r} share memory without being one parameter, and are now apart; to "
                    "tie them, assign the parameter itself".format(*pair)
                )
            if self._has_drawn():
                causes.append("in training it draws random numbers that cannot be converted")
            elif names := self._carried_state(sizes, training=True, resting=resting):
                causes.append(
                    f"in training it carries state from one call to the next, in {names}; "
                    "keep that in a persistent buffer"
                )
        return causes

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _carried_state(
        self, sizes: dict[str, int], *, training: bool, resting: Collection[Any] = ()
    ) -> str:
        """The names of what a call changes, if later outputs depend on it, and otherwise "".

        In training, changes to the state dict do not count.
        """
        arguments = self.example.variant(sizes)
        first = {}
        for mode in dict.fromkeys((False, training)):
            self.enter(mode, resting)
            switched = self.snapshot.changes()
            first[mode] = copied(self._call(arguments, fixed=True))

        def is_unaffected() -> bool:
            for mode, outputs in first.items():
                self._forget(training)
                self.switch(mode, resting)
                if not self._gives(outputs, arguments, fixed=True):
                    return False
            return True

        # Other inputs come first now, and are extreme, so that a running maximum moves too.
        self.enter(training, resting)
        for noise in 1000.0, -1000.0, 0.1:
            with suppress(Exception):  # the noise may be more than the module accepts
                self._call(_reversed(self.example.variant(sizes, noise)), fixed=True)
        self._forget(training)
        names = [name for name in self.snapshot.changes() if name not in switched]
        counts = {(id(holder), key): number for holder, key, number in self.snapshot.numbers()}
        if names and is_unaffected():
            for holder, key, number in list(self.snapshot.numbers()):
                if number > counts.get((id(holder), key), number):  # it counts calls
                    holder[key] = holder[key] + (_MUCH_LATER - int(number))
            if is_unaffected() and is_unaffected():
                return ""
        return ", ".join(map(repr, names[:3]))

    def _forget(self, training: bool) -> None:
        """Undo training's changes to the state dict, since a converted model makes those too."""
        if training:
            for holder, name, x in self.state:
                (holder._buffers if name in holder._buffers else holder._parameters)[name] = x
            self.snapshot.restore_tensors([id(x) for _, _, x in self.state])

    def _gives(self, wanted: list[Any], arguments: Any, fixed: bool, share: float = 0) -> bool:
        try:
            for found, y in zip(self._call(arguments, fixed), wanted, strict=True):
                largest = float(
                    abs(np.nan_to_num(as_array(y), False, 0, 0, 0) * 1.0).max(initial=0)
                )
                slack = (share or min(4 * self.epsilon, 1e-6)) * largest * y.is_floating_point()
                torch.testing.assert_close(found, y, rtol=0, atol=slack, equal_nan=True)
        except Exception:  # the module's own code may raise anything
            return False
        return True

    def _overlapping(self) -> tuple[str, str] | None:
        """Two tensors in the same memory, of which training changes one, and so both.

        An attribute that the last pass replaced, as `spectral_norm` does, no longer counts.
        """
        replaced = set(self.snapshot.changes()) - set(self.snapshot.changed_tensors())
        spans = sorted(
            (kept.own.data_ptr(), _end_of(kept.own), kept.name, kept.requires_grad)
            for kept in self.snapshot.tensors.values()
            if kept.own.numel() and kept.name not in replaced
        )
        for (_, end, first, learns), (start, _, second, also_learns) in pairwise(spans):
            if start < end and (learns or also_learns):
                return first, second
        return None

    @property
    def precision(self) -> str:
        return dtype_name(self.coarsest)


def condensed(gradient: Any) -> Any:
    """A large gradient as one random projection of each row, which takes less memory."""
    if gradient.ndim < 2 or gradient.size < 2**16:
        return gradient
    rows = gradient.reshape(len(gradient), -1)
    return rows @ pattern(rows.shape[1:]) / rows.shape[1] ** 0.5


def _move(weight: Any, generator: Any) -> None:
    """Move each value away from zero. A weight that is about zero gets the size of a fresh one."""
    usual = (weight[0].numel() if weight.ndim > 1 else 16) ** -0.5
    size = float(torch.linalg.vector_norm(weight.float())) / weight.numel() ** 0.5
    # A large weight repeats a prime number of draws, which is much quicker.
    count = min(weight.numel(), 65_521)
    steps = (2 * torch.rand(count, generator=generator) - 1).to(weight)
    steps = steps.repeat(-(-weight.numel() // count))[: weight.numel()].view(weight.shape)
    steps = (
        steps.copysign_(weight)
        if weight.all()
        else steps.where(weight == 0, steps.copysign(weight))
    )
    weight.add_(steps, alpha=size / 10 if usual / 100 < size < np.inf else usual)


def _end_of(tensor: Any) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return int(tensor.data_ptr() + (last + 1) * tensor.element_size())


def _reversed(arguments: Any) -> Any:
    """The values in another order, which also varies integers."""
    return map_leaves(
        lambda x: x.flip(tuple(range(x.ndim))) if torch.is_tensor(x) else x, arguments
    )


def _leaves_behind(outputs: Collection[Any]) -> list[Any]:
    """The tensors whose `.grad` a backward pass from these outputs fills."""
    pending, seen = [y.grad_fn for y in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
