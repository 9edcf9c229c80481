"""Comparing a converted model with PyTorch: outputs, gradients and what training changes."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from mindlayers._core import interpret
from mindlayers._core.parameter import Parameter
from mindlayers._core.tape import Tape
from mindlayers._core.tensor import Tensor, as_array
from mindlayers._dtypes import FLOATS
from mindlayers._ir.program import last_uses
from mindlayers._layer.layer import Layer
from mindlayers._module.tracing import trace
from mindlayers._tree import leaves
from mindlayers.interop._torch.draws import with_fixed_draws
from mindlayers.interop._torch.example import Unsupported, dtype_name, tensors_in
from mindlayers.interop._torch.original import Original, Result, condensed
from mindlayers.interop._torch.parts import Parts

# Relative errors of outputs and of gradients. Deep networks gather this much from rounding.
_TOLERANCES = {
    "float64": (1e-6, 1e-5),
    "float32": (1e-3, 5e-3),
    "float16": (0.03, 0.05),
    "bfloat16": (0.1, 0.15),
}
# A network may magnify rounding errors further. A difference is then allowed to be this many times
# what PyTorch itself shows when its weights and inputs are shifted slightly.
_MAGNIFIED = 2


class Refused(Unsupported):
    """The converted model does not accept these inputs, so it gives no wrong answer for them."""


class Checker:
    def __init__(self, original: Original, parts: Parts) -> None:
        self.original, self.parameters = original, parts.parameters
        self._tosses: tuple[float, ...] = ()
        self.names = {key: repr(kept.name) for key, kept in original.snapshot.tensors.items()}
        self.names |= {place: f"input {n!r}" for place, n in enumerate(original.example.tensors)}

    def check(
        self,
        model: Layer,
        arguments: Any,
        *,
        training: bool = False,
        gradients: bool = False,
        resting: Collection[Any] = (),
    ) -> None:
        """Raise `Unsupported` with the first difference from PyTorch."""
        try:
            ours = self._run(model, arguments, training, gradients)
        except Exception as error:
            raise Refused(f"the converted model fails: {error}") from error
        run = partial(
            self.original.run, arguments, training=training, gradients=gradients, resting=resting
        )
        try:
            theirs = run()
        except Exception as error:  # the module's own code may raise anything
            reason = str(error).strip().partition("\n")[0]
            raise Unsupported(f"PyTorch raises {type(error).__name__}: {reason}") from error
        self._compare(model, ours, theirs, cache(partial(_shaken, run, theirs)))

    def skips_alike(self, model: Layer, arguments: Any, resting: Collection[Any]) -> bool:
        """Whether the model follows PyTorch when LayerDrop skips every other layer, or the rest."""
        turns = (-9.0, 9.0), (9.0, -9.0)
        # A draw that decides nothing is not in the model, so its turns may be swapped.
        for ours in turns, turns[::-1]:
            try:
                for self.original.tosses, self._tosses in zip(turns, ours):
                    self.check(model, arguments, training=True, resting=resting)
            except Unsupported:
                continue
            finally:
                self.original.tosses = self._tosses = ()
            return True
        return False

    @contextmanager
    def after_training(self, model: Layer) -> Iterator[bool]:
        """Shift the weights for the checks in this block, as a layer of zeros would hide faults.

        It yields whether the model still matches PyTorch at those weights. If it does not, or if
        the module fails there, the block runs with the module's own weights.
        """
        original, follows = self.original, True
        arguments = original.example.arguments
        with ExitStack() as stack:
            stack.enter_context(original.trained())
            for x in {id(x): x for _, _, x in original.state}.values():
                if (ours := self.parameters[id(x)]).trainable:
                    stack.callback(ours._replace, ours._data, ours.dtype)
                    ours._replace(*_lent(original.snapshot.tensors[id(x)].own, ours))
            try:
                outputs = original.run(arguments, training=False).outputs
                if _not_finite(outputs) > _not_finite(tensors_in(original.outputs)):
                    stack.close()
                else:
                    self.check(model, arguments)
            except Exception as error:  # the module's own code may raise anything
                follows = not isinstance(error, Unsupported)
                stack.close()
            yield follows

    def _run(self, model: Layer, arguments: Any, training: bool, gradients: bool) -> Result:
        inputs = [Tensor(as_array(x), dtype_name(x.dtype)) for x in tensors_in(arguments)]
        if not training and not gradients:
            return Result([y.numpy() for y in leaves(model(*inputs))], {}, {})
        call: Callable[..., Any] = model
        if training:
            program = with_fixed_draws(trace(model, tuple(inputs), training=True), self._tosses)
            call = lambda *given: interpret.run(program, given, last_uses(program))  # noqa: E731
        before = {key: parameter._data for key, parameter in self.parameters.items()}
        try:
            with Tape(training=training) as tape:
                sources = {p: tape.watch(x) for p, x in enumerate(inputs) if x.dtype in FLOATS}
                outputs = list(leaves(call(*inputs)))
                followed = [(p, y) for p, y in enumerate(outputs) if gradients and tape._follows(y)]
                total: Any = sum(
                    (y * self.original.arriving(p, y.shape)).sum() for p, y in followed
                )
            state = {
                k: p.numpy().copy() for k, p in self.parameters.items() if p._data is not before[k]
            }
            sources |= {key: p for key, p in self.parameters.items() if p.trainable}
            found = tape.gradients(total, list(sources.values())) if followed else {}
        finally:
            for key, parameter in self.parameters.items():
                if parameter._data is not before[key]:
                    parameter._replace(before[key], parameter.dtype)
        by_key = {
            key: condensed(found.pop(x)._host_view()) for key, x in sources.items() if followed
        }
        return Result([y.numpy() for y in outputs], by_key, state)

    def _compare(
        self, model: Layer, ours: Result, theirs: Result, shaken: Callable[[], list[Result]]
    ) -> None:
        shapes = [[y.shape for y in result.outputs] for result in (ours, theirs)]
        if shapes[0] != shapes[1]:
            raise Unsupported("the outputs have shapes {}, and PyTorch's {}".format(*shapes))
        for_outputs, for_gradients = _TOLERANCES[self.original.precision]

        def differ(pick: Callable[[Result], Any], share: float, floor: float, order: Any) -> bool:
            wanted = pick(theirs)
            error = _distance(pick(ours), wanted, order)
            allowed = share * max(_size(wanted, order), floor)
            if error > allowed:
                allowed += _MAGNIFIED * sum(
                    _spread(pick(other), wanted, order) for other in shaken()
                )
            return error > allowed

        for place, (found, wanted) in enumerate(zip(ours.outputs, theirs.outputs)):
            if found.dtype.kind != wanted.dtype.kind:
                raise Unsupported(f"an output is {found.dtype}, and PyTorch's {wanted.dtype}")
            share = for_outputs if wanted.dtype.kind in "fc" else 0
            if differ(partial(_output, place), share, 0.01, np.inf):
                raise Unsupported("the outputs differ from PyTorch's")

        held = set(map(id, model.parameters()))  # a count of batches that nothing reads is not
        for key in (k for k in {**ours.state, **theirs.state} if id(self.parameters[k]) in held):
            first = self.parameters[key].numpy()
            first = first.astype(np.result_type(first, "float32"))
            rounding = 4 * self.original.epsilon * _size(first, 2) / for_gradients
            floor = max(rounding, 1e-3 * first.size**0.5)
            if differ(partial(_change, key, first), for_gradients, floor, 2):
                raise Unsupported(f"a pass changes {self.names[key]} differently")

        # Rounding makes a gradient that should be zero a little more, in either library.
        gradients = {
            k: g for k, g in {**ours.gradients, **theirs.gradients}.items() if g is not None
        }
        largest = max((_size(g, np.inf) for g in gradients.values()), default=0)
        noise = largest * for_gradients
        wrong = [
            self.names[key]
            for key, g in gradients.items()
            if differ(partial(_gradient, key, g), for_gradients, noise * g.size**0.5, 2)
        ]
        if wrong:
            others = f" and {len(wrong) - 1} more" if wrong[1:] else ""
            raise Unsupported(f"the gradient differs from PyTorch's for {wrong[-1]}{others}")


def _lent(values: Any, like: Parameter) -> tuple[Any, str]:
    """PyTorch's values in the form that a parameter holds. float32 on the CPU is not copied."""
    if values.is_cpu and like.dtype == "float32" and type(like._data) is np.ndarray:
        return np.ascontiguousarray(values.numpy()).reshape(like.shape), like.dtype
    return Parameter(as_array(values), like.dtype)._data, like.dtype


def _shaken(run: Callable[..., Result], plain: Result) -> list[Result]:
    """Run PyTorch with tiny shifts in both directions, which flip any ReLU that rounding could."""
    try:
        results = [run(shake=direction) for direction in (1, -1)]
    except Exception:  # the module may insist on exact values
        return []
    return [r for r in results if [*map(np.shape, r.outputs)] == [*map(np.shape, plain.outputs)]]


def _not_finite(outputs: list[Any]) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(as_array(y)))) for y in outputs)


def _output(place: int, result: Result) -> Any:
    return result.outputs[place]


def _gradient(key: int, like: Any, result: Result) -> Any:
    return result.gradients[key] if key in result.gradients else np.zeros_like(like)


def _change(key: int, first: Any, result: Result) -> Any:
    now = result.state.get(key, first)
    return now - np.nan_to_num(first, True, 0, 0, 0) if now.shape == first.shape else now


def _size(values: Any, order: Any) -> float:
    finite = np.abs(values[np.isfinite(values)].astype(np.result_type(values, "float64")))
    return float(np.linalg.norm(finite, order)) if finite.size else 0.0


def _spread(first: Any, second: Any, order: Any) -> float:
    return _size(np.subtract(first, second, dtype=np.result_type(second, "float32")), order)


def _distance(found: Any, wanted: Any, order: Any) -> float:
    """How far apart two arrays are. Where PyTorch gives NaN, there is no answer to match."""
    if found.shape != wanted.shape:
        return np.inf
    counted = (found != wanted) & ~np.isnan(wanted)
    gaps = np.subtract(found[counted], wanted[counted], dtype=np.result_type(wanted, "float64"))
    return _size(gaps, order) if np.isfinite(gaps).all() else np.inf
