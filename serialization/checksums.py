"""Checksums of content, which no formatter changes."""

import re
from typing import Any

import numpy as np
import orjson
import xxhash

from mindlayers._errors import FormatError
from mindlayers.serialization import limits
from mindlayers.serialization.values import MAX_EXACT_INTEGER, by_content

Hasher = xxhash.xxh3_64
_OUTSIDE_THE_HEADER = ("checksum", "weights", "weight_checksums", "sidecar")


def header_checksum(document: dict[str, Any]) -> str:
    """The header's checksum. Deep nesting is refused, so that later code can recurse freely."""
    header = {key: value for key, value in document.items() if key not in _OUTSIDE_THE_HEADER}
    return xxhash.xxh3_64_hexdigest(canonical_json(header))


def canonical_json(value: Any) -> bytes:
    (canonical,) = _with_numbers_spelt([value], 0)
    try:
        return orjson.dumps(canonical, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:
        import json

        text = json.dumps(value, ensure_ascii=False)
        if found := re.search(r'[^"]{0,40}[\ud800-\udfff][^"]{0,40}', text):
            raise FormatError(f"expected valid Unicode, found {found[0]!r}") from None
        raise


def _with_numbers_spelt(container: Any, level: int) -> Any:
    """Give each float its canonical spelling. Only the containers that change are copied."""
    if level > limits.JSON_DEPTH:
        limits.check_limit(level, limits.JSON_DEPTH, "levels of nesting")
    result = container
    for key, item in container.items() if type(container) is dict else enumerate(container):
        kind = type(item)
        if kind is dict or kind is list:
            spelt = _with_numbers_spelt(item, level + 1)
        elif kind is float or (kind is int and abs(item) > MAX_EXACT_INTEGER):
            spelt = orjson.Fragment(_spell(by_content(item)))
        else:
            continue
        if spelt is not item:
            if result is container:
                result = container.copy()
            result[key] = spelt
    return result


def _spell(number: float) -> str:
    """Spell a number as RFC 8785 and JavaScript do. orjson's spelling has changed over time."""
    if isinstance(number, int) or 1e-4 <= abs(number) <= MAX_EXACT_INTEGER:
        return repr(number)
    if 1e-6 <= abs(number) < 1e21:
        return np.format_float_positional(number, trim="-")
    return np.format_float_scientific(number, trim="-", exp_digits=1)
