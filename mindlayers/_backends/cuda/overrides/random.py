"""Philox bits and dropout, equal to the host's bit for bit."""

from typing import Any

import cupy
import numpy as np

from mindlayers._backends.cuda import recording
from mindlayers._backends.cuda.launch import Grid, as_struct, each_element, launch, packed
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import dropout as reference
from mindlayers.compat.reference import random
from mindlayers.compat.reference.random import WORDS_PER_BLOCK, Draw

_SINGLE = np.dtype("float32")


@overrides(random.random_words)
def random_words(k: Context, draw: Draw, count: int) -> Array:
    words = cupy.empty(count, np.uint32)
    launch("random.cu:random_words", _grid(count), words, _struct(draw), count, T=_SINGLE)
    return words


@overrides(random.keep_mask)
def keep_mask(k: Context, draw: Draw, count: int, rate: float) -> Array:
    keep = cupy.empty(count, bool)
    arguments = None, None, keep, _struct(draw), count, _threshold(rate), 0.0
    launch("random.cu:dropout", _grid(count), *arguments, T=_SINGLE)
    return keep


@overrides(reference.dropout)
def dropout(k: Context, x: Array, draw: Draw, rate: float) -> tuple[Array, Array]:
    y, keep = cupy.empty(x.shape, x.dtype), cupy.empty(x.shape, bool)
    scale = float(reference.survivor_scale(rate))
    arguments = packed(x), y, keep, _struct(draw), x.size, _threshold(rate), scale
    launch("random.cu:dropout", _grid(x.size), *arguments, T=x.dtype)
    return y, keep


def _grid(count: int) -> Grid:
    return each_element(-(-count // WORDS_PER_BLOCK))


def _struct(draw: Draw) -> Any:
    start = divmod(draw.start, WORDS_PER_BLOCK)
    step = recording.step_on_card(draw.step)
    address = 0 if step is None else step.data.ptr
    fields = [draw.seed, draw.purpose, draw.step, draw.number, *start, address]
    return as_struct(np.array(fields, np.uint64))


def _threshold(rate: float) -> np.uint64:
    return np.uint64(int(rate * 2**32))
