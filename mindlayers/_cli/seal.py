"""`mindlayers seal`: new checksums for a file that was edited on purpose."""

import argparse

from mindlayers._cli._output import say
from mindlayers._persistence.rewriting import seal

EXAMPLE = "mindlayers seal model.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="rewritten in place, in the same encoding")


def run(arguments: argparse.Namespace) -> int:
    caveat = "" if seal(arguments.file) else ", without checking its layers: some are custom"
    say(f"Sealed {arguments.file}{caveat}")
    return 0
