"""Holding back Ctrl-C and SIGTERM until a step has ended."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from typing import Any, Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class HeldSignals:
    """Notes the first signal in `received`. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._earlier: dict[int, Any] = {}
        self._interrupted = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        self.received = self.received or number
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True

    def deliver(self) -> None:
        """After the block, let the signal do what it would have done."""
        if not self.received:
            return
        handler = self._earlier.get(self.received)
        if callable(handler):
            handler(self.received, None)
        elif self.received == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            # The shell's status for this signal, but with files flushed and `finally` blocks run.
            raise SystemExit(128 + self.received)


def uninterrupted(work: Callable[..., None], *arguments: Any) -> None:
    """Run `work` to its end before a Ctrl-C takes effect. A second Ctrl-C acts at once."""
    # `signal` wraps these functions to look each handler up in an enum, which takes far longer
    # than they do, and this runs at every step.
    earlier = _signal.getsignal(_signal.SIGINT)
    if not callable(earlier) or threading.get_ident() != threading.main_thread().ident:
        return work(*arguments)
    holding, held = True, False

    def hold(number: int, frame: Any) -> None:
        nonlocal held
        held = holding and not held
        if not held:
            earlier(number, frame)

    try:
        _signal.signal(_signal.SIGINT, hold)
        work(*arguments)
    finally:
        holding = False
        _signal.signal(_signal.SIGINT, earlier)
        if held:
            earlier(_signal.SIGINT, None)
