"""Timing in interleaved rounds, so that a drifting machine slows every contestant alike."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Race:
    """Seconds for one call, by contestant and round."""

    seconds: dict[str, list[float]]

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def ratio(self, ours: str, peer: str) -> float:
        """The median of each round's own ratio."""
        return statistics.median(a / b for a, b in zip(self.seconds[ours], self.seconds[peer]))


def race(
    contestants: Mapping[str, Callable[[], object]],
    rounds: int = 7,
    calls: int = 1,
    pause: float = 0.0,
) -> Race:
    """Warm each contestant up, then time `calls` calls of each, `rounds` times over.

    `pause` lets the last contestant's worker threads stop spinning before the next one starts.
    """
    for run in contestants.values():
        run()
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    gc.collect()
    for number in range(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            time.sleep(pause)
            start = time.perf_counter()
            for _ in range(calls):
                contestants[name]()
            seconds[name].append((time.perf_counter() - start) / calls)
    return Race(seconds)


def against(ratio: float, target: float | None) -> str:
    """A measured ratio beside the most that it should be."""
    if target is None:
        return f"{ratio:.2f}"
    return f"{ratio:.2f} ({'target' if ratio <= target else 'MISSES'} {target:g})"


def duration(seconds: float) -> str:
    if seconds < 0.9995e-3:  # anything more rounds to 1 ms
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, each row as soon as it is measured."""
    print("| " + " | ".join(headings) + " |\n|" + "---|" * len(headings), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
