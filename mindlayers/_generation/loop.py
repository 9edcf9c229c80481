"""Extends sequences a token at a time.

Sequences of similar lengths go in step, with no padding: while a longer prompt still has tokens of
its own, those are taken in place of the model's. So a batch suits any causal model.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from mindlayers._errors import InputError
from mindlayers._generation.cached import Scorer
from mindlayers._generation.network import Network
from mindlayers._generation.prompts import ANY_LANGUAGE, Prompts
from mindlayers._generation.sampling import Sampler, as_logits, constrain
from mindlayers._generation.settings import Settings

Column = list[int | None]  # one new token of each sequence, or None where it has ended


class Job(NamedTuple):
    network: Network
    settings: Settings
    sampler: Sampler
    most: int  # new tokens
    is_most_given: bool  # if not, generation just ends where the model's context does


class _Sequence:
    def __init__(self, prompt: list[int], source: list[int], chance: np.random.Generator) -> None:
        self.source = source
        self.tokens, self.prompt_length, self.chance = list(prompt), len(prompt), chance
        self.waiting: deque[int] = deque()  # new tokens that have not been given out
        self.has_ended = False

    def token_at(self, position: int, scores: np.ndarray, job: Job) -> int:
        """The prompt's own token, or else a new one. After the end, any token will do."""
        if position < self.prompt_length and self.tokens[position] == ANY_LANGUAGE:
            known = [token for token in job.settings.language_tokens if token < len(scores)]
            self.tokens[position] = max(known or range(len(scores)), key=scores.__getitem__)
        elif position >= self.prompt_length and not self.has_ended:
            logits, new = as_logits(scores), position - self.prompt_length
            constrain(logits, self.source, self.tokens, new, job.most - new, job.settings)
            self.tokens.append(token := job.sampler.choose(logits, self.chance))
            self.waiting.append(token)
            self.has_ended = token in job.settings.stop_tokens or new + 1 == job.most
        return self.tokens[min(position, len(self.tokens) - 1)]


def columns(job: Job, prompts: Prompts, seeds: np.random.SeedSequence) -> Iterator[Column]:
    """The first new token of every sequence, then the second, and so on."""
    chances = map(np.random.default_rng, seeds.spawn(len(prompts.rows)))
    sequences = list(map(_Sequence, prompts.rows, prompts.sources(job.settings), chances))
    groups = _similar(prompts.rows, job.most) if job.most else []
    runs = [
        _in_step(
            job,
            [sequences[row] for row in group],
            {name: array[group] for name, array in prompts.encoder_inputs.items()},
        )
        for group in groups
    ]
    for _ in zip_longest(*runs):
        yield [one.waiting.popleft() if one.waiting else None for one in sequences]


def _similar(rows: list[list[int]], spread: int) -> list[list[int]]:
    """Groups of rows, in which catching up takes fewer steps than a run of its own would."""
    groups: list[list[int]] = []
    for row in sorted(range(len(rows)), key=lambda row: len(rows[row])):
        if not groups or len(rows[row]) - len(rows[groups[-1][0]]) > spread:
            groups.append([])
        groups[-1].append(row)
    return groups


def _in_step(job: Job, group: list[_Sequence], inputs: dict[str, np.ndarray]) -> Iterator[None]:
    """Extend the sequences, and pause whenever each that goes on has a token waiting."""
    shared = min([*one.tokens, ANY_LANGUAGE].index(ANY_LANGUAGE) for one in group)
    tokens = np.array([one.tokens[:shared] for one in group], np.int64)
    scorer = Scorer(job.network, len(group), inputs)
    while not all(one.has_ended for one in group):
        try:
            scores = scorer(tokens)
        except InputError as error:
            if (limit := _context_length(job.network, tokens, inputs)) is None:
                raise
            if job.is_most_given or any(one.prompt_length > limit for one in group):
                raise InputError(
                    f"the model's context length is {limit} tokens, and it would have to read "
                    f"{tokens.shape[1]}: shorten the prompt, or lower max_new_tokens ({error})"
                ) from None
            break
        chosen = [one.token_at(tokens.shape[1], row, job) for one, row in zip(group, scores)]
        tokens = np.column_stack([tokens, chosen])
        while all(one.waiting or one.has_ended for one in group) and any(s.waiting for s in group):
            yield
    while any(one.waiting for one in group):
        yield


def _context_length(
    network: Network, tokens: np.ndarray, inputs: dict[str, np.ndarray]
) -> int | None:
    """The most tokens that the model reads, if it is only their number that it has refused."""

    def reads(length: int) -> bool:
        try:
            network.last_logits(np.full((len(tokens), length), tokens.max()), inputs)
        except InputError:
            return False
        return True

    length: int = tokens.shape[1]
    if length == 1 or reads(length) or not reads(1):
        return None
    if reads(length - 1):
        return length - 1
    return bisect_left(range(1, length), True, key=lambda n: not reads(n))
