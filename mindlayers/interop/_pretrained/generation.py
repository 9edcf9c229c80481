"""A published model's settings for generating text, as plain values for its metadata."""

from pathlib import Path
from typing import Any

from mindlayers.interop._pretrained.files import read_json
from mindlayers.interop._pretrained.text import context_length

# The publisher's settings that are kept under their own names.
_KEPT = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "do_sample", "temperature"),
    *("top_k", "top_p", "num_beams", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "sequence_bias"),
    "exponential_decay_length_penalty",
)


def generation_settings(folder: Path, config: Any, tokenizer: Any) -> dict[str, Any]:
    given = read_json(folder / "generation_config.json") or read_json(folder / "config.json")

    def token(name: str) -> Any:
        found = given.get(name)
        if found is None:
            found = getattr(config.get_text_config(decoder=True), name, None)
        return None if found == -1 else found  # which some publishers write for no token

    stops = token("eos_token_id")
    settings = {
        "context_length": context_length(config),
        "stop_tokens": [stops] if isinstance(stops, int) else stops,
        "padding_token": token("pad_token_id"),
        **{name: given.get(name) for name in _KEPT},
    }
    if config.is_encoder_decoder:
        starts: Any = (
            token("decoder_start_token_id"),
            getattr(config, "decoder_start_token_id", None),
        )
        starts += (getattr(config, "start_token_id", None), token("bos_token_id"))
        start = next((found for found in starts if found is not None), None)
        settings |= {} if start is None else _opening(start, given)
    if tokenizer is not None:
        template = tokenizer.chat_template
        settings["chat_template"] = template.get("default") if type(template) is dict else template
        named = tokenizer.special_tokens_map.items()
        settings["special_tokens"] = {name: text for name, text in named if isinstance(text, str)}
    return {name: value for name, value in settings.items() if value not in (None, [], {})}


def _opening(start: int, given: dict[str, Any]) -> dict[str, Any]:
    """The tokens that the decoder starts with. None stands for Whisper's choice of a language."""
    languages = given.get("lang_to_id") or {}
    tokens = [start, *(token for _, token in sorted(given.get("forced_decoder_ids") or ()))]
    if languages:
        language = given.get("language")
        if language is not None:
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            code = TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>"))
            tokens[1:2] = [languages[f"<|{code}|>"]]
        tokens[1:2] = tokens[1:2] or [None]
        if given.get("task") or len(tokens) < 3:
            tokens[2:3] = [given["task_to_id"][given.get("task") or "transcribe"]]
    if given.get("no_timestamps_token_id") not in (None, *tokens):
        tokens.append(given["no_timestamps_token_id"])
    return {"start_tokens": tokens, "language_tokens": sorted(languages.values())}
