"""Stops collecting the ops of a user's `forward` for a while, where that has led to no plan.

Collecting costs a little. It is wasted on a `forward` that reads values or does almost nothing.
"""

_FAILURES_BEFORE_A_PAUSE = 2  # a first call often does more than later ones, such as fill a cache
_CALLS_IN_A_PAUSE = 31


class Backoff:
    """Counts the calls that found no plan, and decides when to pause.

    Threads may race on the counts, which only changes when a pause starts or ends.
    """

    def __init__(self) -> None:
        self._failures = self._calls_left = 0
        self._most_elements = 0  # in the inputs of a call that had no plan
        self.is_trifling = False  # whether all such calls were too small to start BLAS threads

    def skips(self, elements: int) -> bool:
        """Whether to skip collecting for this call. One larger than all failed calls is tried."""
        if self._calls_left <= 0 or elements > self._most_elements:
            return False
        self._calls_left -= 1
        return True

    def note(self, elements: int, had_plan: bool, is_trifling: bool) -> None:
        if had_plan:
            self._failures = self._calls_left = self._most_elements = 0
            return
        self.is_trifling = is_trifling and (self.is_trifling or not self._failures)
        self._failures += 1
        self._most_elements = max(self._most_elements, elements)
        if self._failures >= _FAILURES_BEFORE_A_PAUSE:
            self._calls_left = _CALLS_IN_A_PAUSE
