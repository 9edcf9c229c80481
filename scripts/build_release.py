"""Build the source archive, the pure wheel, and a wheel with the compiled engine for each platform.

pip install build wheel ziglang
python scripts/build_release.py [--only PLATFORM ...] [--output dist]

Zig brings Clang and the C library of every platform, so one machine builds them all.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
NATIVE = Path("mindlayers", "_backends", "native")


class Target(NamedTuple):
    zig: str  # Zig's name for it, with the oldest system that the library loads on
    wheel_tag: str
    library: str = "engine.so"


TARGETS = {
    "linux-x86-64": Target("x86_64-linux-gnu.2.17", "manylinux_2_17_x86_64"),
    "linux-arm": Target("aarch64-linux-gnu.2.17", "manylinux_2_17_aarch64"),
    "windows": Target("x86_64-windows-gnu", "win_amd64", "engine.dll"),
    "macos-arm": Target("aarch64-macos.11.0", "macosx_11_0_arm64"),
    "macos-x86-64": Target("x86_64-macos.11.0", "macosx_11_0_x86_64"),
}


def compile_engine(target: Target, output: Path, compiler: str | None = None) -> None:
    """Compile the engine for a target, with Zig unless another cross-compiler is named."""
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", target.zig, "-g0"]
    builder = runpy.run_path(str(ROOT / NATIVE / "build.py"))
    try:
        builder["build"](output, [compiler] if compiler else zig, target.zig.split("-")[0])
    except builder["BuildError"] as error:
        sys.exit(str(error))


def build_without_engine(output: Path) -> Path:
    """Write the source archive and the pure wheel, which is built from it. Gives the wheel."""
    command = [sys.executable, "-m", "build", "--quiet", "--outdir", str(output), str(ROOT)]
    subprocess.run(command, env={**os.environ, "MINDLAYERS_ENGINE_LIBRARY": "none"}, check=True)
    return max(output.glob("mindlayers-*-py3-none-any.whl"), key=os.path.getmtime)


def add_engine(pure_wheel: Path, target: Target) -> None:
    """Write a copy of the pure wheel that also holds the target's engine."""
    wheel = [sys.executable, "-m", "wheel"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*wheel, "unpack", "--dest", folder, str(pure_wheel)], check=True)
        (content,) = Path(folder).iterdir()
        compile_engine(target, content / NATIVE / target.library)
        (record,) = content.glob("*.dist-info/WHEEL")
        text = record.read_text("utf-8").replace("Root-Is-Purelib: true", "Root-Is-Purelib: false")
        record.write_text(text.replace("none-any", f"none-{target.wheel_tag}"), "utf-8")
        subprocess.run([*wheel, "pack", "-d", str(pure_wheel.parent), str(content)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="*", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    arguments = parser.parse_args()
    pure_wheel = build_without_engine(arguments.output)
    for name in arguments.only:
        add_engine(pure_wheel, TARGETS[name])


if __name__ == "__main__":
    main()
