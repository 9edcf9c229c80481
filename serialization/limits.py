"""Bounds on what a file may ask of its reader. A save refuses what a load would."""

import math

from mindlayers._errors import FormatError

MIB = 1 << 20

HEADER_BYTES = 128 * MIB
TEXT_BYTES = 256 * MIB  # all that is not base64: the header and weights written as numbers
JSON_DEPTH = 128
LAYERS = 200_000
TENSORS = 1_000_000
LAYER_DEPTH = 100
BODY_DEPTH = 8  # branches and loops inside one another
# Sharing lets a few records stand for exponentially many calls.
EXPANDED_CALLS = 2_000_000
AXES = 32
ELEMENTS = 2**48
INTEGER_BITS = 4096
SIZE_TERMS = 256
# gzip shrinks trained weights by a third. Only a file of repeated values comes near this ratio.
GZIP_ALLOWANCE = 512 * MIB
GZIP_RATIO = 100


def check_limit(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise FormatError(f"expected at most {limit:,} {what} (a limit of the format), found more")


def check_shape(shape: tuple[int, ...]) -> None:
    check_limit(len(shape), AXES, "axes")
    # NumPy refuses a vast shape even where another axis is empty.
    check_limit(math.prod(filter(None, shape)), ELEMENTS, "elements")


def check_expansion(compressed: int, expanded: int) -> None:
    if expanded > GZIP_ALLOWANCE + GZIP_RATIO * compressed:
        raise FormatError(
            f"expected gzip data to expand to at most {GZIP_ALLOWANCE // MIB} MiB plus "
            f"{GZIP_RATIO} times its size (a limit of the format), found {compressed:,} bytes that "
            f"stand for {expanded:,}; keep this model uncompressed"
        )
