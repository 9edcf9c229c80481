"""A layer that turns texts into token ids."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import KW_ONLY
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import INTEGERS
from mindlayers._errors import FormatError, InputError, MindLayersWarning, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module.raw_input import RawInput
from mindlayers.layers import _tokenizer_library as library
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.fields import Count, Max, Size

__all__ = ["Tokenizer"]

TooLong = Literal["warn", "cut", "refuse"]

_NO_TOKEN = -1  # marks the padding in encoded texts
_SMALLEST_VOCABULARY = 5
_LARGEST_LENGTH = 2**31


class Tokenizer(RawInput, Layer, type="Tokenizer"):
    """Turns texts into `{"input_ids", "attention_mask"}`, both int64 of shape `(batch, length)`.

    Make one with `fit` or `from_file`. It takes a list, array or column of strings, or one string
    as a batch of one. Shorter texts are padded on the right with `padding_id`, where the mask is 0.

    Texts may have any length, unless you ask for a `max_length` in tokens. Longer texts are then
    cut, with a warning. `too_long="cut"` drops the warning, and `"refuse"` raises an error instead.

    `definition` is the text of a `tokenizer.json`. It is saved in the model's file.

    >>> tokenizer = Tokenizer.fit(["a cat", "a cat sat"], vocab_size=20)
    >>> tokenizer.predict(["A cat sat", "cat"])["attention_mask"]
    array([[1, 1, 1, 1],
           [1, 1, 0, 0]])
    """

    definition: str
    _: KW_ONLY
    padding_id: Count = 0
    max_length: Annotated[Size, Max(_LARGEST_LENGTH)] | None = None
    too_long: TooLong = "warn"

    _raw_kind = "text"

    @classmethod
    def fit(
        cls,
        texts: Iterable[str],
        vocab_size: int = 8000,
        *,
        lowercase: bool = True,
        max_length: int | None = None,
        too_long: TooLong = "warn",
    ) -> Self:
        """Make a tokeniser by learning up to `vocab_size` words and parts of words from the texts.

        The same texts always give the same result. Ids 0, 1 and 2 stand for padding, for an unseen
        character, and for the start of a text.
        """
        if not isinstance(vocab_size, Integral) or vocab_size < _SMALLEST_VOCABULARY:
            raise SettingError(
                f"vocab_size: expected a whole number of at least {_SMALLEST_VOCABULARY}, "
                f"found {vocab_size!r:.60}"
            )
        listed = _as_texts(texts)
        if not any(map(str.strip, listed)):
            raise InputError("expected texts to learn a vocabulary from, found no words")
        definition = library.learned_definition(listed, int(vocab_size), lowercase)
        return cls(definition, max_length=max_length, too_long=too_long)

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        max_length: int | None = None,
        too_long: TooLong = "warn",
    ) -> Self:
        """Read a `tokenizer.json`. `max_length` defaults to the length at which that file cuts."""
        with naming_file(os.fspath(path), "read"):
            try:
                definition = Path(path).read_text("utf-8-sig")
                found = library.parsed(definition)
                limit = (found.truncation or {}).get("max_length") if max_length is None else None
                limit = None if (limit or 0) > _LARGEST_LENGTH else limit
                read = cls(definition, padding_id=library.padding_id_of(found), max_length=limit)
            except UnicodeDecodeError:
                raise FormatError("expected a tokenizer.json, found no UTF-8 text") from None
            except SettingError as error:
                raise FormatError(error.args[0]) from None
        if max_length is None and too_long == read.too_long:
            return read
        return read.replace(
            max_length=limit if max_length is None else max_length, too_long=too_long
        )

    def validate(self) -> None:
        with suppress(library.MissingLibraryError):  # the model can still be opened and inspected
            if self.padding_id >= self.vocab_size:
                raise SettingError(
                    f"padding_id: expected one of the tokenizer's {self.vocab_size} ids, "
                    f"found {self.padding_id}"
                )

    @property
    def vocab_size(self) -> int:
        """One more than the largest id, and so the size that an `Embedding` needs."""
        if "vocab_size" not in self._cache:
            ids = [*self._encoder().get_vocab().values(), *self._encoder().encode("").ids]
            self._cache["vocab_size"] = max(ids, default=-1) + 1
        return int(self._cache["vocab_size"])

    def forward(self, texts: Tensor) -> dict[str, Tensor]:
        if texts.dtype not in INTEGERS or (texts._shape is not None and texts.ndim != 2):
            raise InputError(f"expected texts, found numbers: {texts.dtype} {texts._shape}")
        ids = ops.astype(texts, "int64")
        is_token = ops.not_equal(ids, _NO_TOKEN)
        return {
            "input_ids": ops.where(is_token, ids, self.padding_id),
            "attention_mask": ops.astype(is_token, "int64"),
        }

    def _encoder(self) -> Any:
        if "encoder" not in self._cache:
            self._cache["encoder"] = library.ready_to_encode(self.definition, self.max_length)
        return self._cache["encoder"]

    def _encode(self, raw: Any) -> NDArray[Any]:
        rows = self._ids(_as_texts(raw))
        encoded = np.full((len(rows), max([1, *map(len, rows)])), _NO_TOKEN, np.int64)
        for row, ids in zip(encoded, rows):
            row[: len(ids)] = ids
        return encoded

    def _ids(self, texts: list[str]) -> list[list[int]]:
        encoder = self._encoder()
        with library.naming_damage(FormatError):
            encodings = encoder.encode_batch(texts)
        if self.max_length is not None and self.too_long != "cut":
            row = next((row for row, found in enumerate(encodings) if found.overflowing), None)
            if row is not None and self.too_long == "refuse":
                raise InputError(
                    f"row {row}: expected at most {self.max_length} tokens, found more in "
                    f"{texts[row][:40]!r}... Shorten the text, or allow cutting with "
                    'tokenizer.replace(too_long="cut"). When you convert a published model, give '
                    'too_long="cut" to from_pretrained, or --too-long cut to the command'
                )
            if row is not None:
                warnings.warn(
                    f"texts of more than {self.max_length} tokens are cut to that length. Give the "
                    'Tokenizer a larger max_length, or too_long="cut" to accept this',
                    MindLayersWarning,
                    2,
                )
        return [found.ids for found in encodings]

    def _encoded_form(self) -> tuple[Sequence[int | str | None], str]:
        return ("batch", None), "int64"

    def _samples(self, raw: Any) -> list[str]:
        texts = _as_texts(raw)
        if self.too_long == "refuse":  # before training starts, and by its row in the whole set
            self._ids(texts)
        return texts

    def _as_json(self, raw: Any) -> list[str]:
        return _as_texts(raw)

    def __repr__(self) -> str:
        if self._freed_at is not None:
            return super().__repr__()
        shown = {"vocab_size": self._cache.get("vocab_size"), **self._values(), "definition": None}
        listed = (f"{name}={value!r}" for name, value in shown.items() if value is not None)
        return f"Tokenizer({', '.join(listed)})"


def _as_texts(raw: Any) -> list[str]:
    """One string, or any list or column of them, as a list. Anything else is refused by its row."""
    if isinstance(raw, str) or (isinstance(raw, np.ndarray) and not raw.ndim):
        raw = [raw if isinstance(raw, str) else raw.item()]
    if len(shape := getattr(raw, "shape", ())) > 1:
        raise InputError(
            f"expected one column of texts, found a table of shape {shape}; pick the column, "
            'as in frame["text"]'
        )
    if isinstance(raw, Mapping | Set | bytes) or not isinstance(raw, Iterable):
        raise InputError(f"expected a text, or a list or column of texts, found {raw!r:.60}")
    texts = raw.to_pylist() if hasattr(raw, "to_pylist") else list(raw)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(
                f"row {row}: expected a text, found {text!r:.60}; "
                'leave out a row whose text is missing, or put "" in its place'
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(
                f"row {row}: expected valid Unicode, found {text!r:.60}; "
                "read its file with the right encoding"
            ) from None
    return list(map(str, texts))
