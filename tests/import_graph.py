"""Which of the package's modules import which, read from the source without running it.

    python -m tests.import_graph [WORD ...]

lists the faults that `test_architecture.py` rejects, or only those that mention one of the words.
"""

import ast
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PACKAGE = "mindlayers"
FOLDERS_BESIDE_THE_PACKAGE = "compat", "serialization", "models"

# A part imports from earlier rows. Two parts of one row may depend on each other one way only.
ROWS = [
    ["_errors", "_dtypes", "_compact", "_table", "_tree", "_version"],
    ["_context"],
    ["_host"],
    ["serialization"],
    ["_ir"],
    ["compat", "compat.reference"],
    ["compat.tuned"],
    ["_backends"],
    ["_core"],
    ["ops", "init"],
    ["_module"],
    ["_compile", "_persistence"],
    ["_layer"],
    ["layers"],
    ["training", "interop", "testing", "_generation"],
    ["models", "sklearn"],
    ["__init__"],
    ["_cli"],
    ["__main__"],
]
ROW_OF = {part: number for number, row in enumerate(ROWS) for part in row}

# The one exception: `x + y` and `x.sum()` call ops, which are themselves written with tensors.
TENSOR_OPERATORS = "mindlayers._core.operators"
# `testing` checks a user's layer on one device against the other, so it has to tell them apart.
MAY_ASK_FOR_THE_DEVICE = "_backends", "testing"

Graph = dict[str, dict[str, str]]  # importer -> imported -> the file and line of the import


class Module(NamedTuple):
    name: str
    path: str
    nodes: list[ast.AST]

    @property
    def package(self) -> str:
        return self.name if self.path.endswith("__init__.py") else self.name.rpartition(".")[0]


def read_modules(root: Path = ROOT) -> dict[str, Module]:
    """Parse every module that is installed."""
    modules = {}
    for top in PACKAGE, *FOLDERS_BESIDE_THE_PACKAGE:
        for folder, _, files in os.walk(root / top):
            paths = [Path(folder, file) for file in files if file.endswith(".py")]
            for path in paths if Path(folder).name != "recipes" else ():
                relative = path.relative_to(root)
                dotted = ".".join(relative.with_suffix("").parts).removesuffix(".__init__")
                name = dotted if top == PACKAGE else f"{PACKAGE}.{dotted}"
                nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
                modules[name] = Module(name, relative.as_posix(), nodes)
    return dict(sorted(modules.items()))


def part_of(name: str) -> str:
    """The entry of `ROWS` that a module belongs to."""
    inside = name.split(".")[1:] or ["__init__"]
    return nested if (nested := ".".join(inside[:2])) in ROW_OF else inside[0]


def imported_names(module: Module, ours: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each module that this one imports or looks up, ours or not, with the line that does it."""
    for node in module.nodes:
        match node:
            case ast.Import(names=aliases):
                yield from ((alias.name, node.lineno) for alias in aliases)
            case ast.ImportFrom(module=source, names=aliases, level=level):
                source = resolve_name("." * level + (source or ""), module.package)
                for alias in aliases:
                    inner = f"{source}.{alias.name}"
                    yield inner if inner in ours else source, node.lineno
            case (
                ast.Call(func=lookup, args=[name, *_])
                | ast.Subscript(value=lookup, slice=name)
                | ast.Compare(left=name, comparators=[lookup])
            ) if _finds_modules(lookup):
                yield from ((found, node.lineno) for found in _looked_up(name, module, ours))


def _finds_modules(node: ast.expr) -> bool:
    match node:
        case ast.Name(id=word) | ast.Attribute(attr=word) if word in _IMPORTING_FUNCTIONS:
            return True
        case ast.Attribute(value=ast.Name(id="sys"), attr="modules"):
            return True
        case ast.Attribute(value=inner, attr="get"):
            return _finds_modules(inner)
    return False


_IMPORTING_FUNCTIONS = "import_module", "__import__"
_COMPUTED = "\0"


def _looked_up(name: ast.expr, module: Module, ours: Iterable[str]) -> list[str]:
    """The modules that a name may stand for, though a part of it is computed at run time."""
    spelling = _spell(name, module)
    if spelling.startswith("."):
        spelling = resolve_name(spelling, module.package)
    if _COMPUTED not in spelling:
        return [spelling]
    strings = {node.value for node in module.nodes if isinstance(node, ast.Constant)}
    pattern = re.compile("(.+)".join(map(re.escape, spelling.split(_COMPUTED))))
    matches = [match for match in map(pattern.fullmatch, ours) if match and "." in match[0]]
    named_here = [match for match in matches if strings.issuperset(match.groups())]
    could_be_any_of_ours = matches if spelling.startswith(PACKAGE) else []
    return [match[0] for match in named_here or could_be_any_of_ours]


def _spell(node: ast.expr, module: Module) -> str:
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Name(id="__name__"):
            return module.name
        case ast.Name(id="__package__"):
            return module.package
        case ast.FormattedValue(value=value):
            return _spell(value, module)
        case ast.JoinedStr(values=pieces):
            return "".join(_spell(piece, module) for piece in pieces)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _spell(left, module) + _spell(right, module)
    return _COMPUTED


def import_graph(modules: dict[str, Module]) -> Graph:
    """Importing `a.b.c` also runs `a/b/__init__.py`, unless the importer is inside `a.b` itself."""
    graph: Graph = {name: {} for name in modules}
    for module in modules.values():
        for name, line in (
            imported_names(module, modules) if module.name != TENSOR_OPERATORS else ()
        ):
            while name in modules and name != module.name:
                graph[module.name].setdefault(name, f"{module.path}:{line}")
                name = name.rpartition(".")[0]
                if f"{module.name}.".startswith(f"{name}."):
                    break
    return graph


def circles(graph: Graph) -> list[str]:
    """Describe enough short circles that every module which stands in one is named."""
    found, named = [], set()
    for start in graph:
        if start not in named and (circle := _shortest_circle(graph, start)):
            named.update(circle)
            steps = zip(circle, [*circle[1:], start])
            found.append("circle: " + " -> ".join(graph[a][b] for a, b in steps) + " -> (first)")
    return found


def _shortest_circle(graph: Graph, start: str) -> list[str]:
    paths, seen = deque([[start]]), {start}
    while paths:
        path = paths.popleft()
        for name in graph[path[-1]]:
            if name == start:
                return path
            if name not in seen:
                seen.add(name)
                paths.append([*path, name])
    return []


def out_of_order(graph: Graph) -> list[str]:
    """Describe the imports from a later row, and the parts of one row that need each other."""
    parts = sorted({part_of(name) for name in graph})
    if unlisted := [part for part in parts if part not in ROW_OF]:
        return [f"order: give {part} a place in ROWS" for part in unlisted]
    found = []
    within_rows: Graph = {part: {} for part in parts}
    for importer, imports in graph.items():
        for imported, place in imports.items():
            lower, upper = part_of(imported), part_of(importer)
            if ROW_OF[lower] > ROW_OF[upper]:
                found.append(f"order: {place} imports {lower}, which comes after {upper}")
            elif ROW_OF[lower] == ROW_OF[upper] and lower != upper:
                within_rows[upper].setdefault(lower, place)
    return [*dict.fromkeys(found), *(f"order: folders in a {c}" for c in circles(within_rows))]


def impure_kernels(modules: dict[str, Module]) -> list[str]:
    """Describe what `compat` imports besides NumPy, the standard library and earlier rows."""
    allowed = {"numpy", PACKAGE, *sys.stdlib_module_names}
    return [
        f"compat: {module.path}:{line} imports {name}"
        for module in modules.values()
        if part_of(module.name).startswith("compat")
        for name, line in imported_names(module, modules)
        if name.split(".")[0] not in allowed or name.startswith(f"{PACKAGE}.serialization")
    ]


def device_tests(modules: dict[str, Module]) -> list[str]:
    """Describe the places outside the back ends that ask which device is in use."""
    return [
        f"device: {module.path}:{node.lineno} asks `{ast.unparse(node)}`"
        for module in modules.values()
        if part_of(module.name) not in MAY_ASK_FOR_THE_DEVICE
        for node in module.nodes
        if isinstance(node, ast.expr) and _asks_for_the_device(node)
    ]


def _asks_for_the_device(node: ast.expr) -> bool:
    match node:
        case ast.Attribute(attr="on_host" | "on_gpu" | "is_host" | "is_gpu"):
            return True
        case ast.Compare(left=left, comparators=others):
            return any(map(_names_a_device, [left, *others]))
        case ast.Call(func=ast.Name(id="isinstance"), args=[_, ast.Name(id=kind)]):
            return re.fullmatch(r"\w+Backend", kind) is not None
    return False


def _names_a_device(node: ast.expr) -> bool:
    match node:
        case ast.Name(id="HOST" | "np") | ast.Attribute(attr="HOST"):
            return True
        case ast.Constant(value="cpu" | "cuda"):
            return True
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            return any(map(_names_a_device, items))
    return False


def main(words: list[str]) -> None:
    modules = read_modules()
    graph = import_graph(modules)
    faults = out_of_order(graph) + circles(graph) + impure_kernels(modules) + device_tests(modules)
    for fault in faults:
        if not words or any(word in fault for word in words):
            print(fault.replace(f"{PACKAGE}/", ""))


if __name__ == "__main__":
    main(sys.argv[1:])
