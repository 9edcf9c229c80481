"""The public function, which checks its arguments and gives the answers their form."""

from collections.abc import Iterator, Mapping, Sequence
from contextvars import Context, copy_context
from dataclasses import replace
from typing import Annotated, Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from mindlayers._backends import host_only
from mindlayers._context import scope
from mindlayers._core.random import next_noise_draw
from mindlayers._errors import InputError, SettingError
from mindlayers._generation.loop import Column, Job, columns
from mindlayers._generation.network import Network
from mindlayers._generation.prompts import Prompts, is_one_input, read_prompts, refuse_empty
from mindlayers._generation.sampling import Sampler
from mindlayers._generation.settings import Settings, Token, settings_in
from mindlayers._generation.text import Speller, transcripts
from mindlayers._layer.layer import Layer
from mindlayers._module import withheld
from mindlayers.serialization.fields import Above, Count, Max, Min, Size, checked_argument

_USUAL_NEW_TOKENS = 256


@overload
def generate(
    model: Layer,
    prompt: str | Sequence[Mapping[str, Any]],
    max_new_tokens: int | None = None,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Sequence[int] | None = None,
    stream: Literal[False] = False,
) -> str: ...
@overload
def generate(
    model: Layer,
    prompt: Any,
    max_new_tokens: int | None = None,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Sequence[int] | None = None,
    stream: Literal[True],
) -> Iterator[Any]: ...
@overload
def generate(
    model: Layer,
    prompt: Any,
    max_new_tokens: int | None = None,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Sequence[int] | None = None,
    stream: bool = False,
) -> NDArray[Any] | Any: ...
def generate(
    model: Layer,
    prompt: Any,
    max_new_tokens: int | None = None,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop_tokens: Sequence[int] | None = None,
    stream: bool = False,
) -> Any:
    """Continue a prompt, and give only the new part: a text for a text, or an array for ids.

    The prompt is a text, a list of chat messages, a row of ids, or a batch of any of these. For an
    encoder-decoder it is the encoder's input. With `stream`, the result is an iterator of pieces.

    With a `temperature` of 0 the likeliest token is taken. Otherwise one is drawn at random.
    `top_k` limits the draw to that many of the likeliest tokens, and `top_p` to the fewest whose
    probabilities add up to it. A sequence ends at one of the `stop_tokens`, which default to the
    model's own, or after `max_new_tokens`.

    >>> import numpy as np
    >>> from mindlayers import layers as L
    >>> counting = L.Embedding(5, 5, weight=9 * np.roll(np.eye(5), 1, axis=1))
    >>> generate(counting, [[0, 1], [3]], max_new_tokens=3)
    array([[2, 3, 4],
           [4, 0, 1]])
    """
    if not isinstance(model, Layer):
        raise SettingError(f"generate: expected a model, found {model!r:.60}")
    model._check_alive()
    withheld.check(model)
    sampler = Sampler(
        checked_argument("temperature", temperature, Annotated[float, Min(0), Max(1e30)]),
        checked_argument("top_k", top_k, Size | None),
        checked_argument("top_p", top_p, Annotated[float, Above(0), Max(1)] | None),
    )
    given = checked_argument("max_new_tokens", max_new_tokens, Count | None)
    seed = checked_argument("seed", seed, Count | None)
    network, settings = Network(model), settings_in(model.metadata)
    if stop_tokens is not None:
        settings = replace(
            settings, stop_tokens=checked_argument("stop_tokens", stop_tokens, tuple[Token, ...])
        )
    context = _context_for(model)
    if settings.blank_token is not None and network.tokenizer is not None:
        heard = context.run(transcripts, model, network.tokenizer, prompt)
        answer = heard[0] if is_one_input(prompt) else heard
        return iter([answer]) if stream else answer
    prompts = context.run(read_prompts, prompt, network, settings)
    refuse_empty(prompts.rows)
    job = Job(network, settings, sampler, _most_new(given, prompts, settings), given is not None)
    found = _within(context, columns(job, prompts, context.run(_seeds, seed, sampler)))
    if prompts.as_text:
        pieces = _as_texts(found, prompts, job)
        if stream:
            return (texts[0] for texts in pieces) if prompts.is_single else pieces
        answers = list(map("".join, zip([""] * len(prompts.rows), *pieces)))
        return answers[0] if prompts.is_single else answers
    padding = next(t for t in (settings.padding_token, *settings.stop_tokens, 0) if t is not None)
    ids = (np.array([padding if t is None else t for t in column], np.int64) for column in found)
    if stream:
        return (int(column[0]) for column in ids) if prompts.is_single else ids
    table = np.column_stack([np.empty((len(prompts.rows), 0), np.int64), *ids])
    return table[0] if prompts.is_single else table


def _seeds(seed: int | None, sampler: Sampler) -> np.random.SeedSequence:
    """Without a seed of its own, a call takes the next numbers after `mindlayers.seed`."""
    if seed is None and sampler.temperature:
        return np.random.SeedSequence(next_noise_draw(0)[:4])
    return np.random.SeedSequence(seed or 0)


def _context_for(model: Layer) -> Context:
    """Inference on the present device, for a stream that may be read under other conditions."""
    context = copy_context()
    for variable in scope.tape, scope.running, scope.deferral:
        context.run(variable.set, None)
    if model._host_only:
        context.run(host_only().__enter__)
    return context


def _within(context: Context, found: Iterator[Column]) -> Iterator[Column]:
    while (column := context.run(next, found, None)) is not None:
        yield column


def _most_new(given: int | None, prompts: Prompts, settings: Settings) -> int:
    longest, limit = max(map(len, prompts.rows), default=0), settings.context_length
    if limit is not None and longest + (1 if given is None else given) > limit:
        raise InputError(
            f"expected at most {limit} tokens, which is the model's context length, found "
            f"{longest} in the prompt and {given or 'more'} to come: shorten the prompt"
            + (f", or lower max_new_tokens to {limit - longest}" if longest < limit else "")
        )
    if given is not None:
        return given
    usual = settings.max_new_tokens or max((settings.max_length or 0) - longest, 0)
    return min(usual or _USUAL_NEW_TOKENS, (limit or 2**62) - longest)


def _as_texts(found: Iterator[Column], prompts: Prompts, job: Job) -> Iterator[list[str]]:
    """The text that each sequence gains, whenever any has gained some. Stop tokens are left out."""
    tokenizer, silent = job.network.tokenizer, (None, *job.settings.stop_tokens)
    assert tokenizer is not None
    spellers = [Speller(tokenizer, () if job.network.has_encoder else row) for row in prompts.rows]
    for column in found:
        pieces = ["" if t in silent else s.add(t or 0) for s, t in zip(spellers, column)]
        if any(pieces):
            yield pieces
    if any(pieces := [speller.rest() for speller in spellers]):
        yield pieces
