"""The command line's frame: parsing, one-line errors and exit statuses.

A subcommand is a module beside this one with `EXAMPLE`, `add_arguments(parser)` and
`run(arguments) -> int`. Only the one that is asked for is imported.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from mindlayers._cli import user_code
from mindlayers._errors import MindLayersError, MissingTypesError, printable
from mindlayers._version import __version__

COMMANDS = {
    "demo": "train a small network, save it, and load it in a new process",
    "info": "show the device in use, and why it was chosen",
    "inspect": "show a model file's structure, sizes and precision",
    "verify": "check a model file's checksums and replay its examples",
    "diff": "show how two model files differ",
    "seal": "write new checksums after a deliberate edit",
    "convert": "turn another format into a model file, or change its encoding",
    "predict": "run a model on tables, texts, arrays or pictures",
    "generate": "continue a text, answer a message, translate or transcribe",
    "schema": "print the JSON Schema of model files",
}
_BUILD_A_MODEL = "inspect", "verify", "diff", "seal", "convert", "predict", "generate"
BAD_INPUT = 2
INTERRUPTED = 130
BROKEN_PIPE = 141


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mindlayers",
        description="Neural networks that save as JSON and run on a CPU or an NVIDIA GPU.",
        epilog="example: mindlayers inspect model.json",
    )
    parser.add_argument("--version", action="version", version=f"mindlayers {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}."
        )
        if name == chosen:
            module = importlib.import_module(f"mindlayers._cli.{name}")
            command.formatter_class = argparse.RawDescriptionHelpFormatter
            command.epilog = f"example:\n  {module.EXAMPLE}"
            command.set_defaults(run=module.run)
            module.add_arguments(command)
            if name in _BUILD_A_MODEL:
                user_code.add_import_option(command)
    return parser


def _say(kind: str, message: object) -> None:
    lines = map(printable, str(message).split("\n"))
    print(f"mindlayers: {kind}: " + "\n".join(lines), file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", message)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words:
        _parser(None).print_help(sys.stderr)
        raise SystemExit(BAD_INPUT)
    arguments = _parser(words[0]).parse_args(words)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            user_code.import_modules(getattr(arguments, "modules", ()))
            status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Or Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except OSError as error:
        named = error.filename is not None and not isinstance(error, MindLayersError)
        _say("error", f"{error.filename}: {error.strerror}" if named else error)
    except MissingTypesError as error:
        _say("error", f"{error}. Here, {user_code.ADVICE}")
    except (MindLayersError, MemoryError) as error:
        _say("error", str(error) or "out of memory")
    except KeyboardInterrupt:
        return INTERRUPTED
    return BAD_INPUT
