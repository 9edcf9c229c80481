"""Finds the packages to install. Everything else about the build is in setup.cfg."""

from setuptools import find_packages, setup

# These folders lie beside mindlayers/ and are installed inside it. They are searched directly,
# because a source archive or a Windows checkout may lack the symbolic links to them.
BESIDE = find_packages(include=["compat*", "models*", "serialization*"])
INSIDE = find_packages(include=["mindlayers*"])
PACKAGES = sorted({*INSIDE, *(f"mindlayers.{name}" for name in BESIDE)})

if __name__ == "__main__":
    setup(packages=PACKAGES)
