"""Errors that say which file, and where in it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from mindlayers._errors import FormatError, IntegrityError, MindLayersError, printable

AFTER_AN_EDIT = (
    "If it was edited on purpose, run `mindlayers seal` on it or load it with verify=False"
)
AFTER_NEW_WEIGHTS = (
    "Fetch the file again. If a program changed it on purpose, run `mindlayers seal "
    "--accept-weights` on it or load it with verify=False"
)


class FileError(FormatError, OSError):
    """The operating system refused to read or write a file. It is also an `OSError`."""

    def __str__(self) -> str:
        return str(self.args[0])


class MissingFileError(FileError, FileNotFoundError):
    pass


class ForeignFileError(FormatError):
    """The file is not a damaged model. It is of another kind, or has a newer format version."""


def located(place: str, error: MindLayersError) -> FormatError:
    """The same error, with `place` in front of its message."""
    place = printable(place)
    if isinstance(error, FormatError) and error._layer is None:
        error.args = (f"{place}: {error.args[0]}", *error.args[1:])
        return error
    return FormatError(f"{place}: {error}")


@contextmanager
def naming_file(name: str, action: str) -> Iterator[None]:
    """Put the file's name in every `FormatError`, and turn an `OSError` into one."""
    try:
        yield
    except FormatError as error:
        if "_file" not in vars(error):  # with two files open, the inner one is meant
            vars(error)["_file"] = name
            located(name, error)
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        wrong_mode = isinstance(error, io.UnsupportedOperation)
        cause = "it was not opened for that" if wrong_mode else error.strerror or error
        failure = kind(f"{printable(name)}: cannot be {action}: {cause}")
        vars(failure)["_file"] = name
        failure.errno = error.errno
        raise failure from error


def damaged(tensor: str, how: str) -> IntegrityError:
    return IntegrityError(f"tensor {tensor!r} is damaged: {how}")
