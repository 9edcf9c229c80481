"""Reads what a user gives as a prompt: texts, conversations, ids, or an encoder's raw input."""

import os
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._generation import chat, text
from mindlayers._generation.network import DECODER_IDS, IDS, MASK, Network
from mindlayers._generation.settings import Settings
from mindlayers._module import calling
from mindlayers._module.raw_input import is_numeric

ANY_LANGUAGE = -1  # in a row of tokens, stands for the likeliest of the language tokens


class Prompts(NamedTuple):
    rows: list[list[int]]  # the tokens that each sequence starts with
    encoder_inputs: dict[str, NDArray[Any]]
    as_text: bool  # whether the answers are texts
    is_single: bool  # whether one prompt was given, and not a batch

    def sources(self, settings: Settings) -> list[list[int]]:
        """The ids that each sequence answers, if a rule needs them. Sound, say, has none."""
        if settings.encoder_repetition_penalty == 1 and not settings.encoder_no_repeat_ngram_size:
            return [[] for _ in self.rows]
        if IDS in (inputs := self.encoder_inputs):
            return _without_padding(inputs[IDS], inputs.get(MASK))
        return [[] if inputs else row for row in self.rows]


def read_prompts(prompt: Any, network: Network, settings: Settings) -> Prompts:
    if isinstance(prompt, Mapping) and _rank(prompt.get(IDS)) == 1:  # one tokenised text
        batch_of_one = {name: Tensor(row).numpy()[None] for name, row in prompt.items()}
        return read_prompts(batch_of_one, network, settings)._replace(is_single=True)
    if not network.has_encoder:
        if isinstance(prompt, Mapping) and IDS in prompt:
            if others := [name for name in prompt if name not in (IDS, MASK)]:
                raise InputError(
                    f"expected only {IDS!r} and {MASK!r}, found also {others!r:.80}: remove those"
                )
            return Prompts(_without_padding(prompt[IDS], prompt.get(MASK)), {}, False, False)
        return _read_tokens(prompt, network, settings)
    inputs, as_text, is_single = _encoder_inputs(prompt, network, settings)
    batches = {len(array) if array.ndim else None for array in inputs.values()}
    if len(batches) != 1 or (batch := batches.pop()) is None:
        shapes = {name: array.shape for name, array in inputs.items()}
        raise InputError(f"expected inputs with one row for each prompt, found {shapes}")
    if DECODER_IDS in inputs:
        rows = _without_padding(inputs.pop(DECODER_IDS), inputs.pop(f"decoder_{MASK}", None))
        return Prompts(rows, inputs, as_text, is_single)
    start = [ANY_LANGUAGE if token is None else token for token in settings.start_tokens]
    if not start or start[0] == ANY_LANGUAGE:
        raise InputError(
            "expected the tokens that the decoder starts with, found none: set "
            f"model.metadata['generation']['start_tokens'], or give {DECODER_IDS!r} in a dict"
        )
    return Prompts([list(start) for _ in range(batch)], inputs, as_text, is_single)


def _read_tokens(prompt: Any, network: Network, settings: Settings) -> Prompts:
    first = prompt
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if (
        is_numeric(first)
        or isinstance(first, Number)
        or (first is not prompt and first in ([], ()))
    ):
        is_single = _rank(prompt) == 1
        return Prompts(
            list(map(_ids, [prompt] if is_single else _rows(prompt))), {}, False, is_single
        )
    if network.tokenizer is None:
        raise InputError(f"expected ids, as this model has no Tokenizer, found {prompt!r:.60}")
    is_single = isinstance(prompt, str) or chat.is_conversation(prompt)
    given = [prompt] if is_single else prompt
    is_chat = isinstance(first, Mapping) and isinstance(given, list | tuple)
    if is_chat and not all(map(chat.is_conversation, given)):
        raise InputError("expected every conversation to be a list of messages, each one a dict")
    texts = chat.rendered(given, settings) if is_chat else given
    may_cut = network.has_encoder and network.tokenizer.too_long == "cut"
    return Prompts(
        text.encoded(network.tokenizer, texts, not is_chat, may_cut), {}, True, is_single
    )


def _encoder_inputs(
    prompt: Any, network: Network, settings: Settings
) -> tuple[dict[str, NDArray[Any]], bool, bool]:
    """The arrays by name, whether the answers are texts, and whether there is only one."""
    if isinstance(prompt, Mapping) and (network.reader is None or set(prompt) <= {*network.inputs}):
        inputs = {name: Tensor(array).numpy() for name, array in prompt.items()}
        if IDS in inputs and MASK in network.inputs:
            inputs.setdefault(MASK, np.ones(inputs[IDS].shape, np.int64))
        return inputs, False, False
    name = next((name for name in network.inputs if name != DECODER_IDS), IDS)
    if name == IDS or (network.reader is None and _holds_tokens(prompt)):
        rows, _, as_text, is_single = _read_tokens(prompt, network, settings)
        refuse_empty(rows)
        ids = np.full((len(rows), max(map(len, rows), default=1)), settings.padding_token or 0)
        mask = np.zeros_like(ids)
        for place, row in enumerate(rows):
            ids[place, : len(row)], mask[place, : len(row)] = row, 1
        if MASK not in network.inputs and not mask.all():
            raise InputError(f"expected prompts of one length, as the model takes no {MASK!r}")
        return {name: ids} | ({MASK: mask} if MASK in network.inputs else {}), as_text, is_single
    if is_numeric(prompt) and (network.reader is None or _rank(prompt) > 2):
        return {name: Tensor(prompt).numpy()}, False, False
    if network.reader is not None:
        found = network.reader.predict(prompt)
    else:  # a model that takes pictures prepares them itself
        found = calling.as_inputs(network.model, (prompt,), {})[0][0].numpy()
    named = found if isinstance(found, dict) else {name: found}
    used = {key: array for key, array in named.items() if key in network.inputs}
    return used, network.tokenizer is not None, is_one_input(prompt)


def is_one_input(raw: Any) -> bool:
    """Whether this is one clip or picture, and not a list or a column of them."""
    if isinstance(raw, str | Mapping) or not isinstance(raw, Iterable):
        return True
    return isinstance(first := next(iter(raw), None), Number) or (
        is_numeric(first) and not _rank(first)
    )


def _holds_tokens(prompt: Any) -> bool:
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else prompt
    return not isinstance(first, str | os.PathLike) and np.asarray(first).dtype.kind in "iu"


def _rank(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_rank(value[0]) if value else 0)
    return len(getattr(value, "shape", ()))


def _rows(batch: Any) -> list[Any]:
    if _rank(batch) != 2:
        raise InputError(f"expected ids of shape (batch, length), found {_rank(batch)} axes")
    return list(batch if isinstance(batch, list | tuple) else Tensor(batch).numpy())


def _ids(row: Any) -> list[int]:
    ids = Tensor(row).numpy()
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"expected a row of whole numbers as ids, found {ids.dtype} {ids.shape}")
    if ids.size and not 0 <= ids.min() <= ids.max() < 2**62:
        raise InputError(f"expected ids of tokens, found values from {ids.min()} to {ids.max()}")
    return list(ids.tolist())


def _without_padding(ids: Any, mask: Any) -> list[list[int]]:
    rows = list(map(_ids, _rows(ids)))
    if mask is None:
        return rows
    masks = _rows(mask)
    if list(map(len, masks)) != list(map(len, rows)):
        raise InputError(f"expected {MASK!r} to have the shape of {IDS!r}")
    return [[token for token, is_real in zip(*pair) if is_real] for pair in zip(rows, masks)]


def refuse_empty(rows: list[list[int]]) -> None:
    if [] in rows:
        raise InputError(f"prompt {rows.index([])}: expected at least one token, found none")
