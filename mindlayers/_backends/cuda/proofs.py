"""Checks each variant of a kernel against the reference on this card, before its first real use.

Each override runs inside a `Guard`. Before the override queues a kernel it calls `require`, which
interrupts it if that variant is new. The guard then runs the override's cases, in the types of the
interrupted call. If they agree it makes the call again, and otherwise it takes the portable route.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends.checks.comparison import Declined, mismatch
from mindlayers._backends.checks.values import Arguments, Rounded, Values
from mindlayers._backends.cuda import verdicts
from mindlayers._dtypes import FLOATS
from mindlayers._errors import brief_error
from mindlayers.compat.kernel import Context


class Variant(NamedTuple):
    """One compiled form of a kernel."""

    kernel: str
    constants: tuple[tuple[str, Any], ...]
    describe: Callable[["Variant"], str]  # gives its source, or whatever else defines it


class _Untrusted(Exception):
    """Interrupts an override before it queues the variant that is the argument."""


class _PerThread(threading.local):
    judge: "Guard | _Trial | None" = None  # decides on the variants of the running override
    is_checking = False


_thread = _PerThread()


def require(variant: Variant) -> None:
    """Interrupt the running override, unless this variant may run."""
    if _thread.judge is not None:
        _thread.judge.admit(variant)


def reject(variant: Variant, error: Exception) -> None:
    """Interrupt the running override, because a variant that once worked no longer compiles."""
    if type(_thread.judge) is Guard:
        _thread.judge.problems[variant] = brief_error(error)
        raise _Untrusted(variant)


def on_trial() -> Variant | None:
    """The variant that the running override is being tried for, if any."""
    return _thread.judge.wanted if type(_thread.judge) is _Trial else None


def is_checking() -> bool:
    return _thread.is_checking


@contextmanager
def unguarded() -> Iterator[None]:
    """Let every variant run in the block, whatever is known of it."""
    outer, _thread.is_checking = _thread.is_checking, True
    try:
        yield
    finally:
        _thread.is_checking = outer


class Guard:
    """Runs an override on one card, and checks each variant that it launches for the first time.

    If a check fails, `portable` takes the override's place, or the reference kernel if it is None.
    """

    def __init__(
        self,
        name: str,
        override: Callable[..., Any],
        portable: Callable[..., Any] | None,
        tf32: bool,
    ) -> None:
        self._name, self._override, self._portable, self._tf32 = name, override, portable, tf32
        self.problems: dict[Variant, str | None] = {}  # None for a variant that works

    def __call__(self, k: Context, *arguments: Any, **settings: Any) -> Any:
        while True:
            outer, _thread.judge = _thread.judge, None if _thread.is_checking else self
            try:
                return self._override(k, *arguments, **settings)
            except _Untrusted as interruption:
                (variant,) = interruption.args
            finally:
                _thread.judge = outer
            if (problem := self._problem_with(variant, k, arguments)) is not None:
                verdicts.name_once(self._name, problem)
                return NotImplemented if self._portable is None else self._portable(k, *arguments)

    def admit(self, variant: Variant) -> None:
        if self.problems.get(variant, "unknown") is not None:
            raise _Untrusted(variant)

    def _problem_with(self, variant: Variant, k: Context, like: Arguments) -> str | None:
        if variant not in self.problems:
            self.problems[variant] = verdicts.problem_with(
                self._text(variant), lambda: self._try(variant, k, like)
            )
        return self.problems[variant]

    def _text(self, variant: Variant) -> str:
        return f"{self._name} {variant.kernel}\n{variant.describe(variant)}"

    def _try(self, wanted: Variant, k: Context, like: Arguments) -> str | None:
        from mindlayers._backends.checks.cases import CASES

        cases, proven = CASES[self._name], set()
        for case in cases.make(Values(k.precision if k.precision in FLOATS else "float32", like)):
            outer, _thread.judge = _thread.judge, (trial := _Trial(wanted))
            try:
                problem = mismatch(k, self._override, cases, _in_types_of(like, case), self._tf32)
            except Declined:
                continue
            finally:
                _thread.judge = outer
            if wanted in trial.queued:
                if problem is not None:
                    return problem
                proven |= trial.queued
        if not proven:
            return "no case covers this variant"
        for variant in proven - {wanted, *self.problems}:  # these took part in the right answers
            verdicts.save(self._text(variant), None)
            self.problems[variant] = None
        return None


class _Trial:
    """One case of a variant's trial. It ends if it would compile another variant of that kernel."""

    def __init__(self, wanted: Variant) -> None:
        self.wanted = wanted
        self.queued: set[Variant] = set()

    def admit(self, variant: Variant) -> None:
        if variant.kernel == self.wanted.kernel and variant != self.wanted:
            raise Declined
        self.queued.add(variant)


@np.errstate(all="ignore")
def _in_types_of(call: Arguments, case: Arguments) -> Arguments:
    """Convert each array of the case to the type of the same argument in the real call."""

    def converted(array: Any, model: Any) -> Any:
        if not isinstance(array, np.ndarray) or not hasattr(model, "strides"):
            return array
        if model.dtype.kind == "b":
            return array > 0
        if model.dtype.kind in "iu" and array.dtype.kind == "f":
            array = np.nan_to_num(array).clip(-127, 127)
        return (array.clip(0) if model.dtype.kind == "u" else array).astype(model.dtype)

    if isinstance(case, Rounded):
        return case
    return (*map(converted, case, call), *case[len(call) :])
