"""The GPU's passes: each run of elementwise ops becomes one kernel, with the bias before it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mindlayers._backends import current_backend
from mindlayers._compact import Compact
from mindlayers._compile.derived import derive
from mindlayers._compile.known_ops import ADD, ASTYPE, CONV, LINEAR
from mindlayers._compile.matching import calls, is_constant, is_pure, is_settled, spec_of_operand
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import COMPLEXES, HALVES, Array
from mindlayers._ir.dims import known
from mindlayers._ir.program import Program, ProgramInput, Step, Value, value_maker, values_in
from mindlayers._tree import leaves
from mindlayers.compat.kernel import Context, widen

_MOST_LINKS = 24  # keeps a kernel's parameters and its compile time small


def split_biases(program: Program) -> Program:
    """Leave a product's bias and its rounding to a step of their own, which can start a chain."""
    new_value, steps = value_maker(program), []
    for step in program.steps:
        steps.append(step)
        if not calls(step, CONV, LINEAR) or not is_constant(bias := step.args[2]):
            continue
        wide = "float32" if step.dtype in HALVES else step.dtype
        if bias is None and wide == step.dtype:
            continue
        product = new_value(replace(step.results.spec, dtype=wide))
        steps[-1] = step._replace(args=(*step.args[:2], None), results=product)
        if bias is None:
            last = Step(ASTYPE, (product,), {"dtype": step.dtype}, step.results)
        else:
            trailing = len(spec_of_operand(step.args[1]).shape or ()) - 2
            column = derive(_bias_column, bias, trailing, step.dtype)
            last = Step(ADD, (product, column), {}, step.results)
        steps.append(last._replace(dtype=wide, callers=step.callers))
    return program.with_steps(steps)


def _bias_column(bias: Any, trailing: int, dtype: str) -> Tensor:
    """The bias, rounded as its product would take it, and shaped to broadcast."""
    backend = current_backend()
    array = LINEAR.prepare(backend, backend.contexts[dtype, False], 2, bias)
    return Tensor._wrap(array.reshape(-1, *(1,) * trailing), dtype)


def narrow_weights(program: Program) -> Program:
    """Convert the bfloat16 constants of products to two bytes once, instead of at every call."""

    def narrowed(step: Step, x: Any) -> Any:
        is_wide = isinstance(x, Tensor) and x._dtype == "bfloat16" and x.ndim > 1
        return derive(_in_two_bytes, x) if is_wide and type(x._data) is not Compact else x

    return program.with_steps(
        step._replace(args=tuple(narrowed(step, x) for x in step.args))
        if step.target.is_product and step.dtype == "bfloat16"
        else step
        for step in program.steps
    )


def _in_two_bytes(constant: Tensor) -> Tensor:
    backend = current_backend()
    k, array = backend.contexts["bfloat16", False], backend.adopt(constant._readable())
    return Tensor._wrap(ASTYPE.finish(k, array, "bfloat16"), "bfloat16")


class Chain:
    """A program of elementwise steps, and the one kernel that computes it."""

    def __init__(self, program: Program) -> None:
        self.program, self.kernel = program, current_backend().fuse(_formula(program))


# Every input keeps its type, as the chain holds its own casts.
@op(
    shape=lambda *_, **__: None, domain="any", style="movement", exact=range(2**31), is_private=True
)
def fused_chain(k: Context, *arrays: Array, chain: Chain) -> Array:
    return chain.kernel(k, *arrays)


def fuse_chains(program: Program) -> Program:
    """Fuse elementwise steps into chains.

    A step joins the chain that holds all the readers of its result. Casts must already be steps of
    their own.
    """
    # Each chain from its last step to its first, by the number of the value that it gives.
    chains: dict[int, list[Step]] = {}
    # For each value, the chains that read it. None stands for any other use.
    readers: defaultdict[Value, set[int | None]] = defaultdict(set)
    for output in values_in(program.outputs):
        readers[output].add(None)
    for step in reversed(program.steps):
        end = None
        if _is_link(step):
            end = _chain_to_join(step, readers[step.results], chains)
            chains.setdefault(end, []).append(step)
        for value in step.reads:
            readers[value].add(end)
    inner = {id(step) for chain in chains.values() for step in chain[1:]}
    fused = {id(chain[0]): _fused(chain[::-1]) for chain in chains.values()}
    return program.with_steps(fused.get(id(s), s) for s in program.steps if id(s) not in inner)


def _is_link(step: Step) -> bool:
    is_elementwise = step.target.style == "elementwise" or step.target is ASTYPE
    if not is_elementwise or step.target.indices or type(step.results) is not Value:
        return False
    dtypes = [value.spec.dtype for value in (*step.reads, step.results)]
    is_real = not any(dtype in COMPLEXES for dtype in dtypes)
    return (
        is_real and is_pure(step) and is_settled(step) and known(*step.args, *leaves(step.kwargs))
    )


def _chain_to_join(step: Step, readers: set[int | None], chains: dict[int, list[Step]]) -> int:
    """The chain that the step belongs to, which may be a new one."""
    own: int = step.results.index
    end = next(iter(readers)) if len(readers) == 1 else None
    if end is None or sum(link.target is not ASTYPE for link in chains[end]) >= _MOST_LINKS:
        return own
    # A smaller result is computed again for each element that it is broadcast to. Only a cast is
    # cheap enough for that.
    fits = step.target is ASTYPE or step.results.spec.shape == chains[end][0].results.spec.shape
    return end if fits else own


def _fused(links: list[Step]) -> Step:
    """One step for these links. The values and constants that they read become its operands."""
    made = {link.results.index for link in links}

    def key_of(operand: Value | Tensor) -> int:
        return operand.index if isinstance(operand, Value) else -1 - operand._key

    arrays = [x for link in links for x in link.args if isinstance(x, Value | Tensor)]
    outside = {key_of(x): x for x in arrays if key_of(x) not in made}
    inside = {
        key_of(x): Value(number, spec_of_operand(x))
        for number, x in enumerate([*outside.values(), *(link.results for link in links)])
    }

    def local(operand: Any) -> Any:
        return inside[key_of(operand)] if isinstance(operand, Value | Tensor) else operand

    specs = map(spec_of_operand, outside.values())
    inputs = tuple(ProgramInput(str(n), spec.shape, spec.dtype) for n, spec in enumerate(specs))
    steps = tuple(
        s._replace(args=tuple(map(local, s.args)), results=local(s.results)) for s in links
    )
    chain = Chain(Program(inputs, steps, steps[-1].results))
    args = tuple(outside.values())
    return links[-1]._replace(target=fused_chain, args=args, kwargs={"chain": chain})


def _formula(program: Program) -> Callable[..., Array]:
    """The program as elementwise code. It rounds at every step, so fusing changes no result."""
    backend = current_backend()

    def prepared(step: Step) -> list[Any]:
        assert step.dtype is not None
        k = backend.contexts[step.dtype, False]
        return [
            x if type(x) is Value else step.target.prepare(backend, k, position, x)
            for position, x in enumerate(step.args)
        ]

    links = [(step, prepared(step)) for step in program.steps]

    def formula(outer: Context, *operands: Array) -> Array:
        values = list(operands)
        for (target, _, settings, result, dtype, _), args in links:
            assert dtype is not None
            k = replace(outer, precision=dtype)
            given = [values[x.index] if type(x) is Value else x for x in args]
            found = target.run(k, *(map(widen, given) if target.widens else given), **settings)
            values.append(target.finish(k, found, result.spec.dtype))
        return values[-1]

    return formula
