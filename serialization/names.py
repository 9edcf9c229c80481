"""Unique names for the records of one table."""

from collections.abc import Iterable

_LONGEST = 200
_RESERVED = ("__metadata__",)  # by safetensors


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys((*_RESERVED, *taken), 1)

    def take(self, wanted: str) -> str:
        """`wanted`, or else "wanted#2", "wanted#3" and so on."""
        name = wanted = wanted[-_LONGEST:]
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self._uses[name] = 1
        return name
