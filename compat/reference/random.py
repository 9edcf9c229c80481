"""Counter-based random bits, which every device and every split of a batch can reproduce."""

from typing import NamedTuple

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, host_kernel

WORDS_PER_BLOCK = 8


class Draw(NamedTuple):
    """Names one endless run of 32-bit words, and where in it to start.

    Word `i` is word `i % 8`, low half first, of Philox4x64-10 with key `(seed, purpose)` and
    counter `(i // 8 + 1, number, step, 0)`.
    """

    seed: int
    purpose: int
    step: int
    number: int
    start: int = 0


@host_kernel
def random_words(k: Context, draw: Draw, count: int) -> Array:
    """`count` uint32 words of a draw."""
    block, skip = divmod(draw.start, WORDS_PER_BLOCK)
    generator = np.random.Philox(
        key=np.array([draw.seed, draw.purpose], np.uint64),
        counter=np.array([block, draw.number, draw.step, 0], np.uint64),
    )
    raw = generator.random_raw((skip + count + 1) // 2)
    return raw.astype("<u8", copy=False).view("<u4")[skip : skip + count]


@exact_kernel
def keep_mask(k: Context, draw: Draw, count: int, rate: float) -> Array:
    """`count` booleans, each false with probability `rate`."""
    if rate >= 1:
        return k.xp.zeros(count, bool)
    return random_words(k, draw, count) >= np.uint32(int(rate * 2**32))


def uniform(k: Context, draw: Draw, count: int) -> Array:
    """`count` float64 values, evenly spread over the open interval from 0 to 1."""
    return (random_words(k, draw, count) + 0.5) * 2.0**-32


def normal(k: Context, draw: Draw, count: int) -> Array:
    """`count` standard normal float64 values, by the Box-Muller transform."""
    pairs = uniform(k, draw._replace(start=2 * draw.start), 2 * count)
    return k.xp.sqrt(-2 * k.xp.log(pairs[0::2])) * k.xp.cos(2 * np.pi * pairs[1::2])
