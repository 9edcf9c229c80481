"""Write docs/reference.md from the signatures and docstrings of the layers and ops.

python -m scripts.reference
"""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mindlayers as ml
from mindlayers._module.fields import ParameterRule

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
INTRODUCTION = """# Reference of layers and ops

Generated from the code by `python -m scripts.reference`. Every layer also takes `name=` and
`precision=`, and its weights and parts by keyword. `help()` on any name gives its full description.
"""


def call_of(function: Any, hidden: tuple[str, ...] = ()) -> str:
    """A signature without its annotations."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name not in hidden]
    text = str(inspect.Signature(plain, __validate_parameters__=False))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def _row(name: str, item: Any) -> str:
    purpose = " ".join((inspect.getdoc(item) or "").split("\n\n")[0].split())
    if inspect.isclass(item):
        built = [field for field in item._fields.values() if field.rule is not None]
        call = call_of(item, ("name", "precision", *(field.name for field in built)))
        weights = [f"`{field.name}`" for field in built if isinstance(field.rule, ParameterRule)]
        cells = [f"`{name}{call}`", purpose, ", ".join(weights)]
    else:
        cells = [f"`{name}{call_of(item)}`", purpose]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _sections(package: Any, headings: list[str]) -> Iterator[str]:
    for _, module, _ in pkgutil.iter_modules(package.__path__):
        members = vars(importlib.import_module(f"{package.__name__}.{module}"))
        family = [(name, members[name]) for name in members.get("__all__", ())]
        if not family:
            continue
        yield f"\n### {module.strip('_').replace('_', ' ').capitalize()}\n"
        yield "| " + " | ".join(headings) + " |\n|" + "---|" * len(headings)
        yield from (_row(name, item) for name, item in family)


def page() -> str:
    layers = _sections(ml.layers, ["Layer", "Computes", "Weights"])
    ops = _sections(ml.ops, ["Function", "Gives"])
    return "\n".join(
        [INTRODUCTION, "## `mindlayers.layers`", *layers, "\n## `mindlayers.ops`", *ops, ""]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
