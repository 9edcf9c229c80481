"""The kinds of column. Each one's fields are its fitted values, as a model's file shows them."""

from __future__ import annotations

import datetime as dt
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, get_type_hints

import numpy as np
from numpy.typing import NDArray

from mindlayers._core.cells import CellError, Cells, Plain
from mindlayers._errors import SettingError
from mindlayers.layers._columns_values import (
    EPOCH,
    as_booleans,
    as_numbers,
    as_seconds,
    category_name,
    is_gap_word,
    meaning_of,
    seconds_of,
)
from mindlayers.serialization.fields import FieldType, Min, Size, field_type

_DAY = 86_400.0
_CYCLES = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_WIDEST_EMBEDDING = 32
_MOST_WORDS = 256
# Thai, Lao, Myanmar, Khmer, Japanese and Chinese use no spaces, so each character is a word.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_CODE = rf"(?=\D*\d)[^\s{_UNSPACED}]+"  # such as case_017, 10.0.0.1 or cats/3.jpg


@dataclass(frozen=True)
class Column:
    """How one column is encoded."""

    kind: ClassVar[str]

    def encode(self, cells: Cells) -> list[NDArray[Any]]:
        """The column's features, or for categories its one array of codes."""
        raise NotImplementedError

    def feature_names(self, name: str) -> list[str]:
        raise NotImplementedError

    def as_json(self) -> dict[str, Any]:
        values = {"kind": self.kind, **{f.name: getattr(self, f.name) for f in fields(self)}}
        return dict(sorted(values.items()))  # A file would have to spell out any other order.


@dataclass(frozen=True)
class Ignored(Column):
    """A column that is not read."""

    kind = "ignored"
    reason: str = ""


@dataclass(frozen=True)
class Number(Column):
    """`(value - mean) / scale`. A column that never varied has scale 0, and always gives 0."""

    kind = "number"
    mean: float
    scale: Annotated[float, Min(0)]
    fill: float
    marks_gaps: bool = False
    takes_booleans: bool = False  # whether it held only 0 and 1, so that true can stand for 1
    takes_durations: bool = False  # whether it held lengths of time, so that 1:30:00 is 5400

    @classmethod
    def fit(cls, cells: Cells) -> Self:
        values = as_numbers(cells)
        present = values[~np.isnan(values)]
        is_binary = bool(((present == 0) | (present == 1)).all())
        return cls(
            *_statistics(present), len(present) < len(values), is_binary, cells.are_durations
        )

    def as_json(self) -> dict[str, Any]:
        return {k: v for k, v in super().as_json().items() if v or k != "takes_durations"}

    def encode(self, cells: Cells) -> list[NDArray[Any]]:
        values = as_numbers(cells, self.takes_booleans, self.takes_durations)
        filled, marks = _filled(values, self.fill, self.marks_gaps)
        return [_scaled(cells, filled, self.mean, self.scale), *marks]

    def feature_names(self, name: str) -> list[str]:
        return [name, *_gap_name(name, self.marks_gaps)]


@dataclass(frozen=True)
class Boolean(Column):
    """1 or 0. A gap is filled with the share of true values."""

    kind = "boolean"
    fill: float
    marks_gaps: bool = False

    @classmethod
    def fit(cls, cells: Cells) -> Self:
        values = as_booleans(cells)
        present = values[~np.isnan(values)]
        return cls(float(present.mean()) if len(present) else 0.5, len(present) < len(values))

    def encode(self, cells: Cells) -> list[NDArray[Any]]:
        filled, marks = _filled(as_booleans(cells), self.fill, self.marks_gaps)
        return [filled, *marks]

    def feature_names(self, name: str) -> list[str]:
        return [name, *_gap_name(name, self.marks_gaps)]


@dataclass(frozen=True)
class Date(Column):
    """The time scaled like a number, and a sine and a cosine of its place in each cycle."""

    kind = "date"
    mean: str
    scale_in_days: Annotated[float, Min(0)]
    fill: str
    cycles: list[Literal["year", "week", "day"]]
    marks_gaps: bool = False

    def __post_init__(self) -> None:
        try:
            is_valid = math.isfinite(seconds_of(self.mean) + seconds_of(self.fill))
        except (ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            raise SettingError(f"expected ISO dates, found {self.mean!r} and {self.fill!r}")

    @classmethod
    def fit(cls, cells: Cells) -> Self:
        values = as_seconds(cells)
        present = values[~np.isnan(values)]
        mean, scale, fill = _statistics(present)
        # A cycle tells something new only if the times go round it, and fall on different parts.
        span = np.ptp(present) if len(present) else 0
        cycles: list[Any] = [
            cycle
            for cycle, length in _CYCLES.items()
            if span >= length and np.ptp(present % length) > 0
        ]
        return cls(_iso(mean), scale / _DAY, _iso(fill), cycles, len(present) < len(values))

    def encode(self, cells: Cells) -> list[NDArray[Any]]:
        values = as_seconds(cells)
        filled, marks = _filled(values, seconds_of(self.fill), self.marks_gaps)
        features = [_scaled(cells, filled, seconds_of(self.mean), self.scale_in_days * _DAY)]
        for cycle in self.cycles:
            angle = values % _CYCLES[cycle] * (2 * np.pi / _CYCLES[cycle])
            features += [np.nan_to_num(np.sin(angle)), np.nan_to_num(np.cos(angle))]
        return features + marks

    def feature_names(self, name: str) -> list[str]:
        waves = [f"{name}: {wave} of {cycle}" for cycle in self.cycles for wave in ("sin", "cos")]
        return [name, *waves, *_gap_name(name, self.marks_gaps)]


@dataclass(frozen=True)
class Category(Column):
    """One-hot features. Code 0 is for unseen categories, which set none of them.

    The categories have the codes from 1. Gaps have the next code if `marks_gaps`.
    """

    kind = "category"
    categories: list[str]
    marks_gaps: bool = False

    def __post_init__(self) -> None:
        if len(set(self.categories)) < len(self.categories):
            repeated = Counter(self.categories).most_common(1)[0][0]
            raise SettingError(f"expected distinct categories, found {repeated!r} twice")

    @classmethod
    def fit(cls, cells: Cells) -> Self:
        return cls(sorted(count_categories(cells)), has_gaps(cells))

    @property
    def last_code(self) -> int:
        return len(self.categories) + self.marks_gaps

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.categories, 1)}

    @cached_property
    def _codes_by_meaning(self) -> dict[str, int]:
        """The codes of numbers, booleans and times. One that has several spellings gets 0."""
        codes: dict[str, int] = {}
        for name, code in self._codes.items():
            if (meaning := meaning_of(name)) is not None:
                codes[meaning] = 0 if meaning in codes else code
        return codes

    @cached_property
    def _rounded(self) -> frozenset[float]:
        """What a float makes of each category that is a whole number too long for it."""
        whole = (int(name) for name in self.categories if name.isdecimal() and len(name) < 300)
        return frozenset(float(number) for number in whole if float(number) != number)

    @cached_property
    def _gap_code(self) -> int:
        if self.marks_gaps:
            return self.last_code
        # Training may have read "NA" as text where another reader, such as pandas, gives a gap.
        words = [code for name, code in self._codes.items() if is_gap_word(name)]
        return words[0] if len(words) == 1 else 0

    def encode(self, cells: Cells) -> list[NDArray[Any]]:
        cells, gap = cells.distinct(), self._gap_code

        for place, value in enumerate(cells.values):
            if type(value) is float and value in self._rounded:
                advice = ", which has lost digits as a float; read the column as text or integers"
                raise cells.error(place, "a category", advice)

        def code(value: Plain) -> int:
            name = category_name(value)
            if name in self._codes:
                return self._codes[name]
            if is_gap_word(value):
                return gap
            if self._codes_by_meaning:
                return self._codes_by_meaning.get(meaning_of(name) or "", 0)
            if self.categories and not isinstance(value, str):
                raise ValueError
            return 0

        expected = f"text such as {self.categories[0]!r:.40}" if self.categories else "text"
        return [cells.by_row(np.array(cells.read(code, expected), np.int64), gap)]

    def feature_names(self, name: str) -> list[str]:
        return [*(f"{name}={c}" for c in self.categories), *_gap_name(name, self.marks_gaps)]


@dataclass(frozen=True)
class Embedded(Category):
    """A learned vector of `size` values for each code."""

    kind = "embedding"
    size: Size = 8

    @classmethod
    def fit(cls, cells: Cells) -> Self:
        return cls.of(sorted(count_categories(cells)), has_gaps(cells))

    @classmethod
    def of(cls, categories: list[str], marks_gaps: bool) -> Self:
        size = round(1.6 * (len(categories) + 1) ** 0.56)  # fastai's rule of thumb
        return cls(categories, marks_gaps, min(size, _WIDEST_EMBEDDING))

    def feature_names(self, name: str) -> list[str]:
        return [f"{name}[{position}]" for position in range(self.size)]


@dataclass(frozen=True)
class Text(Column):
    """A feature for each of `words`, which is 1 if the text contains that word and otherwise 0."""

    kind = "text"
    words: list[str]
    marks_gaps: bool = False

    @classmethod
    def fit(cls, cells: Cells) -> Self:
        return cls._of(*_count_words(cells, 1, reads_codes=True))

    @classmethod
    def fit_if_prose(cls, cells: Cells, fewest_rows: int) -> Self | None:
        """Give None unless the texts share words, and most of those words are not numbers.

        The parts of an id do not count. They are noise, or give away the label or the row's place.
        """
        rows, marks_gaps = _count_words(cells, fewest_rows, reads_codes=False)
        numbers = sum(count for word, count in rows.items() if word.isdecimal())
        return cls._of(rows, marks_gaps) if rows and numbers <= rows.total() / 2 else None

    @classmethod
    def _of(cls, rows: Counter[str], marks_gaps: bool) -> Self:
        commonest = sorted(rows, key=lambda word: (-rows[word], word))[:_MOST_WORDS]
        return cls(sorted(commonest), marks_gaps)

    def encode(self, cells: Cells) -> list[NDArray[Any]]:
        cells, places = cells.distinct(), {word: place for place, word in enumerate(self.words)}
        gaps = np.array([is_gap_word(value) for value in cells.values], bool)
        found = np.zeros((len(self.words), len(gaps)), bool)
        for position in np.flatnonzero(~gaps):
            words = words_of(cells.values[position])
            found[[places[word] for word in words if word in places], position] = True
        marks = [cells.by_row(gaps, True)] if self.marks_gaps else []
        return [*(cells.by_row(has_word, False) for has_word in found), *marks]

    def feature_names(self, name: str) -> list[str]:
        return [*(f"{name} has {word}" for word in self.words), *_gap_name(name, self.marks_gaps)]


def words_of(value: Plain) -> list[str]:
    """The runs of letters and digits in a value, in lower case."""
    # The lower case of the Turkish İ is an i with a second dot.
    text = category_name(value).casefold().replace("i\N{COMBINING DOT ABOVE}", "i")
    return _word_pattern().findall(text)


@cache
def _word_pattern() -> re.Pattern[str]:
    """A word includes marks such as the vowel signs of Hindi, which `re` takes for no letters."""
    marks = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
    letter = rf"[^\W_{_UNSPACED}]"
    return re.compile(rf"[{_UNSPACED}]|{letter}(?:{letter}|[{marks}])*")


def _count_words(cells: Cells, fewest_rows: int, reads_codes: bool) -> tuple[Counter[str], bool]:
    """Count the rows of each word that enough texts have, but not all. Also say if any is a gap."""
    cells = cells.distinct()
    rows: Counter[str] = Counter()
    texts = 0
    for value, count in zip(cells.values, cells.counts()):
        if not is_gap_word(value):
            texts += count
            if reads_codes or not re.fullmatch(_CODE, category_name(value)):
                rows.update(dict.fromkeys(words_of(value), count))
    useful = {word: count for word, count in rows.items() if fewest_rows <= count < texts}
    return Counter(useful), texts < len(cells)


KINDS: dict[str, Any] = {
    cls.kind: cls for cls in (Number, Boolean, Date, Category, Embedded, Text, Ignored)
}


def column_from_json(entry: Mapping[str, Any]) -> Column:
    """Check a column's fitted values, which a user may have written or edited."""
    given = dict(entry)
    kind = given.pop("kind", None)
    if not isinstance(kind, str) or kind not in KINDS:
        raise SettingError(f"expected a kind among {list(KINDS)}, found {kind!r:.40}")
    types = _field_types(KINDS[kind])
    required = {field.name for field in fields(KINDS[kind]) if field.default is MISSING}
    if not required <= given.keys() <= types.keys():
        raise SettingError(f"expected the values {list(types)}, found {list(given)}")
    for key, value in given.items():
        try:
            given[key] = types[key].coerce(value)
            if isinstance(value, float) and not math.isfinite(value):
                raise SettingError(f"expected a finite number, found {value}")
        except SettingError as error:
            raise SettingError(f"{key}: {error}") from None
    column: Column = KINDS[kind](**given)
    return column


@cache
def _field_types(cls: Any) -> dict[str, FieldType]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: field_type(hints[field.name]) for field in fields(cls)}


def count_categories(cells: Cells) -> Counter[str]:
    """The number of rows in each category."""
    cells = cells.distinct()
    counts: Counter[str] = Counter()
    for value, count in zip(cells.values, cells.counts()):
        counts[category_name(value)] += count
    for name in [name for name in counts if name.endswith(".0") and name[:-2] in counts]:
        if meaning_of(name) == name[:-2]:
            counts[name[:-2]] += counts.pop(name)
    return counts


def has_gaps(cells: Cells) -> bool:
    return bool((cells.places < 0).any())


def _statistics(present: NDArray[np.float64]) -> tuple[float, float, float]:
    """The mean, the standard deviation and the median."""
    if not len(present) or present.min() == present.max():
        only = float(present[0]) if len(present) else 0.0
        return only, 0.0, only
    unit = math.ldexp(0.5, math.frexp(np.abs(present).max())[1])  # so that no square overflows
    small = present / unit
    return float(small.mean()) * unit, float(small.std()) * unit, float(np.median(small)) * unit


def _filled(
    values: NDArray[np.float64], fill: float, marks_gaps: bool
) -> tuple[NDArray[np.float64], list[NDArray[Any]]]:
    """The values without gaps, and the feature that marks the gaps if there is to be one."""
    gaps = np.isnan(values)
    return np.where(gaps, fill, values), [gaps] if marks_gaps else []


def _scaled(cells: Cells, values: NDArray[Any], mean: float, scale: float) -> NDArray[Any]:
    if scale == 0:
        return np.zeros(len(values))
    with np.errstate(over="ignore"):
        scaled: NDArray[Any] = (values - mean) / scale
    if (too_far := np.abs(scaled) > _LARGEST_FLOAT32).any():
        row = int(too_far.argmax())
        problem = f"{values[row]} is too far from the fitted mean, {mean}, to be scaled"
        raise CellError(cells.name, row, problem)
    return scaled


def _gap_name(name: str, marks_gaps: bool) -> list[str]:
    return [f"{name} is missing"] if marks_gaps else []


def _iso(seconds: float) -> str:
    return f"{(EPOCH + dt.timedelta(seconds=seconds)).isoformat()}Z"
