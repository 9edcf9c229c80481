"""Joins recorded instructions, so that values are used while they are still in the cache.

Every step rounds as it did before, so no bit of any result changes.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from mindlayers._backends.native.bands import in_bands
from mindlayers._backends.native.formulas import Node
from mindlayers._backends.native.library import Declined
from mindlayers._backends.native.machine import FLOAT32
from mindlayers._backends.native.recorder import RESULT, Instruction
from mindlayers._backends.native.register import Fresh, Register, View

_PRODUCTS = "matmul", "integer_matmul", "convolve", "convolve_input_gradient"
_NORMS = "channel_norm", "fixed_norm"  # these only clamp
_NOTHING = Instruction("", [])
_ADDEND = 4  # its place among a product's arrays
_NO_LIMITS = [-math.inf, math.inf]

# It is given an instruction, the map that alone reads its result, and the array that the map reads.
_Join = Callable[[Instruction, Instruction, Register], Instruction | None]


def fused(
    instructions: list[Instruction], needed: Collection[Register], is_exact: bool
) -> list[Instruction]:
    """Fuse the instructions. `needed` holds the arrays that are read outside them."""

    def into_product(product: Instruction, reader: Instruction, x: Register) -> Instruction | None:
        return _into_product(product, reader, x, is_exact)

    for join in into_product, _into_map, into_product:
        instructions = _joined(instructions, needed, join)
    return instructions if is_exact else in_bands(instructions, needed)


def _joined(
    instructions: list[Instruction], needed: Collection[Register], join: _Join
) -> list[Instruction]:
    """A joined instruction runs where its last member did, as that may read later values."""
    mentions = Counter(root for i in instructions for root in {x.root for x in i.registers})
    mentions.update(x.root for x in needed)
    done: list[Instruction | None] = []
    writers: dict[Register, int] = {}  # the place in `done` of the first to mention each root
    changed_at: dict[Register, int] = {}
    for current in instructions:
        for x in current.formula.arrays() if current.name == "map" and current.formula else ():
            writer = done[place] if (place := writers.get(x.root, -1)) >= 0 else None
            if writer is None or mentions[x.root] != 2 or writer.registers[0] is not x.root:
                continue
            read = {y.root for y in writer.registers}
            is_only_view = sum(y.root is x.root for y in current.registers) == 1
            if (
                current.name != "map"
                or not is_only_view
                or any(changed_at.get(y, -1) >= place for y in read)
            ):
                continue
            shared, result = read & {y.root for y in current.registers}, current.registers[0]
            if (joined := join(writer, current, x)) is not None:
                mentions.subtract(shared)
                if result.root is not result:  # it is now a view of the product's result
                    mentions[result.root] = mentions[result]
                if writer.name in _NORMS:  # its statistics may be read before the clamp
                    done[place], current = joined, _NOTHING
                else:
                    done[place], current = None, joined
                    writers.pop(x.root)
        if current.changes is not None:
            changed_at[current.changes] = len(done)
        for y in current.registers:
            writers.setdefault(y.root, len(done))
        done.append(current)
    return [
        instruction
        for instruction in done
        if instruction is not None and instruction is not _NOTHING
    ]


def _into_map(writer: Instruction, reader: Instruction, x: Register) -> Instruction | None:
    y = reader.registers[0]
    if writer.name != "map" or set(x.views) - {"same"} or x.shape != y.shape:
        return None
    assert reader.formula is not None
    formula = reader.formula.replaced({id(x): writer.formula})
    return Instruction("map", [y], formula=formula) if _fits(formula) else None


def _into_product(
    product: Instruction, reader: Instruction, x: Register, is_exact: bool
) -> Instruction | None:
    """A product may add one array, clamp, and then apply a formula of its result, in this order."""
    y, own, formula = reader.registers[0], x.root, reader.formula
    if (
        product.name not in _PRODUCTS + _NORMS
        or set(x.views) - {"same", "reshape"}
        or x.shape != y.shape
    ):
        return None
    assert formula is not None and type(y.origin) is Fresh
    is_row_major = "matmul" in product.name
    if not x.dtype == y.dtype == FLOAT32 or (not is_row_major and "reshape" in x.views):
        return None
    # The result takes over the product's layout, which has to be the one that NumPy would choose.
    follows = [z is x for z in y.origin.like]
    if is_exact and not (all(follows) or (is_row_major and any(follows))):
        return None
    joined = Instruction(
        product.name, [*product.arrays], product.integers, product.reals, product.formula
    )
    is_open = product.formula is None and product.reals[:2] == _NO_LIMITS
    others = [z for z in formula.arrays() if z is not x]
    if product.name in _NORMS and (not is_open or _limits(formula, x) is None):
        return None
    if others:
        is_sum = formula.step == "add" and all(type(z) is Register for z in formula.operands)
        if not is_sum or not is_open or product.arrays[_ADDEND] is not None:
            return None
        if (addend := _as_addend(others[0], x)) is None:
            return None
        joined.arrays[_ADDEND] = addend
    elif is_open and (limits := _limits(formula, x)) is not None:
        joined.reals = [*limits, *product.reals[2:]]
    else:
        joined.formula = formula.replaced({id(x): product.formula or RESULT})
        if not _fits(joined.formula):
            return None
    y.origin = View(x, "same")
    assert y.root is own
    return joined


def _as_addend(addend: Register, x: Register) -> Register | None:
    """The array in a shape that broadcasts to the product's own, of which `x` is a view."""
    shape = x.root.shape
    if addend.dtype != FLOAT32:
        return None
    if x.shape == shape or (addend.ndim == 1 and x.shape[-1:] == shape[-1:]):
        return addend
    return addend.reshape(shape) if addend.shape == x.shape else None


def _limits(formula: Node, x: Register) -> list[Any] | None:
    """The limits, if the formula only clamps `x`."""
    limits, inner = [*_NO_LIMITS], formula
    for place, step in (1, "minimum"), (0, "maximum"):
        if type(inner) is Node and inner.step == step and type(inner.operands[1]) is float:
            inner, limits[place] = inner.operands
    return limits if inner is x and not any(map(math.isnan, limits)) else None  # type: ignore[comparison-overlap]


def _fits(formula: Node) -> bool:
    try:
        formula.numbers(formula.arrays())
    except Declined:
        return False
    return True
