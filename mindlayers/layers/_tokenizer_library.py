"""All that mindlayers asks of the `tokenizers` library, which is imported on first use."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import orjson

from mindlayers._errors import MindLayersError, SettingError, printable

_OWN_TOKENS = _PADDING, _UNKNOWN, _START = "[PAD]", "[UNK]", "[CLS]"
_WORD_START = "▁"
_USUAL_PADDING = "[PAD]", "<pad>", "<|pad|>", "<|padding|>", "<|endoftext|>", "</s>"


class MissingLibraryError(MindLayersError, ImportError):
    """The `tokenizers` library is not installed, or is of a version that cannot be used."""


def _library() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise MissingLibraryError(
            "reading text needs the tokenizers library: install the 'text' extra, "
            'or run pip install "tokenizers<1"'
        ) from None
    if not tokenizers.__version__.startswith("0."):  # 1.0 has new names, and cannot learn tokens
        raise MissingLibraryError(
            f"reading text needs a tokenizers library before 1.0, found {tokenizers.__version__}: "
            'run pip install "tokenizers<1"'
        )
    return tokenizers


@contextmanager
def naming_damage(kind: type[MindLayersError]) -> Iterator[None]:
    """Turn the library's failures into errors of this kind.

    It raises a bare `Exception`, or it panics, which `except Exception` would not catch.
    """
    try:
        yield
    except (MindLayersError, MemoryError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        cause = printable(str(error)[:200])
        raise kind(
            f"the tokenizer is damaged, or is not in tokenizer.json's form: {cause}"
        ) from None


def parsed(definition: str) -> Any:
    """The library's tokenizer for the text of a `tokenizer.json`."""
    library = _library()
    with naming_damage(SettingError):
        _check_merges(orjson.loads(definition))
        return library.Tokenizer.from_str(definition)


def _check_merges(content: Any) -> None:
    """Refuse a merge that lacks its prefix. The library would end the whole process on some."""
    match content:
        case {"model": {"continuing_subword_prefix": str(prefix), "merges": list(merges)}} if (
            prefix
        ):
            for merge in merges:
                parts = merge.split(" ") if isinstance(merge, str) else merge
                if not parts[-1].startswith(prefix):
                    raise ValueError(f"the merge {merge!r} does not continue with {prefix!r}")


def padding_id_of(tokenizer: Any) -> int:
    """The id that the tokenizer pads with, or else that of a usual padding token, or else 0."""
    if tokenizer.padding is not None:
        return int(tokenizer.padding["pad_id"])
    usual = map(tokenizer.token_to_id, _USUAL_PADDING)
    return next((int(found) for found in usual if found is not None), 0)


def ready_to_encode(definition: str, max_length: int | None) -> Any:
    """A tokenizer that cuts at `max_length`, does not pad, and always gives the same ids."""
    tokenizer = parsed(definition)
    with naming_damage(SettingError):
        side = (tokenizer.truncation or {}).get("direction", "right")
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        added = len(tokenizer.encode(""))
        if max_length is not None:
            if max_length <= added:
                raise SettingError(
                    f"max_length: expected more than the {added} tokens that are added to every "
                    f"text, found {max_length}"
                )
            tokenizer.enable_truncation(max_length, direction=side)
    return tokenizer


def learned_definition(texts: Sequence[str], vocab_size: int, lowercase: bool) -> str:
    """Learn a byte-pair encoding of at most `vocab_size` tokens, as the text of its file."""
    library = _library()
    normalizers, splitters = library.normalizers, library.pre_tokenizers
    tokenizer = library.Tokenizer(library.models.BPE(unk_token=_UNKNOWN))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), *([normalizers.Lowercase()] if lowercase else [])]
    )
    tokenizer.pre_tokenizer = splitters.Sequence(
        [splitters.BertPreTokenizer(), splitters.Metaspace(_WORD_START)]
    )
    tokenizer.decoder = library.decoders.Metaspace(_WORD_START)
    alphabet = _alphabet(map(tokenizer.normalizer.normalize_str, texts))
    alphabet = alphabet[: vocab_size - len(_OWN_TOKENS)]
    trainer = library.trainers.BpeTrainer(
        # The library reserves memory for the whole vocabulary, which the texts may never fill.
        vocab_size=min(vocab_size, len(_OWN_TOKENS) + len(alphabet) + 18 * sum(map(len, texts))),
        special_tokens=list(_OWN_TOKENS),
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    # With a token at the start, even an empty text has one step for a network to read.
    tokenizer.post_processor = library.processors.TemplateProcessing(
        single=f"{_START} $A", special_tokens=[(_START, _OWN_TOKENS.index(_START))]
    )
    return str(tokenizer.to_str())


def _alphabet(texts: Iterator[str]) -> list[str]:
    """The characters, commonest first. The library's own choice among ties is not repeatable."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    letters = [letter for letter in counts if not letter.isspace() and letter != _WORD_START]
    return [_WORD_START, *sorted(letters, key=lambda letter: (-counts[letter], letter))]
