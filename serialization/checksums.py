"""Checksums of content, which no formatter changes."""

from typing import Any

import numpy as np
import orjson
import xxhash

from mindlayers.serialization import limits
from mindlayers.serialization.values import MAX_EXACT_INTEGER, by_content

Hasher = xxhash.xxh3_64
_OUTSIDE_THE_HEADER = ("checksum", "weights", "weight_checksums", "sidecar")


def header_checksum(document: dict[str, Any]) -> str:
    """Also refuses deep nesting, so that later passes can recurse freely."""
    header = {key: value for key, value in document.items() if key not in _OUTSIDE_THE_HEADER}
    return xxhash.xxh3_64_hexdigest(canonical_json(header))


def canonical_json(value: Any) -> bytes:
    return orjson.dumps(_canonical(value, 0), option=orjson.OPT_SORT_KEYS)


def _canonical(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is int and -MAX_EXACT_INTEGER <= value <= MAX_EXACT_INTEGER:
        return value
    if kind is int or kind is float:
        return orjson.Fragment(_spell(by_content(value)))
    if depth > limits.JSON_DEPTH:
        limits.check_limit(depth, limits.JSON_DEPTH, "levels of nesting")
    depth += 1
    if kind is dict:
        return {k: v if type(v) is str else _canonical(v, depth) for k, v in value.items()}
    if kind is list:
        return [_canonical(item, depth) for item in value]
    return value


def _spell(number: float) -> str:
    """As JavaScript does, which RFC 8785 adopts; orjson's own spelling has changed over time."""
    if isinstance(number, int) or 1e-4 <= abs(number) <= MAX_EXACT_INTEGER:
        return repr(number)
    if 1e-6 <= abs(number) < 1e21:
        return np.format_float_positional(number, trim="-")
    return np.format_float_scientific(number, trim="-", exp_digits=1)
