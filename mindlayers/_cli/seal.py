"""`mindlayers seal`: new checksums for a file that was edited on purpose."""

import argparse

from mindlayers._cli._output import say
from mindlayers._cli.user_code import ADVICE
from mindlayers._persistence.rewriting import seal

EXAMPLE = "mindlayers seal model.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="rewritten in place, in the same encoding")
    parser.add_argument(
        "--accept-weights",
        action="store_true",
        help="also accept changes to weights in base64 or a sidecar, which look like damage",
    )


def run(arguments: argparse.Namespace) -> int:
    checked = seal(arguments.file, arguments.accept_weights)
    caveat = "" if checked else f", without checking its layers: some are custom; {ADVICE}"
    say(f"Sealed {arguments.file}{caveat}")
    return 0
