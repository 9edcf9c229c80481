"""The check of indices that were made on the card."""

from collections.abc import Iterator

import numpy as np

from mindlayers._backends.base import IndexRange
from mindlayers._backends.checks.values import Arguments, Values, cases_of
from mindlayers._backends.cuda.launch import each_element, launch, packed
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel


@exact_kernel
def flag_bad_index(k: Context, ids: Array, fault: Array, allowed: IndexRange, check: int) -> None:
    """Write `check` and the first bad index into `fault`, unless that holds an earlier one."""
    if not ids.size:
        return
    xp, ids = k.xp, ids.reshape(-1)
    wide = ids.astype(np.int64)
    bad = (wide < allowed.low) | (wide >= allowed.high)
    if allowed.ignored is not None:
        bad &= wide != allowed.ignored
    bad |= (wide < 0) & (ids > 0)  # too large for int64
    found = xp.concatenate([xp.full(1, check, np.int64), wide[bad.argmax().reshape(1)]])
    fault[...] = xp.where(bad.any() & (fault[:1] == 0), found, fault)


@cases_of(flag_bad_index)
def _cases(v: Values) -> Iterator[Arguments]:
    ids = v.ids(29, 1301)
    ids[[700, 900, 1300]] = 31, 33, 35
    for high, ignored in (36, None), (35, None), (29, 31):
        yield ids, np.zeros(2, np.int64), IndexRange("index", 0, high, ignored), 3
    yield ids, np.array([2, 77]), IndexRange("index", 0, 29), 3  # an earlier fault stays
    for low in 0, 1:
        yield ids - 1 + low, np.zeros(2, np.int64), IndexRange("index", low, 36), 3
    wrapping = ids.astype(np.uint64)
    wrapping[800] = 2**64 - 1  # as int64 this would be -1, which is allowed
    yield wrapping, np.zeros(2, np.int64), IndexRange("index", -36, 36), 3


@overrides(flag_bad_index)
def _in_one_launch(k: Context, ids: Array, fault: Array, allowed: IndexRange, check: int) -> None:
    limits = map(np.int64, (allowed.low, allowed.high, allowed.ignored or 0, check))
    arguments = packed(ids), fault, ids.size, *limits, allowed.ignored is not None
    launch("indices.cu:check_indices", each_element(ids.size), *arguments, Id=ids.dtype)
