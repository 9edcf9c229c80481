"""Turns a backward kernel into a private op, and into the gradient rule that calls that op."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NoReturn

from mindlayers._core.facts import Pullback, TapedCall
from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers._errors import InputError
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.linear import sum_to_shape


def backward_of(
    forward: Op,
    *,
    results: int = 1,
    linear_in: Sequence[int] = (),
    linear_with: Mapping[str, Any] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Declare the kernel `(k, g, ...)` that gives the gradients of `forward`'s inputs.

    After `g` the kernel names what it reads, and nothing else is kept: `y` for the result,
    `residual`, and any of the forward kernel's inputs. As keywords it may name settings, `needs`
    (which inputs need a gradient) and `shapes` (those of the inputs). It gives a gradient or None
    for each input, or one array if only one input can have a gradient. `g` is a tuple if the op
    has several `results`.

    `linear_in` lists the inputs in each of which the op is linear, once its settings are changed
    by `linear_with`. That gives the op derivatives of any order. A linear input is None in the
    kernel if no other needs a gradient. Any other op needs a `definition` for those derivatives.
    """
    return lambda kernel: _Backward(forward, kernel, results, linear_in, linear_with or {}).op


class _Backward:
    """The private op takes the gradients, the result, the residual, and then every input."""

    def __init__(
        self,
        forward: Op,
        kernel: Callable[..., Any],
        results: int,
        linear_in: Sequence[int],
        linear_with: Mapping[str, Any],
    ) -> None:
        self.forward, self.kernel, self.results = forward, kernel, results
        self.linear_in, self.linear_with = linear_in, linear_with
        self.head = head = results + 2
        signature = inspect.getfullargspec(kernel)
        places = {name: head + i for i, name in enumerate(forward.input_names)}
        places |= {"y": results, "residual": results + 1}
        self.reads = [places[name] for name in signature.args[2:]]
        self.reads_from = head + len(forward.input_names) if signature.varargs else None
        function = self.as_op_function(signature)
        function.__name__ = f"{forward.name}_backward"
        self.op = Op(
            function,
            shape=lambda *_, needs, inputs, **__: [s[0] for s, n in zip(inputs, needs) if n],
            result=lambda _, /, needs, inputs, **__: [s[1] for s, n in zip(inputs, needs) if n],
            exact=frozenset(range(head)) | {head + position for position in forward.exact},
            style="formula" if forward.widens else "kernel",
            is_product=forward.is_product,
            is_private=True,
        )
        self.op.gradient(self.transposed if linear_in else lambda *_, **__: self.refuse)
        forward.gradient_rule = self.bind

    def as_op_function(self, signature: inspect.FullArgSpec) -> Callable[..., list[Array]]:
        """The kernel, with the op's arguments. Small models call this often, so it is kept lean."""
        kernel, reads_from, keywords = self.kernel, self.reads_from, signature.kwonlyargs
        g = 0 if self.results == 1 else slice(self.results)
        pick = itemgetter(g, *self.reads) if self.reads else lambda arrays: (arrays[g],)
        takes_all, takes_needs, takes_shapes = (
            signature.varkw,
            "needs" in keywords,
            "shapes" in keywords,
        )
        own_settings = [name for name in keywords if name not in ("needs", "shapes")]

        def function(k: Context, /, *arrays: Any, needs: Any, inputs: Any, **settings: Any) -> Any:
            if settings and not takes_all:
                settings = {name: settings[name] for name in own_settings}
            if takes_needs:
                settings["needs"] = needs
            if takes_shapes:
                settings["shapes"] = [spec and spec[0] for spec in inputs]
            given = pick(arrays) if reads_from is None else pick(arrays) + arrays[reads_from:]
            found = kernel(k, *given, **settings)
            if not isinstance(found, (list, tuple)):
                found = [found] * len(needs)
            gradients = []
            for gradient, spec, need in zip(found, inputs, needs):
                if need and gradient is None:
                    gradients.append(k.xp.zeros(spec[0], IN_MEMORY[spec[1]]))
                elif need:
                    fits = gradient.shape == spec[0]
                    gradients.append(gradient if fits else sum_to_shape(k, gradient, spec[0]))
            return gradients

        return function

    def bind(self, call: TapedCall) -> Pullback:
        settings, dtype = call.settings, call.dtype
        inputs = tuple(
            (v._shape, v._dtype) if isinstance(v, Tensor) else None if v is None else ((), dtype)
            for v in call.operands
        )
        offered = [call.result, call.residual, *call.operands]
        kept = [
            value if self.is_read(place, call.followed) else None
            for place, value in enumerate(offered, self.results)
        ]

        def pullback(g: Any, needs: Sequence[bool]) -> list[Tensor | None]:
            operands = [g, *kept] if self.results == 1 else [*g, *kept]
            named = {**settings, "needs": tuple(needs), "inputs": inputs}
            found = iter(self.op.call_as(dtype, operands, named))
            return [next(found) if need else None for need in needs]

        return pullback

    def is_read(self, place: int, followed: Sequence[bool]) -> bool:
        position = place - self.head
        if position >= 0 and position in self.linear_in:
            return any(is_on and other != position for other, is_on in enumerate(followed))
        return place in self.reads or (self.reads_from is not None and place >= self.reads_from)

    def transposed(
        self, _: Any, g: Tensor, /, *operands: Any, needs: Any, inputs: Any, **settings: Any
    ) -> Pullback:
        """The gradient rule of the backward op, for a forward op that is linear.

        The gradient of one input is the transpose of the op with the other inputs held fixed. So
        a gradient that arrives for it goes through the op itself, in the place of that input.
        """
        given = list(operands[2:])
        computed = [position for position, need in enumerate(needs) if need]

        def pullback(arrived: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
            totals: dict[int, Tensor] = {}
            for position, gradient in zip(computed, arrived):
                swapped = [*given[:position], gradient, *given[position + 1 :]]
                terms = {}
                if wanted[0]:
                    terms[0] = self.forward(*swapped, **{**settings, **self.linear_with})
                others = [
                    other
                    for other in range(len(given))
                    if other != position and other in self.linear_in and wanted[self.head + other]
                ]
                if others:
                    asked = tuple(other in others for other in range(len(given)))
                    found = self.op.several(
                        g, None, None, *swapped, needs=asked, inputs=inputs, **settings
                    )
                    terms.update(zip([self.head + other for other in others], found))
                totals |= {
                    p: totals[p] + term if p in totals else term for p, term in terms.items()
                }
            return [totals.get(place) for place in range(len(wanted))]

        return pullback

    def refuse(self, *_: Any) -> NoReturn:
        raise InputError(f"{self.forward.name} has no second derivative")
