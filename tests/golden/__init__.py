"""Files that every later release must load, each with inputs and the outputs it gave.

`python -m tests.golden.generate` adds those that are missing. Never change or remove one.
"""

from pathlib import Path

FOLDER = Path(__file__).parent


def golden_files():
    return sorted(path for path in FOLDER.glob("*/*.json*") if path.suffix != ".safetensors")
