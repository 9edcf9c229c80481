"""Turns recorded instructions into the words that the engine runs, and calls it.

machine.c describes the words. They hold no address and no free size, so one routine serves every
shape, and any number of threads at once.
"""

import ctypes
import struct
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from mindlayers._backends.native.library import (
    DECLINED,
    DONE_IN_OTHER_ORDER,
    MOST_AXES,
    PAUSED,
    Library,
    failure,
    type_code,
)
from mindlayers._backends.native.recorder import Instruction
from mindlayers._backends.native.register import Fresh, Outside, Register, View
from mindlayers._dtypes import Array
from mindlayers._host.threads import available_threads
from mindlayers._ir.dims import Dim

_NO_EXPORT, _LAYOUT_ONLY, _MAY_TAKE_OVER = -1, -2, -3
_ELEMENTWISE = (
    "map",
    "fixed_norm",
    "channel_norm_backward",
)  # each reads a value before it writes it
_STORE_WORDS = 16  # memory.c has the same number
_COUNTS = 6  # the words before the first instruction

# It takes the inputs, new row-major arrays for the outputs and the free sizes, and gives outputs.
Call = Callable[[Sequence[Array], Sequence[Array], Sequence[int]], Sequence[Array]]


def new_store(library: Library) -> Array:
    """Where the kernels keep one weight in their own layouts, for as long as this array lives."""
    memory = (ctypes.c_int64 * _STORE_WORDS)()
    store = np.frombuffer(memoryview(memory), np.int64)
    weakref.finalize(store, library.release_prepared, memory).atexit = False
    return store


class Routine:
    """A stretch of instructions. Its `outputs` are roots that it makes.

    Those in `row_major` are given in that order. The others keep the order that they have.
    """

    def __init__(
        self,
        library: Library,
        instructions: list[Instruction],
        outputs: list[Register],
        row_major: Collection[Register],
    ) -> None:
        writer = _Writer(library, instructions, outputs, row_major)
        self.inputs, self.constants = writer.inputs, writer.constants  # their sources
        self.sizes, self._forms = list(writer.sizes.values()), [form for _, form in writer.sizes]
        self.names = [instruction.name for instruction in instructions]
        self._library, self._code, self._outputs = library, writer.finish(), len(outputs)

    def with_constants(self, constants: Sequence[Array]) -> Call:
        addresses = struct.pack(f"{len(constants)}q", *map(id, constants))
        given = 2 + len(self.inputs) + self._outputs + len(self.sizes)
        new_request, code = (ctypes.c_int64 * (given + MOST_AXES * self._outputs + 1)), self._code
        # Python 3.11 never reuses a tuple of exactly 20 items, so one word more is packed then.
        spare = [0] * (given + 1 == 20)
        forms = f"{given - 1 - len(self.sizes)}q{''.join(self._forms)}{len(spare)}q"
        fill, run, abandon = (
            struct.Struct(forms).pack_into,
            self._library.run,
            self._library.abandon,
        )

        def call(
            inputs: Sequence[Array],
            outputs: Sequence[Array],
            sizes: Sequence[int],
            _kept_alive: Sequence[Array] = constants,
        ) -> Sequence[Array]:
            request = new_request()
            try:
                fill(
                    request,
                    8,
                    available_threads(),
                    *map(id, inputs),
                    *map(id, outputs),
                    *sizes,
                    *spare,
                )
                while (status := run(code, addresses, request)) == PAUSED:
                    pass
            except struct.error:  # a number that no word can hold
                status = DECLINED
            except BaseException:
                abandon(request)
                raise
            if not status:
                return outputs
            if status != DONE_IN_OTHER_ORDER:
                raise failure(status)
            starts = range(given, len(request) - 1, MOST_AXES)
            return [_with_strides(y, request[s : s + y.ndim]) for y, s in zip(outputs, starts)]

        return call


def _with_strides(y: Array, strides: list[int]) -> Array:
    if not y.size or tuple(strides) == y.strides:
        return y
    return np.ndarray(y.shape, y.dtype, y, 0, strides)


class _Writer:
    """Loads, allocates or views each array just before the first instruction that needs it."""

    def __init__(
        self,
        library: Library,
        instructions: list[Instruction],
        outputs: list[Register],
        row_major: Collection[Register],
    ) -> None:
        self.inputs: list[Any] = []
        self.constants: list[Any] = []
        self.sizes: dict[tuple[str, str], Dim] = {}  # by their text, and how they are packed
        self._codes, self._outputs = library.codes, {y: n for n, y in enumerate(outputs)}
        self._row_major = row_major
        self._has_values = {x.root for i in instructions for x in i.registers}
        self._numbers: dict[Register, int] = {}
        self._overwriters: list[int] = []  # the rows that allocate an elementwise result
        self._rows: list[tuple[list[int], list[int]]] = []  # each one's words and registers
        for instruction in instructions:
            self._add_kernel(instruction)
        for y, place in self._outputs.items():
            self._add("export", [self._number(y)], (place, y not in row_major))

    def _add_kernel(self, instruction: Instruction) -> None:
        arrays, integers, reals = instruction.operands()
        # The result comes last, so that every view of what it might overwrite exists by then.
        registers = [-1 if x is None else self._number(x) for x in reversed(arrays)][::-1]
        words, used = self._rows[-1]
        is_just_made = words[0] == self._codes["allocate"] and used[0] == registers[0]
        if instruction.name in _ELEMENTWISE and is_just_made and len(used) > 1:
            self._overwriters.append(len(self._rows) - 1)
        self._add(instruction.name, registers, integers, reals)

    def _number(self, x: Register) -> int:
        if x in self._numbers:
            return self._numbers[x]
        origin = x.origin
        if type(origin) is View and origin.kind == "same":
            return self._number(origin.parent)
        if type(origin) is View:
            name, read, integers = origin.kind, [origin.parent], origin.numbers
        elif type(origin) is Outside:
            listed = self.constants if origin.is_constant else self.inputs
            name, read, integers = "load", [], (origin.is_constant, len(listed))
            listed.append(origin.source)
        else:
            assert type(origin) is Fresh
            name, read, integers = "allocate", list(origin.like), self._allocation(x, origin)
        registers = list(map(self._number, read))
        self._numbers[x] = number = len(self._numbers)
        self._add(name, [number, *registers], integers)
        return number

    def _allocation(self, x: Register, origin: Fresh) -> tuple[Any, ...]:
        """A value that fusion has removed still gives its layout to those that follow it."""
        place = self._outputs.get(x, _NO_EXPORT) if x in self._has_values else _LAYOUT_ONLY
        if origin.order and x in self._row_major:
            place = _NO_EXPORT
        packed = sum(axis << 4 * n for n, axis in enumerate(reversed(origin.order)))
        return type_code(x.dtype), place, packed if origin.order else -1, *x.shape

    def _add(
        self,
        name: str,
        registers: list[int],
        integers: Sequence[Any] = (),
        reals: Sequence[Any] = (),
    ) -> None:
        words = [self._codes[name], len(registers), len(integers), len(reals), *registers]
        for n in integers:
            words += self._size(n, "q") if type(n) is Dim else (0, int(n))
        for n in reals:
            words += self._size(n, "d") if type(n) is Dim else (0, _bits_of(n))
        self._rows.append((words, registers))

    def _size(self, size: Dim, form: str) -> tuple[int, int]:
        self.sizes.setdefault((str(size), form), size)
        return 1, list(self.sizes).index((str(size), form))

    def finish(self) -> bytes:
        """The words, in which each register is dropped after its last use."""
        last_use = {r: place for place, (_, used) in enumerate(self._rows) for r in used}
        for place in self._overwriters:
            row, used = self._rows[place]
            export = 4 + len(used) + 3  # the word that holds its second integer
            if row[export] == _NO_EXPORT and last_use[used[1]] <= place + 1:
                row[export] = _MAY_TAKE_OVER
        for x, number in self._numbers.items():
            if (
                x.root in self._outputs or type(x.root.origin) is Outside
            ) and "reshape" not in x.views:
                del last_use[number]  # it holds none of the engine's memory
        last_use.pop(-1, None)
        words: list[int] = []
        for place, (row, used) in enumerate(self._rows):
            words += row
            if dead := [r for r in dict.fromkeys(used) if last_use.get(r) == place]:
                words += [self._codes["drop"], len(dead), 0, 0, *dead]
        counted = self._numbers, self.constants, self.inputs, self._outputs, self.sizes
        return struct.pack(
            f"{_COUNTS + len(words)}q", _COUNTS + len(words), *map(len, counted), *words
        )


def _bits_of(real: float) -> int:
    return int(struct.unpack("q", struct.pack("d", real))[0])
