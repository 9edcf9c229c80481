"""Scores the next token from a cache of what the model has computed for the earlier ones."""

from __future__ import annotations

import logging
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._backends import current_backend, to_host
from mindlayers._compile.admission import Scope, compile_admission
from mindlayers._compile.executable import Executable
from mindlayers._context import scope
from mindlayers._core.op import OPS
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import IN_MEMORY, Array, dtype_of
from mindlayers._errors import InputError
from mindlayers._generation.incremental import Incremental, Witness
from mindlayers._generation.network import Network, logits_among
from mindlayers._generation.positions import COUNT, LENGTH, Uncacheable
from mindlayers._generation.stages import compile_stages, needed_steps
from mindlayers._host.threads import limited_blas
from mindlayers._ir.dims import evaluate, expression_of
from mindlayers._ir.guards import Guards
from mindlayers._ir.program import Program, Step, Value
from mindlayers._module import precision
from mindlayers._module.attributes import attributes_restored, has_custom_code
from mindlayers._module.tracing import trace_once

Inputs = Mapping[str, NDArray[Any]]

_BUCKET = 128  # positions; the buffers grow in steps, so that the step's shapes rarely change
_MOST_ROWS = 256  # of a prompt that are read in one call, which bounds the activations
_HIDING = 1e3  # a score this far below another gets a weight of exactly zero
_TRIED_LENGTHS = 3, 5, 6
_MOST_DECODERS = 8

_log = logging.getLogger("mindlayers")


def _sizes_of(inputs: Inputs) -> list[int]:
    return [size for array in inputs.values() for size in array.shape[1:]]


class Decoder:
    """A network, compiled to take a few tokens at a time. It keeps nothing between calls."""

    def __init__(self, network: Network, batch: int, inputs: Inputs) -> None:
        self.backend, self.batch = current_backend(), batch
        self.is_custom = has_custom_code(network.layer)
        program, self._scope = _traced(network, batch, inputs)
        self._admit = compile_admission(self._scope, None)
        ids, *given = program.values[: len(program.inputs)]
        if ids.spec.shape != (batch, LENGTH):
            raise Uncacheable("the model reads the length as a number")
        steps, logits = list(program.steps), logits_among(program.outputs)
        if network.mask:
            settings = {"shape": ids.spec.shape, "dtype": "int64"}
            steps.insert(0, Step(OPS["full"], (1,), settings, given.pop(0), "float32"))
        if type(logits) is not Value or len(logits.spec.shape or ()) != 3:
            raise Uncacheable("the model does not score each position")
        self.vocabulary = (logits.spec.shape or ())[2]
        pruned = Program(program.inputs, tuple(needed_steps(steps, logits, set())), logits)
        incremental = Incremental(pruned, ids)
        self.buffers, self.witnesses = incremental.buffers, list(incremental.witnesses)
        self.states = len(incremental.states)
        self._names = [str(COUNT), *self._scope.positions]
        self.stages = compile_stages(incremental, given, self._names, self.backend)

    def admits(self, length: int, inputs: Inputs) -> bool:
        """Whether the trace holds for these sizes. A length of 1 is special only in user code."""
        length = length if self.is_custom else max(length, 2)
        return self._admit(length, *_sizes_of(inputs)) is not None

    def sizes(self, count: int, length: int, inputs: Inputs) -> dict[str, int]:
        sizes = [length, *_sizes_of(inputs)]
        return dict(zip(self._names, [count, *(sizes[i] for i in self._scope.positions.values())]))


def _traced(network: Network, batch: int, inputs: Inputs) -> tuple[Program, Scope]:
    guards, taken = Guards(), [batch, *_sizes_of(inputs)]
    # A length that happened to equal another size might be taken for that size.
    length = guards.new_size(str(LENGTH), next(n for n in range(7, 99, 2) if n not in taken))
    sizes = [length, *(guards.new_size(f"#{i}", n) for i, n in enumerate(taken[1:]))]
    rest = iter(sizes[1:])
    symbolic = {
        name: Tensor._symbolic((len(x), *(next(rest) for _ in x.shape[1:])), dtype_of(x))
        for name, x in inputs.items()
    }
    tokens, mask = (Tensor._symbolic((batch, length), "int64") for _ in range(2))
    try:
        with attributes_restored(network.layer):
            arguments = network.arguments(tokens, mask, symbolic)
            program = trace_once(network.layer, *arguments, for_plan=True)
        return program, Scope([guards.settled(size) for size in sizes], guards.conditions())
    finally:
        guards.forget_sizes()


class Cache:
    """What a decoder has computed for one batch of sequences."""

    def __init__(
        self, decoder: Decoder, inputs: Inputs, context: list[Array] | None = None
    ) -> None:
        self._decoder, self._inputs = decoder, inputs
        self._read = self._capacity = 0
        self._tables: list[Array] = []
        self._buffers: list[Array] = [None] * len(decoder.buffers)
        if context is None:
            found = self._run(decoder.stages.context, list(inputs.values()), 0, 0)
            context = [x if x.flags.c_contiguous else x.copy(order="C") for x in found]
        self.context = context
        self._states = context[: decoder.states]

    def last_logits(self, tokens: NDArray[Any]) -> NDArray[Any]:
        """The scores of the token after these, which must continue those of the last call."""
        decoder, length = self._decoder, tokens.shape[1]
        if length > self._capacity:
            self._grow(length)
        while self._read < length:
            positions = np.arange(self._read, min(length, self._read + _MOST_ROWS))
            inputs = [tokens[:, positions], positions, *self.context[decoder.states :]]
            inputs += [*self._tables, *self._buffers, *self._states]
            logits, *rest = self._run(decoder.stages.step, inputs, len(positions), self._capacity)
            self._states, self._read = rest[: decoder.states], self._read + len(positions)
            for witness, array in zip(decoder.witnesses, rest[decoder.states :]):
                _check_future_is_hidden(witness, to_host(array), positions)
        return np.array(to_host(logits)[:, 0])

    def _run(self, stage: Executable, inputs: list[Array], count: int, length: int) -> list[Array]:
        sizes = self._decoder.sizes(count, length, self._inputs)
        with limited_blas():
            return stage([*inputs, *sizes.values()])

    def _tables_for(self, length: int) -> list[Array] | None:
        """None if the model cannot take this length, as when its table of positions is shorter."""
        decoder = self._decoder
        if not decoder.admits(length, self._inputs):
            return None
        try:
            tables = self._run(decoder.stages.tables, self.context[decoder.states :], 0, length)
            list(map(to_host, tables))  # a GPU reports a bad index only now
        except InputError:
            return None
        return [x if x.flags.c_contiguous else x.copy(order="C") for x in tables]

    def _grow(self, length: int) -> None:
        bucket = max(_BUCKET, 1 << length.bit_length() - 3) if length > _BUCKET else _BUCKET
        capacity = math.ceil(length / bucket) * bucket
        if (exact := self._tables_for(length)) is None:
            raise Uncacheable(f"the model has no positions for {length} tokens")
        if (tables := self._tables_for(capacity)) is None:
            longer = range(length + 1, capacity)
            capacity = length + bisect_left(longer, True, key=lambda n: self._tables_for(n) is None)
            tables = self._tables_for(capacity) or []
        for shorter in exact, self._tables:
            if not all(map(_is_prefix, shorter, tables)):
                raise Uncacheable("what the model does at a position depends on the whole length")
        sizes, xp = self._decoder.sizes(0, capacity, self._inputs), self._decoder.backend.xp
        for place, (value, axis) in enumerate(self._decoder.buffers):
            shape = [evaluate(expression_of(size), sizes) for size in value.spec.shape or ()]
            old, new = self._buffers[place], xp.zeros(shape, IN_MEMORY[value.spec.dtype])
            if old is not None:
                new[(*(slice(None),) * axis, slice(self._capacity))] = old
            self._buffers[place] = new
        self._tables, self._capacity = tables, capacity


def _is_prefix(shorter: Array, longer: Array) -> bool:
    first, second = to_host(shorter), to_host(longer)
    second = second[tuple(map(slice, first.shape))] if first.ndim == second.ndim else second
    rounding = 1e-6 if first.dtype.kind == "f" else 0
    return first.shape == second.shape and np.allclose(first, second, rounding, rounding)


def _check_future_is_hidden(witness: Witness, array: NDArray[Any], positions: NDArray[Any]) -> None:
    rows = np.moveaxis(array, (witness.queries, witness.keys), (-2, -1))
    shown = rows
    if witness.is_added:
        with np.errstate(all="ignore"):
            shown = (rows >= rows.max(-1, keepdims=True) - _HIDING) & (rows > -np.inf)
    if np.logical_and(shown, np.arange(rows.shape[-1]) > positions[:, None]).any():
        raise Uncacheable("a position reads later ones")


def _verify(network: Network, decoder: Decoder, inputs: Inputs, context: list[Array]) -> None:
    """Compare the decoder with the network's own `forward`, on a prompt and two more calls."""
    shape = decoder.batch, _TRIED_LENGTHS[-1]
    tokens = np.random.default_rng(0).integers(0, decoder.vocabulary, shape)
    args, named = network.arguments(tokens, np.ones_like(tokens), inputs)
    with attributes_restored(network.layer), limited_blas():
        expected = logits_among(network.layer(*args, **named)).numpy().astype(np.float64)
    finite = expected[np.isfinite(expected)]
    tolerance = 5e-2 if precision.has_halves(network.layer) else 2e-4
    cache = Cache(decoder, inputs, context)
    for length in _TRIED_LENGTHS:
        found, wanted = cache.last_logits(tokens[:, :length]), expected[:, length - 1]
        if not np.allclose(found, wanted, 0, tolerance * np.abs(finite).max(initial=0)):
            raise Uncacheable("the derived step does not give what the whole sequence gives")


class Scorer:
    """Gives the scores of each next token: from a cache if that is right, or else from scratch."""

    def __init__(self, network: Network, batch: int, inputs: Inputs) -> None:
        self._network, self._inputs = network, inputs
        self._cache: Cache | None = None
        self._decoder: Decoder | None = None
        known = _decoders_of(network.model)
        key = batch, *((name, x.ndim, x.dtype) for name, x in inputs.items())
        fitting = [d for k, d in known if k == key and (d is None or d.admits(2, inputs))]
        try:
            if not fitting:
                self._decoder = Decoder(network, batch, inputs)
                self._cache = Cache(self._decoder, inputs)
                _verify(network, self._decoder, inputs, self._cache.context)
                known[:] = [(key, self._decoder), *known[: _MOST_DECODERS - 1]]
            elif (decoder := fitting[0]) is not None:
                self._decoder, self._cache = decoder, Cache(decoder, inputs)
        except Exception as error:  # if the fault is real, the whole forward raises it again
            self._give_up(error)
            if isinstance(error, Uncacheable):
                known[:] = [(key, None), *known[: _MOST_DECODERS - 1]]

    def __call__(self, tokens: NDArray[Any]) -> NDArray[Any]:
        decoder = self._decoder
        if self._cache and decoder and decoder.admits(tokens.shape[1], self._inputs):
            try:
                logits = self._cache.last_logits(tokens)
                if np.isfinite(logits.max(-1)).all():  # `predict` mends an overflow of 16 bits
                    return logits
                raise Uncacheable("the scores are not finite")
            except (Uncacheable, InputError) as error:
                self._give_up(error)
        return self._network.last_logits(tokens, self._inputs)

    def _give_up(self, error: Exception) -> None:
        current_backend().raise_if_out_of_memory(error)
        _log.info("generate computes the whole sequence for each token: %s", error)
        self._cache = None


def _decoders_of(layer: Any) -> list[tuple[Sequence[Any], Decoder | None]]:
    """The verified decoders, newest first. None stands for calls that cannot be cached."""
    if has_custom_code(layer) or scope.keeps_dropout.get():
        return []  # a user's `forward` may read anything, so it is traced for every call
    now = current_backend(), scope.Changes.values
    if layer._cache.get("decoders", (None,))[0] != now:
        layer._cache["decoders"] = now, []
    found: list[tuple[Sequence[Any], Decoder | None]] = layer._cache["decoders"][1]
    return found
