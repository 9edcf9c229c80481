"""Checks every override of a back end, for `mindlayers info --check`."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from mindlayers._backends.base import Backend
from mindlayers._backends.checks.cases import CASES
from mindlayers._backends.checks.comparison import Declined, mismatch
from mindlayers._backends.checks.values import Values
from mindlayers._dtypes import FLOATS
from mindlayers._errors import brief_error


class Finding(NamedTuple):
    """What one override did in all its cases. It is "unchecked" if it has none or took none."""

    kernel: str
    verdict: Literal["ok", "wrong", "unchecked"]
    cases: int
    problems: list[str]


def check_overrides(
    backend: Backend, tf32: bool = False, precisions: Sequence[str] = FLOATS
) -> Iterator[Finding]:
    for name in sorted(backend.contexts["float32", False].overrides):
        with backend.under_check():
            finding = _check(backend, name, tf32, precisions)
        yield finding


def _check(backend: Backend, name: str, tf32: bool, precisions: Sequence[str]) -> Finding:
    taken, problems = 0, []
    for precision in precisions if name in CASES else ():
        for number, case in enumerate(CASES[name].make(Values(precision))):
            k = backend.contexts[precision, number % 2 == 1]
            try:
                problem = mismatch(k, k.overrides[name], CASES[name], case, tf32)
            except Declined:
                continue
            except Exception as error:
                backend.raise_if_out_of_memory(error)
                problem = brief_error(error)
            taken += 1
            if problem is not None:
                problems.append(f"{precision}, case {number}: {problem}")
    return Finding(name, "wrong" if problems else "ok" if taken else "unchecked", taken, problems)
