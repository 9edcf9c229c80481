"""Settings of sliding windows as users give them, checked and turned into a `Window`."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Shape, known, larger
from mindlayers.compat.reference.windows import Pads, Window
from mindlayers.serialization.fields import Count, Size

PerAxis: TypeAlias = Size | tuple[Size, ...]
PaddingName: TypeAlias = Literal["valid", "same", "same_lower"]
# One amount for all sides, or for each axis an amount or a (before, after), or a name.
Padding: TypeAlias = Count | tuple[Count | tuple[Count, Count], ...] | PaddingName

SizesLike: TypeAlias = int | Sequence[int]
PaddingLike: TypeAlias = int | Sequence[int | Sequence[int]] | PaddingName

SAME = ("same", "same_lower")
_LONGEST_STEP = 2**31 - 1  # kernels multiply it by sizes, which must not overflow


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise SettingError(f"{name}: expected one value or a tuple of {rank}, found {value}")
    return value


def spatial_rank(x: Shape, *settings: Any) -> int:
    """How many axes follow batch and channels. A setting that is a tuple has to agree."""
    wanted = next((len(value) for value in settings if isinstance(value, tuple)), None)
    if len(x) < 3 or wanted not in (None, len(x) - 2):
        raise InputError(f"expected an input of shape {layout(wanted)}, found {x}")
    return len(x) - 2


def layout(rank: int | None, channels: Any = "channels") -> str:
    names = {1: "length", 2: "height, width", 3: "depth, height, width"}.get(rank or 0, "...")
    return f"(batch, {channels}, {names})"


def _explicit_pads(padding: Any, rank: int) -> Pads:
    """The (before, after) of each axis; zeros for a named padding."""
    amounts = per_axis("padding", 0 if isinstance(padding, str) else padding, rank)
    return tuple(amount if isinstance(amount, tuple) else (amount, amount) for amount in amounts)


def split_total(total: Any, padding: str) -> tuple[Any, Any]:
    """Split padding in two. An odd pixel goes after for "same", and before for "same_lower"."""
    half = total // 2
    return (half, total - half) if padding == "same" else (total - half, half)


def _steps(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    steps = per_axis(name, value, rank)
    for step in steps:
        if type(step) is int and step > _LONGEST_STEP:
            raise SettingError(f"{name}: expected at most {_LONGEST_STEP}, found {step}")
    return steps


def make_window(
    rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> Window:
    """The window as far as it is known without an input: "same" has no pads yet."""
    return Window(
        per_axis("kernel_size", kernel, rank),
        _steps("stride", stride, rank),
        _steps("dilation", dilation, rank),
        _explicit_pads(padding, rank),
        ceil_mode and padding not in SAME,
    )


def fit_window(window: Window, padding: Any, size: Shape) -> Window:
    """The window with the pads that "same" needs to give `ceil(size / stride)` outputs."""
    if padding not in SAME:
        return window
    totals = [
        larger((n - 1) // stride * stride + window.span(axis) - n, 0)
        for axis, (n, stride) in enumerate(zip(size, window.stride))
    ]
    return window._replace(pads=tuple(split_total(total, padding) for total in totals))


def checked_output_size(window: Window, padding: Any, x: Shape) -> Shape:
    if padding in SAME:
        size = tuple((n + stride - 1) // stride for n, stride in zip(x[2:], window.stride))
    else:
        size = window.output_size(x[2:])
    if any(known(n) and n < 1 for n in (*size, *x[2:])):
        spans = tuple(map(window.span, range(len(size))))
        least = tuple(
            1 if padding in SAME else max(1, span - sum(pads) - window.ceil_mode * (stride - 1))
            for span, pads, stride in zip(spans, window.pads, window.stride)
        )
        raise InputError(
            f"expected an input of size {least} or more for a kernel that spans {spans}, "
            f"found shape {x}"
        )
    return size
