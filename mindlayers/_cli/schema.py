"""`mindlayers schema`: the JSON Schema of model files."""

import argparse

from mindlayers._cli._output import say_json
from mindlayers._persistence.schema import json_schema

EXAMPLE = "mindlayers schema > mindlayers.schema.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="the schema is JSON either way")


def run(arguments: argparse.Namespace) -> int:
    say_json(json_schema())
    return 0
