"""The one op that changes an input in place: it adds new positions to a generator's cache."""

from mindlayers._core.op import op
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context


@op(
    shape=lambda buffer, rows, positions, *, axis: buffer,
    domain="any",
    exact=(2,),
    style="movement",
    is_private=True,
)
def write_cache(k: Context, buffer: Array, rows: Array, positions: Array, *, axis: int) -> Array:
    """Put `rows` at `positions` along an axis of `buffer`, and give `buffer` itself."""
    buffer[(*(slice(None),) * axis, positions)] = rows
    return buffer
