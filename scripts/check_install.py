"""Install mindlayers into a new environment, and run the demo outside the checkout.

python scripts/check_install.py [wheel | sdist | git]
"""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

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


def requirement(route: str, folder: Path) -> str:
    if route == "git":
        # Older pip refuses a named requirement whose URL has no host.
        return f"mindlayers[demo] @ git+{ROOT.as_uri().replace('://', '://localhost', 1)}"
    # The wheel is built from the sdist, so a file that either lacks is noticed.
    subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT], check=True)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    if different := packed ^ {*files_to_ship(), ENGINE}:
        sys.exit(f"The wheel and the tree differ in: {sorted(different)}")
    return f"{wheel if route == 'wheel' else sdist}[demo]"


def main() -> None:
    route = sys.argv[1] if len(sys.argv) > 1 else "wheel"
    if route not in ("wheel", "sdist", "git"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wanted = requirement(route, folder)
        venv.create(folder / "env", with_pip=True)
        tools = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
        clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        for command in (
            [tools / "pip", "install", "--quiet", wanted],
            [tools / "mindlayers", "demo"],
        ):
            subprocess.run(command, cwd=folder, env=clean, check=True)


if __name__ == "__main__":
    main()
