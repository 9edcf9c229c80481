"""Compiles a function that tells whether a trace holds for a call, and how large the call is."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from mindlayers._compile.source import Source, as_function
from mindlayers._dtypes import IN_MEMORY
from mindlayers._ir.dims import Dim, count, expression_of
from mindlayers._ir.guards import Condition
from mindlayers._ir.program import Program

# How large a call is: the elements of its largest value, the bytes of its largest activation, and
# the bytes of all its activations.
Extent: TypeAlias = tuple[int, int, int]

_UNKNOWN_COUNT = 1 << 10  # stands for the elements of a value whose shape depends on values


class Scope(NamedTuple):
    """The calls that a trace holds for."""

    sizes: Sequence[Any]  # for each size of a call, the number or the free size that it must be
    conditions: Sequence[Condition]

    @property
    def positions(self) -> dict[str, int]:
        """The first position of each free size among the sizes of a call."""
        free = [(str(size), place) for place, size in enumerate(self.sizes) if type(size) is Dim]
        return dict(reversed(free))


def compile_admission(scope: Scope, program: Program | None) -> Callable[..., Extent | None]:
    """Build a function that gives a call's extent from its sizes, or None if it is out of scope."""
    source = Source()
    source.axes = {name: f"a{place}" for name, place in scope.positions.items()}
    for place, size in enumerate(scope.sizes):
        wanted = source.axes[str(size)] if type(size) is Dim else source.refer(size)
        if wanted != f"a{place}":
            source.lines.append(f"if a{place} != {wanted}: return None")
    for size, relation in scope.conditions:
        source.lines.append(f"if not {source.size(size.expression)} {relation} 0: return None")
    source.lines.append(f"return {'0, 0, 0' if program is None else _extent(source, program)}")
    parameters = [f"a{place}" for place in range(len(scope.sizes))]
    return as_function(source.compile(parameters), source.objects)


def _extent(source: Source, program: Program) -> str:
    counts: dict[str, str] = {}  # code for the number of elements, by the text of a shape
    item_sizes: dict[str, list[int]] = {}  # of the activations, by that code
    for value in program.values:
        shape, dtype = value.spec.shape, value.spec.dtype
        if (key := repr(shape)) not in counts:
            counts[key] = source.size(
                _UNKNOWN_COUNT if shape is None else expression_of(count(shape))
            )
        if value.index >= len(program.inputs) and dtype in IN_MEMORY:
            item_sizes.setdefault(counts[key], []).append(IN_MEMORY[dtype].itemsize)
    elements = source.call(max, "0", "0", *dict.fromkeys(counts.values()))
    largest = source.call(max, "0", "0", *(f"{n} * {max(s)}" for n, s in item_sizes.items()))
    total = source.call(sum, f"[{', '.join(f'{n} * {sum(s)}' for n, s in item_sizes.items())}]")
    return f"{elements}, {largest}, {total}"
