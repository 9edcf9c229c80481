"""The options of both commands. Plain `inspect` imports this, so it imports next to nothing."""

import argparse

from mindlayers._errors import SettingError

GivenShape = tuple[int | str, ...]


def add_page_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="PAGE", help="also write a self-contained web page")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="SIZES",
        help="an input's shape for the page, such as batch,3,224,224; once for each input",
    )


def given_shapes(arguments: argparse.Namespace) -> list[GivenShape]:
    if arguments.shape and arguments.html is None:
        raise SettingError("expected --html with --shape, which only the page uses")
    return list(map(_shape, arguments.shape))


def _shape(text: str) -> GivenShape:
    words = [word.strip() for word in text.strip("()[] ").rstrip(",").split(",")]
    if not all(word.isidentifier() or (word.isdecimal() and len(word) < 19) for word in words):
        raise SettingError(
            f"--shape: expected sizes or names, such as batch,3,224,224, found {text!r}"
        )
    return tuple(int(word) if word.isdecimal() else word for word in words)
