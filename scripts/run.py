"""Set up `.venv` in this checkout, then run the demo or the tests.

python3 scripts/run.py demo [demo options]
python3 scripts/run.py test [pytest options]
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
JOBS = {
    "demo": ["-m", "mindlayers", "demo"],
    "test": ["-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"],
}


def install(extra: str) -> None:
    """Install the package with one extra, unless that was done since its sources last changed."""
    sources = [ROOT / "setup.cfg", *sorted(ROOT.glob("mindlayers/_backends/native/csrc/*.[ch]"))]
    wanted = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()
    stamp = ENVIRONMENT / f"installed-{extra}"
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing mindlayers[{extra}] into {ENVIRONMENT}", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT)
    # A step of its own, so that it is tried again after Python's missing part has been installed.
    has_pip = shutil.which("pip", path=PYTHON.parent)
    add_pip = [str(PYTHON), "-m", "ensurepip", "--default-pip"]
    if not has_pip and subprocess.call(add_pip, stdout=subprocess.DEVNULL):
        sys.exit("Python could not set up pip. On Debian or Ubuntu: apt install python3-venv")
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--no-compile", "-e", f".[{extra}]"]
    if subprocess.call(pip, cwd=ROOT):
        sys.exit("The install failed; pip's message is above.")
    stamp.write_bytes(wanted)


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036, as this runs before anything has checked
        sys.exit(f"mindlayers needs Python 3.11 or later; this is {sys.version.split()[0]}.")
    job, *options = sys.argv[1:] or [""]
    if job not in JOBS:
        sys.exit(__doc__)
    install(job)
    path = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")])
    folder = ROOT if job == "test" else None
    command = [str(PYTHON), *JOBS[job], *options]
    return subprocess.call(command, cwd=folder, env={**os.environ, "PATH": path})


if __name__ == "__main__":
    sys.exit(main())
