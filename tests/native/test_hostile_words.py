"""No call, however wrong, takes the engine outside an array. The sanitizers watch these tests.

Sizes come from users' files. So real calls are damaged here: the engine may decline each or give
any result, but it may not crash.
"""

import contextlib
import os

import numpy as np
import pytest

import mindlayers as ml
from mindlayers._backends.native.library import Declined
from mindlayers._backends.native.machine import Immediate
from mindlayers._backends.native.routine import Routine, new_store
from tests.cases import floats
from tests.native import test_kernels
from tests.native.test_programs import inverted_residual, random_graph

ROUNDS = int(os.environ.get("MINDLAYERS_FUZZ_ROUNDS", "2"))
NUMBERS = -(2**62), -(2**31), -7, -1, 0, 1, 2, 3, 5, 17, 255, 1000, 2**20, 2**31, 2**40, 2**62
KERNEL_TESTS = [
    test
    for name, test in vars(test_kernels).items()
    if name.startswith("test_") and test.__code__.co_varnames[: test.__code__.co_argcount] == ("c",)
]


def damaged_array(c, x):
    if x is None or c.pick(*[False] * 6, True):
        return c.pick(None, c.floats(*c.sizes(c.pick(0, 1, 2, 4), 7)))
    shape = list(x.shape)
    if shape:
        axis = c.rng.integers(len(shape))
        shape[axis] = max(
            0, shape[axis] + c.pick(-1, 1, -shape[axis] // 2, shape[axis], 1 - shape[axis])
        )
    shape = c.pick(shape, shape, shape, shape[::-1], shape[1:], [1, *shape], x.shape)
    values = c.rng.integers(-3, 300, shape).astype(c.pick(*[x.dtype] * 5, "f4", "i8", "u1", "f2"))
    return c.laid_out(values)


@pytest.mark.parametrize("test", KERNEL_TESTS, ids=lambda test: test.__name__)
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_damaged_operands(test, seed, monkeypatch):
    c, run, outcomes = test_kernels.Chance(1000 + seed), Immediate.run, []

    def damaging(self, name, arrays, integers=(), reals=()):
        for _ in range(12 if sum(x.size for x in arrays if x is not None) < 200_000 else 0):
            given, numbers = [x if x is None else x.copy("K") for x in arrays], list(integers)
            if numbers and c.pick(True, False):
                numbers[c.rng.integers(len(numbers))] = c.pick(*NUMBERS)
            else:
                place = c.rng.integers(len(given))
                given[place] = damaged_array(c, given[place])
            with contextlib.suppress(Declined, MemoryError):
                run(self, name, given, numbers[: c.pick(None, None, None, -1)], reals)
        outcomes.append(name)
        run(self, name, arrays, integers, reals)

    monkeypatch.setattr(Immediate, "run", damaging)
    with np.errstate(all="ignore"):
        test(test_kernels.Chance(seed))  # the true calls among them are still right
    ml.set_threads(None)
    assert outcomes


@pytest.mark.parametrize("seed", range(5 * ROUNDS))
def test_damaged_routines(seed, monkeypatch):
    c, with_constants, declined = test_kernels.Chance(seed), Routine.with_constants, []

    def damaging(routine, constants):
        def call(inputs, outputs, sizes):
            code = routine._code
            for _ in range(60):
                words = np.frombuffer(code, np.int64).copy()
                place = c.rng.integers(6, len(words))  # after the counts, which size the request
                words[place] = c.pick(words[place] + 1, words[place] - 1, *NUMBERS[:12])
                routine._code = words.tobytes()
                # A store holds addresses, which only the engine may write. No file can reach one.
                own = [
                    x.copy() if x.dtype.kind == "f" else new_store(routine._library)
                    for x in constants
                ]
                try:
                    with_constants(routine, own)(
                        [x.copy() for x in inputs], [y.copy() for y in outputs], sizes
                    )
                except (Declined, MemoryError):
                    declined.append(place)
            routine._code = code
            return with_constants(routine, constants)(inputs, outputs, sizes)

        return call

    monkeypatch.setattr(Routine, "with_constants", damaging)
    with ml.use_device("cpu"):
        model, x = (
            (random_graph(c.rng), floats(2, 4, 6, 6))
            if seed % 5
            else (inverted_residual(8), floats(1, 8, 70, 60))
        )
        model.predict(x)
    assert declined
