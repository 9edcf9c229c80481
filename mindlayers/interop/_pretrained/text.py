"""A published model's tokeniser, as a `Tokenizer` layer."""

from pathlib import Path
from typing import Any

import tokenizers
import transformers

from mindlayers._errors import FormatError
from mindlayers.interop._pretrained.files import read_json
from mindlayers.layers import Tokenizer

SAMPLES = ["Two  Cafés opened in 1999, didn't they?", "short one"]
_VOCABULARIES = "tokenizer.json", "vocab*", "*.model", "*.spm"
_NO_LIMIT = 10**9  # transformers writes a huge length where there is none


def load_tokenizer(folder: Path, config: Any) -> Any:
    """The tokeniser of transformers, or None if the folder has none."""
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        return None
    for name in "tokenizer_config.json", "special_tokens_map.json":
        read_json(folder / name)  # so that any damage is reported with the file's name
    return transformers.AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=False, local_files_only=True
    )


def context_length(config: Any) -> int | None:
    """The most positions that the model, or its decoder, has."""
    config = config.get_text_config(decoder=True)
    lengths = (getattr(config, f"max_{n}", 0) for n in ("target_positions", "position_embeddings"))
    return next((length for length in lengths if type(length) is int and length > 0), None)


def longest_text(theirs: Any, module: Any) -> int | None:
    """The most tokens that a text may have."""
    positions = context_length(module.config)
    if module.can_generate():
        return positions
    table: Any = getattr(
        getattr(module.base_model, "embeddings", None), "position_embeddings", None
    )
    if positions and getattr(table, "padding_idx", None) is not None:
        positions -= table.padding_idx + 1  # RoBERTa counts positions from there
    limits = [n for n in (positions, theirs.model_max_length) if n and n < _NO_LIMIT]
    return int(min(limits)) if limits else None


def tokenizer_layer(
    theirs: Any, config: Any, max_length: int | None, too_long: Any, lowercase: bool
) -> Tokenizer:
    """The layer, after checking that it gives the ids that transformers gives."""
    backend = tokenizers.Tokenizer.from_str(_backend_of(theirs).to_str())
    backend.no_padding()
    backend.no_truncation()
    if max_length and theirs.truncation_side == "left":
        backend.enable_truncation(max_length, direction="left")
    if lowercase:
        steps = [tokenizers.normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s is not None])
    # A decoder's classifier finds the end of each text by the padding id in its configuration.
    choices = getattr(config, "pad_token_id", None), theirs.pad_token_id, theirs.eos_token_id, 0
    padding = next(n for n in choices if type(n) is int and 0 <= n < backend.get_vocab_size())
    for text in SAMPLES:
        if backend.encode(text).ids != theirs(text.lower() if lowercase else text)["input_ids"]:
            raise _not_convertible(theirs)
    return Tokenizer(backend.to_str(), padding_id=padding, max_length=max_length, too_long=too_long)


def _backend_of(theirs: Any) -> Any:
    if hasattr(theirs, "backend_tokenizer"):
        return theirs.backend_tokenizer
    if not isinstance(theirs, transformers.Wav2Vec2CTCTokenizer):
        raise _not_convertible(theirs)
    # It gives an id for each letter.
    normalizers, space = tokenizers.normalizers, theirs.word_delimiter_token
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(theirs.get_vocab(), theirs.unk_token)
    )
    letters = [token for token in theirs.get_vocab() if len(token) == 1 and token.islower()]
    upper = [normalizers.Replace(c, c.upper()) for c in "abcdefghijklmnopqrstuvwxyz"]
    backend.normalizer = normalizers.Sequence(
        [normalizers.Replace(" ", space), *(upper if theirs.do_lower_case and not letters else ())]
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("."), "isolated")
    backend.decoder = tokenizers.decoders.CTC(theirs.pad_token, space, cleanup=True)
    return backend


def _not_convertible(theirs: Any) -> FormatError:
    return FormatError(
        f"its {type(theirs).__name__} does work in Python that a tokenizer.json cannot describe. "
        "Convert the network alone with from_torch, and give it token ids"
    )
