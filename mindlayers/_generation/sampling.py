"""Chooses the next token from its scores."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import InputError
from mindlayers._generation.settings import Settings
from mindlayers._tree import leaves

Scores = NDArray[np.floating[Any]]

_FIRST_GUESS = 256  # of how many tokens `top_p` keeps, which saves sorting the whole vocabulary
_MOST_GROWTH = 40.0  # the logarithm of a factor that outweighs any score, yet keeps it finite


def as_logits(scores: Scores) -> Scores:
    """A copy in at least float32, or the logarithms if the model gives probabilities."""
    logits = scores.astype(np.promote_types(scores.dtype, np.float32))
    if logits.min() >= 0 and abs(logits.sum() - 1) < 1e-2:
        with np.errstate(divide="ignore"):
            np.log(logits, out=logits)
    return logits


def constrain(
    logits: Scores,
    source: Sequence[int],
    tokens: Sequence[int],
    new: int,
    left: int,
    rules: Settings,
) -> None:
    """Apply a model's own rules in place, after `new` of the tokens and with `left` to come.

    `source` holds the prompt's ids, which are the encoder's if the model has one.
    """

    def among(ids: Any) -> list[int]:
        return [token for token in leaves(ids) if token < len(logits)]

    def ending(words: tuple[int, ...]) -> list[int]:
        """The last of these tokens, if the others have just come."""
        recent = tuple(tokens[max(0, len(tokens) - len(words) + 1) :])
        return among(words[-1:]) if recent == words[:-1] else []

    for words, bias in rules.sequence_bias:
        logits[ending(words)] += bias
    banned = [w for w in rules.bad_words_ids if len(w) != 1 or w[0] not in rules.stop_tokens]
    for row, penalty, size in (
        (source, 1 / rules.encoder_repetition_penalty, rules.encoder_no_repeat_ngram_size),
        (tokens, rules.repetition_penalty, rules.no_repeat_ngram_size),
    ):
        if penalty != 1:
            seen = logits[places := among(list(set(row)))]
            logits[places] = np.where(seen < 0, seen * penalty, seen / penalty)
        if size:
            banned += [tuple(row[i : i + size]) for i in range(len(row) - size + 1)]
    logits[[token for words in banned for token in ending(words)]] = -np.inf
    start, factor = rules.exponential_decay_length_penalty
    if factor != 1 and new > start:
        stops = [token for token in among(rules.stop_tokens) if np.isfinite(logits[token])]
        growth = math.expm1(min((new - start) * math.log(factor), _MOST_GROWTH))
        logits[stops] += np.abs(logits[stops]) * growth
    if len(tokens) < rules.min_length or new < rules.min_new_tokens:
        logits[among(rules.stop_tokens)] = -np.inf
    forced = among(rules.forced_eos_token_id) if left == 1 else []
    if not forced and len(tokens) == 1 and rules.forced_bos_token_id is not None:
        forced = among(rules.forced_bos_token_id)
    if forced:
        logits[:], logits[forced] = -np.inf, 0
    opened = rules.forced_bos_token_id is not None and len(tokens) - new == 1
    if new == int(opened):  # the first token that is freely chosen
        logits[among(rules.begin_suppress_tokens)] = -np.inf
    logits[among(rules.suppress_tokens)] = -np.inf


class Sampler(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None

    def choose(self, logits: Scores, chance: np.random.Generator) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise InputError(f"expected the model to give finite scores, found {logits[best]}")
        if not self.temperature:
            return best
        with np.errstate(all="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.temperature)
        if self.top_k is not None and self.top_k < len(weights):
            weights[logits < np.partition(logits, -self.top_k)[-self.top_k]] = 0
        ids = np.arange(len(weights)) if self.top_p in (None, 1) else self._nucleus(weights)
        ends = np.cumsum(weights[ids])
        return int(ids[np.searchsorted(ends, chance.random() * ends[-1], side="right")])

    def _nucleus(self, weights: Scores) -> NDArray[np.intp]:
        """The fewest likeliest tokens whose probabilities add up to `top_p`."""
        wanted, ids = weights.sum() * (self.top_p or 1), np.arange(len(weights))
        if len(weights) > _FIRST_GUESS:
            likeliest = np.argpartition(weights, -_FIRST_GUESS)[-_FIRST_GUESS:]
            ids = np.sort(likeliest) if weights[likeliest].sum() >= wanted else ids
        ids = ids[np.argsort(-weights[ids], kind="stable")]
        return ids[: np.searchsorted(np.cumsum(weights[ids]), wanted) + 1]
