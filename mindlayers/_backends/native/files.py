"""Where the engine's sources and its compiled library lie."""

import os
import zlib

_HERE = os.path.dirname(os.path.abspath(__file__))
SOURCES = os.path.join(_HERE, "csrc")  # a wheel does not have them
LIBRARY = os.path.join(_HERE, "engine.dll" if os.name == "nt" else "engine.so")


def fingerprint() -> int:
    """A checksum of the sources. It tells a checkout that its library is out of date."""
    checksum = 0
    for name in sorted(os.listdir(SOURCES)):
        if name.endswith((".c", ".h")):
            with open(os.path.join(SOURCES, name), "rb") as file:
                checksum = zlib.crc32(file.read(), checksum)
    return checksum
