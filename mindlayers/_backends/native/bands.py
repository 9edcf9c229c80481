"""Joins a depthwise convolution with its neighbours, to run them all on one band of rows at a time.

Such layers do little arithmetic on much memory, so their results are best kept in the cache.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any

from mindlayers._backends.native.recorder import Instruction
from mindlayers._backends.native.register import Register

_FEW_CHANNELS = 16  # with fewer, no convolution takes Winograd's method, which bands would change


def in_bands(instructions: list[Instruction], needed: Collection[Register]) -> list[Instruction]:
    mentions = Counter(x.root for instruction in instructions for x in instruction.registers)
    mentions.update(x.root for x in needed)

    def feeds(first: Instruction, second: Instruction) -> bool:
        if not (_suits_bands(first) and _suits_bands(second)):
            return False
        y, x = first.registers[0], second.registers[1]
        return (
            x.root is y
            and mentions[y] == 2
            and set(x.views) <= {"same"}
            and first.arrays[4] is None
        )

    chains: list[list[Instruction]] = []
    for instruction in instructions:
        chain = chains[-1] if chains else []
        # A chain is a depthwise convolution, with at most one other on each side of it.
        has_room = chain and _is_depthwise(chain[-1]) != _is_depthwise(instruction)
        if (
            has_room
            and (len(chain) == 1 or _is_depthwise(chain[-1]))
            and feeds(chain[-1], instruction)
        ):
            chain.append(instruction)
        else:
            chains.append([instruction])
    return [chain[0] if len(chain) == 1 else _joined(chain) for chain in chains]


def _is_depthwise(instruction: Instruction) -> bool:
    return (
        instruction.name == "convolve"
        and instruction.integers[-1] > 1
        and instruction.registers[2].shape[1] == 1
    )


def _suits_bands(instruction: Instruction) -> bool:
    if instruction.name != "convolve" or instruction.registers[0].ndim != 4:
        return False
    _, inputs, *kernel = instruction.registers[2].shape
    return type(inputs) is int and (inputs < _FEW_CHANNELS or kernel == [1, 1])


def _joined(chain: list[Instruction]) -> Instruction:
    """One instruction for the whole chain. bands.h describes its operands."""
    arrays = [chain[-1].arrays[0], chain[0].arrays[1]]
    integers: list[Any] = []
    reals: list[Any] = []
    for stage in chain:
        own_arrays, own_integers, own_reals = stage.operands()
        arrays += own_arrays[2:]
        integers += [
            *stage.registers[0].shape[1:],
            len(own_integers),
            len(own_reals),
            *own_integers,
        ]
        reals += own_reals
    return Instruction("convolve_in_bands", arrays, integers, reals)
