"""Install mindlayers into a new environment, and run the demo outside the checkout.

python scripts/check_install.py [wheel | sdist | git | dist] [--no-compiler] [--tests]

The route `dist` takes this platform's wheel from those that build_release.py wrote to dist/.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from check_platforms import ENGINE_TESTS, TOOLS
from check_versions import EXTRAS, TESTS_WITHOUT_TORCH, requirements

ROOT = Path(__file__).resolve().parent.parent
SHIPPED = {".py", ".json", ".cu", ".cuh", ".css", ".typed"}
ENGINE = f"mindlayers/_backends/native/engine.{'dll' if os.name == 'nt' else 'so'}"


def files_to_ship() -> set[str]:
    names = set()
    for top in "mindlayers", "compat", "serialization", "models":
        for folder, _, files in os.walk(ROOT / top):
            inside = Path(folder).relative_to(ROOT if top != "mindlayers" else ROOT / top)
            if "recipes" not in inside.parts:
                shipped = (name for name in files if Path(name).suffix in SHIPPED)
                names.update(Path("mindlayers", inside, name).as_posix() for name in shipped)
    return names


def source_of(route: str, folder: Path, variables: dict[str, str], has_engine: bool) -> str:
    """The requirement with which pip installs mindlayers by this route."""
    if route == "git":
        # Older pip refuses a named requirement whose URL has no host.
        return f"mindlayers[demo] @ git+{ROOT.as_uri().replace('://', '://localhost', 1)}"
    if route == "dist":  # pip chooses among the wheels, and may not look anywhere else
        choose = ["download", "-q", "--no-index", "--no-deps", "-f", str(ROOT / "dist")]
        command = ["pip", *choose, "--only-binary=:all:", "-d", str(folder), "mindlayers"]
    else:  # The wheel is built from the sdist, so a file that either lacks is noticed.
        command = ["build", "--quiet", "--outdir", str(folder), str(ROOT)]
    subprocess.run([sys.executable, "-m", *command], env=variables, check=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    if different := packed ^ {*files_to_ship(), *[ENGINE] * has_engine}:
        sys.exit(f"The wheel and the tree differ in: {sorted(different)}")
    return f"{next(folder.glob('*.tar.gz')) if route == 'sdist' else wheel}[demo]"


def install(python: Path, wanted: list[str], variables: dict[str, str]) -> None:
    pip = [sys.executable, "-m", "pip", "--python", str(python), "install", "-q", "--no-compile"]
    subprocess.run([*pip, *wanted], env=variables, check=True)


def run_tests(python: Path, variables: dict[str, str]) -> None:
    """Run the checkout's tests on the installed engine, and then on NumPy."""
    install(python, [*requirements(*EXTRAS), "pytest", *TOOLS], variables)
    (library,) = python.parents[1].glob(f"[Ll]ib/**/{ENGINE}")
    for device, tests in ("cpu", ENGINE_TESTS), ("numpy", []):
        engine = {"MINDLAYERS_DEVICE": device, "MINDLAYERS_ENGINE_LIBRARY": str(library)}
        command = [python, "-m", "pytest", "-q", *tests, *TESTS_WITHOUT_TORCH]
        env = variables | engine | {"PYTHONPATH": str(ROOT)}
        subprocess.run(command, cwd=ROOT, env=env, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    routes = "wheel", "sdist", "git", "dist"
    parser.add_argument("route", nargs="?", choices=routes, default="wheel")
    parser.add_argument("--no-compiler", action="store_true", help="as if there were no C compiler")
    parser.add_argument("--tests", action="store_true", help="also test the installed engine")
    arguments = parser.parse_args()
    has_engine = arguments.route == "dist" or not arguments.no_compiler
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    variables["MINDLAYERS_DEVICE"] = "cpu"
    if arguments.no_compiler:
        variables["CC"] = "no-such-compiler"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wanted = source_of(arguments.route, folder, variables, has_engine)
        venv.create(folder / "env")
        tools = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
        python = tools / ("python.exe" if os.name == "nt" else "python")
        install(python, [wanted], variables)
        subprocess.run([tools / "mindlayers", "demo"], cwd=folder, env=variables, check=True)
        info = [tools / "mindlayers", "info", "--json"]
        engine = json.loads(subprocess.check_output(info, cwd=folder, env=variables))["engine"]
        if engine != ("native" if has_engine else "numpy"):
            sys.exit(f"The install runs on the wrong engine: {engine}")
        if arguments.tests:
            run_tests(python, variables)


if __name__ == "__main__":
    main()
