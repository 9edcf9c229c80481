"""Texts to tokens, and tokens back to text as they arrive."""

from collections.abc import Sequence

from mindlayers._errors import FormatError, InputError
from mindlayers._generation.network import logits_among
from mindlayers._layer.layer import Layer
from mindlayers.layers._audio_clips import listed
from mindlayers.layers._tokenizer import Tokenizer, _as_texts
from mindlayers.layers._tokenizer_library import naming_damage

_CONTEXT = 8  # tokens of the prompt, which decide whether the first new one starts with a space
_UNFINISHED = "\ufffd"


def encoded(tokenizer: Tokenizer, texts: object, add_marks: bool, may_cut: bool) -> list[list[int]]:
    """The ids of each text. `add_marks` adds the tokeniser's own marks of a start or an end."""
    encoder, given = tokenizer._encoder(), _as_texts(texts)
    with naming_damage(FormatError):
        encodings = [encoder.encode(text, add_special_tokens=add_marks) for text in given]
    if not may_cut and any(encoding.overflowing for encoding in encodings):
        raise InputError(
            f"expected a prompt within the model's context length of {tokenizer.max_length} "
            "tokens, found a longer one: shorten it"
        )
    return [encoding.ids for encoding in encodings]


def transcripts(model: Layer, tokenizer: Tokenizer, clips: object) -> list[str]:
    """What a CTC model hears in each clip. They run one by one, as padding would change that."""
    rows = [logits_among(model.predict([clip]))[0].argmax(-1).tolist() for clip in listed(clips)]
    with naming_damage(FormatError):  # the tokeniser's decoder merges repeats and drops blanks
        return [tokenizer._encoder().decode(ids, skip_special_tokens=False) for ids in rows]


class Speller:
    """Gives the text that each token adds. A character of several tokens comes with its last."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._encoder = tokenizer._encoder()
        self._tokens = list(prompt[-_CONTEXT:])
        self._spelt = len(self._tokens)  # how many of them have been given as text

    def add(self, token: int) -> str:
        self._tokens.append(token)
        text = self.rest()
        if not text or text.endswith(_UNFINISHED):
            return ""
        del self._tokens[: self._spelt]
        self._spelt = len(self._tokens)
        return text

    def rest(self) -> str:
        """What has been held back."""
        with naming_damage(FormatError):
            before, after = map(self._encoder.decode, (self._tokens[: self._spelt], self._tokens))
        return str(after[len(before) :])
