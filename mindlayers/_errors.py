"""Every error and warning that mindlayers raises."""

from typing import Any


class MindLayersError(Exception):
    """The base of every error raised for a bad file, setting, shape or device."""

    # Filled in as the error passes up through the layers that were running.
    _op: str | None = None
    _layer: str | None = None
    _outermost_id = 0
    _layer_path: tuple[str, ...] = ()

    def _passed_through(self, layer: Any) -> None:
        """Name the layer that the error comes from, or extend its path by a layer around that."""
        if self._layer is None:
            self._layer = layer._describe()
        else:
            keys = (key for key, part in layer._members.items() if id(part) == self._outermost_id)
            key = next(keys, None)
            self._layer_path = self._layer_path if key is None else (key, *self._layer_path)
        self._outermost_id = id(layer)

    def __str__(self) -> str:
        message = super().__str__()
        if self._op is not None and self._op != (self._layer or "").partition(" ")[0].lower():
            message = f"{self._op}: {message}"
        if self._layer is None or (not self._layer_path and message.startswith(f"{self._layer} ")):
            return message
        place = f" at {'.'.join(self._layer_path)!r}" if self._layer_path else ""
        return f"{self._layer}{place}: {message}"


class SettingError(MindLayersError, ValueError):
    """A setting or argument has a wrong type or value."""


class InputError(MindLayersError, ValueError):
    """An array has a wrong shape or dtype, or holds an index or label out of range."""


class FormatError(MindLayersError, ValueError):
    """A file cannot be read, or a model cannot be written, in the format asked for."""


class IntegrityError(FormatError):
    """A file's content does not match its checksums."""


class MissingTypesError(FormatError):
    """The file seems valid, but this process has not defined its custom layers."""


class DeviceError(MindLayersError, RuntimeError):
    """The device that was asked for does not work."""


class FreedError(MindLayersError, RuntimeError):
    """A layer or parameter was used after its last reference was freed."""


class TraceError(MindLayersError, RuntimeError):
    """Code asked a symbolic tensor for something that only a real one has."""


class MindLayersWarning(UserWarning):
    """The category of every warning that mindlayers gives."""


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def with_article(noun: str) -> str:
    return f"an {noun}" if noun[:1].lower() in "aeio" else f"a {noun}"


def brief_error(error: BaseException) -> str:
    """The error's type and the first line of its message, fit to be printed."""
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalnum, line))]
    lines.sort(key=lambda line: "warning:" in line)  # a compiler's warnings precede its error
    return printable(": ".join([type(error).__name__, *lines[:1]])[:200])
