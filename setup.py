"""Finds the packages to install, and compiles the CPU engine. The rest is in setup.cfg.

The engine is optional: without a C compiler the install goes on, and NumPy runs everything.
With MINDLAYERS_ENGINE_LIBRARY=none it is left out, which gives a wheel for any platform.
"""

import os
import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# These folders lie beside mindlayers/ and are installed inside it. They are searched directly,
# because a source archive or a Windows checkout may lack the symbolic links to them.
BESIDE = find_packages(include=["compat*", "models*", "serialization*"])
INSIDE = find_packages(include=["mindlayers*"])
PACKAGES = sorted({*INSIDE, *(f"mindlayers.{name}" for name in BESIDE)})

NATIVE = Path("mindlayers", "_backends", "native")


class BuildEngine(build_ext):
    """The engine is a plain C library, which needs neither Python's headers nor its flags."""

    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + (".dll" if os.name == "nt" else ".so")

    def build_extension(self, extension: Extension) -> None:
        builder = runpy.run_path(str(NATIVE / "build.py"))
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)
        try:
            builder["build"](output)
        except builder["BuildError"] as error:
            raise CompileError(error) from None


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def engine() -> list[Extension]:
    if os.environ.get("MINDLAYERS_ENGINE_LIBRARY") == "none":
        return []
    sources, headers = (sorted(p.as_posix() for p in NATIVE.glob(f"csrc/*.{x}")) for x in "ch")
    return [
        Extension("mindlayers._backends.native.engine", sources, depends=headers, optional=True)
    ]


if __name__ == "__main__":
    commands = {"build_ext": BuildEngine, "bdist_wheel": WheelForAnyPython}
    setup(packages=PACKAGES, ext_modules=engine(), cmdclass=commands)
