"""The host's pass: convolutions and dense layers take in their residual and their activation."""

import math
from collections.abc import Callable
from typing import Any

from mindlayers._compile.draft import Call, Draft, is_constant
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import HALVES, Array
from mindlayers._ir.program import Value
from mindlayers.compat.kernel import widen
from mindlayers.compat.reference.rounding import convert
from mindlayers.compat.tuned.host_convolution import PreparedConvolution
from mindlayers.compat.tuned.host_dense import PreparedDense
from mindlayers.ops._convolution import conv_window

Clamp = tuple[float, float] | None


def fuse_epilogues(draft: Draft) -> None:
    readers = draft.sole_readers()
    replaced: dict[Call, Call | None] = {}
    for call in draft.calls:
        if not _can_prepare(draft, call):
            continue
        members, args, clamp = [call], call.args[:1], None
        reader = readers.get(call.results[0])
        if reader and reader not in replaced and (residual := _residual(draft, call, reader)):
            members.append(reader)
            args.append(residual)
            reader = readers.get(reader.results[0])
        if reader and reader.dtype == call.dtype and (clamp := _clamp(reader)):
            members.append(reader)
        # It runs where its last member did, since the residual may be made after the product.
        replaced.update(dict.fromkeys(members))
        run = _runner(draft, call, clamp)
        replaced[members[-1]] = Call(call.op, args, {}, call.dtype, members[-1].results, run)
    kept = (replaced.get(call, call) for call in draft.calls)
    draft.calls = [call for call in kept if call is not None]


def _can_prepare(draft: Draft, call: Call) -> bool:
    if not call.is_plain("conv", "linear") or not is_constant(*call.args[1:]):
        return False
    x, y = draft.spec(call.args[0]), draft.spec(call.results[0])
    return x.dtype == call.dtype and x.shape is not None and y.shape is not None


def _residual(draft: Draft, call: Call, reader: Call) -> Value | None:
    if not reader.is_plain("add") or reader.dtype != call.dtype:
        return None
    others = [value for value in reader.reads() if value != call.results[0]]
    return others[0] if others and draft.spec(others[0]) == draft.spec(call.results[0]) else None


def _clamp(call: Call) -> Clamp:
    if call.is_plain("hardtanh"):
        return call.settings["min_val"], call.settings["max_val"]
    return (0.0, math.inf) if call.is_plain("relu") else None


def _runner(draft: Draft, call: Call, clamp: Clamp) -> Callable[..., Array]:
    k = draft.backend.contexts[call.dtype, False]
    x, weight, bias = call.args

    def array(constant: Tensor | None) -> Array:
        return widen(call.op.prepare(draft.backend, k, 1, constant))

    prepared: Any
    if call.op.name == "linear":
        prepared = draft.once(
            lambda: PreparedDense(array(weight), array(bias)), "dense", call.dtype, weight, bias
        )
    else:
        settings = dict(call.settings)
        groups = settings.pop("groups")
        window = conv_window(draft.spec(x).shape or (), weight.shape, **settings)
        prepared = draft.once(
            lambda: PreparedConvolution(array(weight), array(bias), window, groups),
            *("conv", call.dtype, weight, bias, window, groups),
        )
    if call.dtype in HALVES:
        return lambda x, residual=None: convert(
            k, prepared(widen(x), widen(residual), clamp), k.precision
        )
    return lambda x, residual=None: prepared(x, residual, clamp)
