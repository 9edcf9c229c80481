"""The `--import` option, which is the only way that a command runs the user's own code.

A model file names the types of its layers, and never says what to import.
"""

import argparse
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from pathlib import Path

from mindlayers._errors import SettingError

ADVICE = "pass --import with the module or the .py file that defines them"


def add_import_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="run this module or .py file first, to define your own layers; may be repeated",
    )


def import_modules(modules: Sequence[str]) -> None:
    """Import each module by name or by path. What it prints goes to standard error."""
    for module in modules:
        is_path = module.endswith(".py") or os.sep in module or "/" in module
        if is_path and not os.path.exists(module):
            raise SettingError(f"--import {module}: there is no such file")
        try:
            with redirect_stdout(sys.stderr):
                (_import_path if is_path else _import_name)(module)
        except (Exception, SystemExit) as error:
            raise SettingError(f"--import {module}: {_describe(error)}") from None


def _import_name(name: str) -> None:
    _search_first(Path.cwd())  # as `python -m` does
    importlib.import_module(name)


def _import_path(given: str) -> None:
    """Import a file or a package under its usual name, so that it can import its neighbours."""
    path = Path(os.path.abspath(given))
    path = path / "__init__.py" if path.is_dir() else path
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, names = root.parent, [root.name, *names]
    _search_first(root)
    name = ".".join(names)
    found = None if "." in path.stem else importlib.util.find_spec(name)
    if found and found.origin and Path(found.origin).resolve() == path.resolve():
        importlib.import_module(name)
        return
    # Its name is taken by another module, or is none that `import` could find.
    loader = SourceFileLoader(f"{path.stem.replace('.', '_')}_{len(sys.modules)}", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    sys.modules[loader.name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path[:1]:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _describe(error: BaseException) -> str:
    """The error, with the last line of the user's code that led to it."""
    ours = str(Path(__file__).parents[1]), os.path.dirname(importlib.__file__), "<"
    frames = traceback.extract_tb(error.__traceback__)
    places = [
        f" ({f.filename}, line {f.lineno})" for f in frames if not f.filename.startswith(ours)
    ]
    return f"{type(error).__name__}: {error}{''.join(places[-1:])}"
