"""The GPU's passes: each run of elementwise ops becomes one kernel, with the bias before it."""

from typing import Any

from mindlayers._core.op import OPS
from mindlayers._core.program import Value
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._inference.draft import Call, Draft
from mindlayers._inference.lowering import constant_operand
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.rounding import convert

_MOST_CALLS = 24  # keeps a kernel's parameters and its compile time small


def split_biases(draft: Draft) -> None:
    """Move a bias out of its product, where the next op's kernel can add it at no cost."""
    readers = draft.sole_readers()
    calls = []
    for call in draft.calls:
        calls.append(call)
        reader, spec = readers.get(call.results[0]), draft.spec(call.results[0])
        if not call.is_plain("conv", "linear") or not isinstance(bias := call.args[2], Tensor):
            continue
        if reader is not None and spec.shape is not None and _is_link(draft, reader):
            trailing = (1,) * (len(spec.shape) - 2) if call.op.name == "conv" else ()
            column = Tensor._wrap(bias._on(draft.backend).reshape(-1, *trailing), bias.dtype)
            product = draft.new_value(spec)
            calls.append(Call(OPS["add"], [product, column], {}, call.dtype, call.results))
            call.args[2], call.results = None, [product]
    draft.calls = calls


def fuse_chains(draft: Draft) -> None:
    readers = draft.sole_readers()
    chains: dict[Value, list[Call]] = {}  # by the result of a chain's last call
    for call in filter(lambda call: _is_link(draft, call), draft.calls):
        chain: list[Call] = []
        for value in call.reads():
            fits = value in chains and len(chain) + len(chains[value]) < _MOST_CALLS
            if fits and value in readers and draft.spec(value) == draft.spec(call.results[0]):
                chain += chains.pop(value)
        chains[call.results[0]] = [*chain, call]
    inner = {call for chain in chains.values() for call in chain[:-1]}
    fused = {chain[-1]: _fused(draft, chain) for chain in chains.values()}
    draft.calls = [fused.get(call, call) for call in draft.calls if call not in inner]


def _is_link(draft: Draft, call: Call) -> bool:
    if not call.is_plain() or call.op.style != "elementwise" or call.op.indices:
        return False
    specs = [draft.spec(value) for value in (*call.reads(), *call.results)]
    alike = all(spec.dtype == call.dtype and spec.shape is not None for spec in specs)
    return alike and call.dtype in FLOATS and len(call.results) == 1


def _fused(draft: Draft, chain: list[Call]) -> Call:
    last = chain[-1]
    made = {call.results[0] for call in chain}
    inputs = list(dict.fromkeys(v for call in chain for v in call.reads() if v not in made))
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

    def formula(k: Context, *operands: Array) -> Array:
        values = dict(zip(names, map(widen, operands)))
        for call, args in steps:
            given = (values[a] if isinstance(a, Value) else a for a in args)
            values[call.results[0]] = call.op.function(k, *given, **call.settings)[0]
        return convert(k, values[last.results[0]], last.dtype)

    kernel, k, adopt = (
        draft.backend.fuse(formula),
        draft.backend.contexts[last.dtype, False],
        draft.backend.adopt,
    )
    return Call(
        last.op,
        inputs,
        {},
        last.dtype,
        last.results,
        lambda *arrays: kernel(k, *map(adopt, arrays), *constants),
    )
