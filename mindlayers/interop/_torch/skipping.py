"""LayerDrop: a branch on one random number, which skips the next module in training.

The code is followed as if nothing were skipped, and the module's result is then replaced by its
input where the draw says so. The checks make PyTorch take the other branch too.
"""

from typing import Any

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers.interop._torch.example import READS_VALUES, Unsupported

# For each comparison of a draw with a chance, the answer under which the module runs.
_KEEPS = {"lt": False, "le": False, "gt": True, "ge": True}


class Skips:
    def __init__(self, allowed: bool) -> None:
        self.allowed, self.count = allowed, 0
        self.draws: set[int] = set()  # the ids of the results of `torch.rand([])`
        self._answers: dict[int, bool] = {}  # by the id of a comparison's result
        self._asked: set[int] = set()
        self._pending: Tensor | None = None  # true where the next module is skipped

    def answer_for(self, name: str, args: Any) -> bool | None:
        """The usual answer, if this call compares a draw with a chance."""
        is_toss = name in _KEEPS and id(args[0]) in self.draws and len(args) == 2
        return _KEEPS[name] if is_toss and type(args[1]) in (int, float) else None

    def note_toss(self, result: Any, answer: bool) -> None:
        self._answers[id(result)] = answer

    def decide(self, result: Any, value: Tensor) -> bool:
        """Answer `if result`."""
        if not self.allowed or id(result) not in self._answers:
            raise Unsupported(READS_VALUES)
        answer = self._answers[id(result)]
        if id(result) not in self._asked:
            self.require_settled()
            self._asked.add(id(result))
            self._pending, self.count = ops.logical_not(value) if answer else value, self.count + 1
        return answer

    def take(self) -> Tensor | None:
        pending, self._pending = self._pending, None
        return pending

    def require_settled(self) -> None:
        if self.take() is not None:
            raise Unsupported(READS_VALUES)
