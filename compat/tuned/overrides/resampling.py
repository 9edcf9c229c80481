"""Resizing in blocks over the host's cores, in the layout of the input."""

from collections.abc import Mapping

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import resampling
from mindlayers.compat.reference.resampling import Table
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.tiles import channels_last, empty_as, in_blocks, is_channels_last


@overrides(resampling.apply_tables)
def apply_tables(k: Context, x: Array, tables: Mapping[int, Table]) -> Array:
    shape = resampling.resized_shape(x, tables)
    if not tables or not x.size or 0 in shape:
        return NotImplemented
    if any(table.weights is not None for table in tables.values()):
        x = widen(x)
    # Gathering along a later axis costs more, so that is done while the array is small.
    order = sorted(tables, key=lambda axis: -axis if shape[axis] > x.shape[axis] else axis)
    spatial = min(tables) >= 2

    def resize(part: Array, out: Array) -> None:
        turned = spatial and is_channels_last(part)
        if turned:
            part, out = channels_last(part), channels_last(out)
        for axis in order:
            part = resampling.apply_table(k, part, axis - turned, tables[axis])
        out[...] = part

    y = empty_as(x, shape)
    if spatial:
        in_blocks(resize, x, y)
    else:
        resize(x, y)
    return y
