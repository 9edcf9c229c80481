"""Turns an optimiser's rule into the macros that kernels/optimizer.cu is compiled with."""

import functools
from typing import Any, NamedTuple, cast

import numpy as np

from mindlayers._backends.cuda.launch import C_TYPES, accumulator, as_struct
from mindlayers._backends.cuda.symbols import Code, Symbol
from mindlayers._dtypes import IN_MEMORY
from mindlayers.compat.reference.optimizers import Rule, Settings
from mindlayers.compat.reference.rounding import convert

_DOUBLE = np.dtype("float64")


class CompiledRule(NamedTuple):
    macros: dict[str, Any]
    constants: np.ndarray[Any, Any]  # the struct; these change with the settings, the macros do not


class _RuleCode(Code):
    """Arithmetic on the step's number and rate alone is done in double, and once for each block."""

    def __init__(self) -> None:
        super().__init__()
        self.uniform = Code(prefix="u")
        self.uniform.constants = self.constants
        self.shared: list[str] = []

    def apply(self, ufunc: np.ufunc, *operands: Any, out: Symbol | None = None) -> Symbol:
        if any(isinstance(operand, Symbol) and not operand.weak for operand in operands):
            return super().apply(ufunc, *operands, out=out)
        return self.number(self.uniform.apply(ufunc, *operands).name)

    def number(self, name: str) -> Symbol:
        return Symbol(self, name, _DOUBLE, weak=True)

    def operand(self, value: Any, dtype: np.dtype[Any]) -> str:
        if not (isinstance(value, Symbol) and value.weak):
            return super().operand(value, dtype)
        self.shared.append(value.name)
        return f"uniform[{len(self.shared) - 1}]"


def compile_rule(
    rule: Rule, settings: Settings, storage: str, states: int, is_compact: bool = False
) -> CompiledRule:
    """Generate a rule's macros. With `is_compact`, the weights are the 16 bits of bfloat16.

    The learning rate is left to the kernel's `rate`, as a schedule changes it at every step.
    """
    return _compile(rule, settings._replace(lr=0.0), storage, states, is_compact)


@functools.lru_cache(64)
def _compile(
    rule: Rule, settings: Settings, storage: str, states: int, is_compact: bool
) -> CompiledRule:
    code, wide = _RuleCode(), accumulator(IN_MEMORY[storage])
    read, write = ("from_bfloat16_bits", "bfloat16_bits") if is_compact else ("", "T")
    weight = code.load(f"{read}(tensor.weight[i])", wide)
    gradient = code.load("gradient[i] * gain", wide)
    before = tuple(code.load(f"tensor.states[{n}][i]", wide) for n in range(states))
    settings = settings._replace(lr=cast(float, code.number("rate")))
    weight, after = rule(code, weight, gradient, before, settings, code.number("step"))
    rounded = convert(code.context(storage), weight, storage)
    stores = [f"tensor.weight[i] = {write}({rounded.name});"]
    stores += [f"tensor.states[{n}][i] = {state.name};" for n, state in enumerate(after)]
    shares = [f"uniform[{n}] = {name};" for n, name in enumerate(code.shared)]
    loads = [
        f"const {C_TYPES[constant.dtype]} c{n} = constants.at[{n}];"
        for n, constant in enumerate(code.constants)
    ]
    constants = np.array(code.constants or [np.float64(0)], np.float64)
    macros = {
        "CONSTANTS": len(constants),
        "UNIFORMS": len(shares) or 1,
        "LOAD_CONSTANTS": "\n".join(loads),
        "PER_TENSOR": "\n".join([*code.uniform.lines, *shares]),
        "PER_ELEMENT": "\n".join([*code.lines, *stores]),
    }
    return CompiledRule(macros, as_struct(constants))
