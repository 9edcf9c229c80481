"""The settings in `metadata["generation"]`, which come with a published model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, get_type_hints

from mindlayers._errors import SettingError
from mindlayers.serialization.fields import Above, Count, Max, Size, checked_argument

Token = Annotated[Count, Max(2**62)]


@dataclass(frozen=True)
class Settings:
    context_length: Size | None = None  # the most tokens, those of the prompt included
    max_new_tokens: Count | None = None
    max_length: Size | None = None
    stop_tokens: tuple[Token, ...] = ()
    padding_token: Token | None = None
    # What a decoder starts with, after an encoder. None stands for the likeliest language.
    start_tokens: tuple[Token | None, ...] = ()
    language_tokens: tuple[Token, ...] = ()
    suppress_tokens: tuple[Token, ...] = ()
    begin_suppress_tokens: tuple[Token, ...] = ()
    bad_words_ids: tuple[tuple[Token, ...], ...] = ()
    repetition_penalty: Annotated[float, Above(0)] = 1.0
    no_repeat_ngram_size: Count = 0
    encoder_repetition_penalty: Annotated[float, Above(0)] = 1.0
    encoder_no_repeat_ngram_size: Count = 0
    sequence_bias: tuple[tuple[tuple[Token, ...], float], ...] = ()
    exponential_decay_length_penalty: tuple[Count, Annotated[float, Above(0)]] = (0, 1.0)
    min_length: Count = 0
    min_new_tokens: Count = 0
    forced_bos_token_id: Token | None = None
    forced_eos_token_id: Token | tuple[Token, ...] = ()
    blank_token: Token | None = None  # of a speech model that was trained with CTC
    chat_template: str | None = None
    special_tokens: dict[str, Any] = field(default_factory=dict)


def settings_in(metadata: Mapping[str, Any]) -> Settings:
    """Read the settings that `Settings` lists. Others, such as those of a beam search, are left."""
    given = metadata.get("generation", {})
    if not isinstance(given, Mapping):
        raise SettingError(f"metadata['generation']: expected a dict, found {given!r:.60}")
    return Settings(
        **{
            name: checked_argument(f"metadata['generation'][{name!r}]", given[name], annotation)
            for name, annotation in get_type_hints(Settings, include_extras=True).items()
            if given.get(name) is not None
        }
    )
