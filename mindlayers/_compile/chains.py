"""The GPU's passes: each run of elementwise ops becomes one kernel, with the bias before it."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from mindlayers._compile.draft import Call, Draft, is_constant
from mindlayers._compile.lowering import constant_operand
from mindlayers._core.op import OPS
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import COMPLEXES, HALVES, Array
from mindlayers._ir.program import Value
from mindlayers._tree import leaves
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference.rounding import convert

_MOST_CALLS = 24  # keeps a kernel's parameters and its compile time small


def upload_inputs_once(draft: Draft) -> None:
    """Every call uploads what it finds on the host, so give an input's readers one shared copy.

    A call that takes an input as indices keeps the host's, which it can check at once.
    """
    uploads: dict[Value, Call] = {}
    calls = []
    for call in draft.calls:
        for position, arg in enumerate(call.args):
            checked = call.op.indices is not None and position in call.op.exact
            if not isinstance(arg, Value) or arg.index >= draft.inputs or checked:
                continue
            if arg not in uploads:
                spec, adopt = draft.spec(arg), draft.backend.adopt
                uploads[arg] = Call(
                    OPS["astype"], [arg], {}, spec.dtype, [draft.new_value(spec)], adopt
                )
                calls.append(uploads[arg])
            call.args[position] = uploads[arg].results[0]
        calls.append(call)
    draft.calls = calls


def split_biases(draft: Draft) -> None:
    """Leave a product's bias and its rounding to a call of their own, which can start a chain."""
    calls = []
    for call in draft.calls:
        calls.append(call)
        if not call.is_plain("conv", "linear") or not is_constant(call.args[2]):
            continue
        specs = [draft.spec(value) for value in (*call.reads(), *call.results)]
        wide = "float32" if call.dtype in HALVES else call.dtype
        if any(spec.shape is None for spec in specs) or (
            call.args[2] is None and wide == call.dtype
        ):
            continue
        product = draft.new_value(replace(specs[-1], dtype=wide))
        if call.args[2] is None:
            calls.append(Call(OPS["astype"], [product], {"dtype": call.dtype}, wide, call.results))
        else:
            bias = _bias_column(draft, call)
            calls.append(Call(OPS["add"], [product, bias], {}, wide, call.results))
        call.args[2], call.results = None, [product]
    draft.calls = calls


def _bias_column(draft: Draft, call: Call) -> Tensor:
    """The bias, rounded as its product would take it, and shaped to broadcast."""
    trailing = (1,) * (len(draft.spec(call.args[1]).shape or ()) - 2)
    bias = constant_operand(draft, call, 2).reshape(-1, *trailing)
    return draft.once(lambda: Tensor._wrap(bias), "bias", trailing, call.dtype, call.args[2])


def fuse_chains(draft: Draft) -> None:
    """A call joins the chain that holds all the readers of its result."""
    chains: dict[Call, list[Call]] = {}  # by the last call, each from the last to the first
    # For each value, the last calls of the chains that read it. None stands for any other use.
    readers: defaultdict[Value, set[Call | None]] = defaultdict(set)
    for output in leaves(draft.outputs):
        if isinstance(output, Value):
            readers[output].add(None)
    for call in reversed(draft.calls):
        last = None
        if _is_link(draft, call):
            last = _joinable(draft, call, readers[call.results[0]], chains) or call
            chains.setdefault(last, []).append(call)
        for value in call.reads():
            readers[value].add(last)
    inner = {call for chain in chains.values() for call in chain[1:]}
    draft.calls = [
        _fused(draft, chains[call][::-1]) if call in chains else call
        for call in draft.calls
        if call not in inner
    ]


def _is_link(draft: Draft, call: Call) -> bool:
    elementwise = call.op.style == "elementwise" or call.op.name == "astype"
    if not call.is_plain() or not elementwise or call.op.indices or len(call.results) != 1:
        return False
    specs = [draft.spec(value) for value in (*call.reads(), *call.results)]
    return all(spec.shape is not None and spec.dtype not in COMPLEXES for spec in specs)


def _joinable(
    draft: Draft, call: Call, readers: set[Call | None], chains: dict[Call, list[Call]]
) -> Call | None:
    last = next(iter(readers)) if len(readers) == 1 else None
    if last is None or len(chains[last]) >= _MOST_CALLS:
        return None
    # A smaller result would be computed again for each element that it is broadcast to.
    return last if draft.spec(call.results[0]).shape == draft.spec(last.results[0]).shape else None


def _fused(draft: Draft, chain: list[Call]) -> Call:
    last = chain[-1]
    made = {call.results[0] for call in chain}
    inputs = list(dict.fromkeys(v for call in chain for v in call.reads() if v not in made))
    dtypes = {value: draft.spec(value).dtype for value in (*inputs, *made)}
    constants: list[Array] = []

    def operand(call: Call, position: int) -> Any:
        """A Value, or a number. A constant array becomes one more input of the kernel."""
        given = call.args[position]
        if isinstance(given, Tensor):
            constants.append(constant_operand(draft, call, position))
            return Value(-len(constants))
        return given if isinstance(given, Value) else constant_operand(draft, call, position)

    steps = [(call, [operand(call, p) for p in range(len(call.args))]) for call in chain]
    names = [*inputs, *(Value(-1 - index) for index in range(len(constants)))]

    def formula(outer: Context, *operands: Array) -> Array:
        """Converts and rounds at every step, so that fusing changes no result."""
        values = dict(zip(names, operands))
        for call, args in steps:
            k, op, given = replace(outer, precision=call.dtype), call.op, []
            for position, arg in enumerate(args):
                if isinstance(arg, Value):
                    converts = (
                        dtypes.get(arg, call.dtype) != call.dtype and position not in op.exact
                    )
                    arg = convert(k, values[arg], call.dtype) if converts else values[arg]
                given.append(widen(arg) if op.widens else arg)
            result = op.run(k, *given, **call.settings)
            values[call.results[0]] = op.finish(k, result, dtypes[call.results[0]])
        return values[last.results[0]]

    kernel, adopt = draft.backend.fuse(formula), draft.backend.adopt
    context = draft.backend.contexts[last.dtype, False]

    def run(*arrays: Array) -> Array:
        return kernel(context, *map(adopt, arrays), *constants)

    return Call(last.op, inputs, {}, last.dtype, last.results, run)
