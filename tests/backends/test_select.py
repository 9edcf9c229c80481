"""A bare `use_device` sets the process, and a block sets only its own thread or task."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mindlayers as ml
from mindlayers._backends import Backend, current_backend, select
from mindlayers._backends.cuda import probe
from mindlayers._backends.numpy import NumpyBackend
from mindlayers._host.threads import run_parallel


class Card(NumpyBackend):
    """Passes for a GPU, and notes the products that it is asked for."""

    name = engine = "cuda"

    def __init__(self):
        self.products = []
        super().__init__({"matmul": lambda k, a, b: self.products.append(a.shape) or a @ b})

    def numbered(self, index):
        self.index = index
        return self


@pytest.fixture(autouse=True)
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(select, "_process", select._Process())
    monkeypatch.setattr(probe, "probe", lambda index, *_, **__: card.numbered(index or 0))
    monkeypatch.setenv("MINDLAYERS_DEVICE", "cpu")
    return card


def here():
    return str(ml.current_device())


def elsewhere():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(here).result()


def test_a_back_end_must_say_how_it_runs_kernels_and_takes_arrays():
    with pytest.raises(TypeError, match=r"_make_context.*adopt"):
        Backend()


def test_a_device_names_its_engine():
    for name, engine in ("cpu", "native"), ("numpy", "numpy"):
        with ml.use_device(name) as device:
            assert (device.name, device.engine) == ("cpu", engine)
    with ml.use_device("cuda") as device:
        assert device.engine == current_backend().engine == "cuda"


def test_a_bare_call_reaches_every_thread_whether_or_not_its_result_is_kept():
    ml.use_device("cuda")
    assert here() == elsewhere() == "cuda"
    kept = ml.use_device("cuda:1")
    assert elsewhere() == here() == "cuda:1"
    del kept
    assert here() == elsewhere() == "cuda:1"


def test_blocks_nest_and_stay_in_their_thread():
    ml.use_device("cuda:3")
    with ml.use_device("cuda:1"):
        with pytest.raises(KeyError), ml.use_device("cpu"):
            assert (here(), elsewhere()) == ("cpu", "cuda:3")
            raise KeyError
        assert (here(), elsewhere()) == ("cuda:1", "cuda:3")
    assert here() == "cuda:3"


def test_a_bare_call_inside_a_block_holds_there_and_afterwards():
    with ml.use_device("cuda"):
        ml.use_device("cuda:2")
        assert here() == elsewhere() == "cuda:2"
    assert here() == "cuda:2"


def test_another_thread_never_sees_a_block_that_is_about_to_start(monkeypatch):
    monkeypatch.setattr(select, "_TIME_TO_ENTER", 60)
    waiting = threading.Event()
    monkeypatch.setattr(select.time, "sleep", lambda _: waiting.set())
    block = ml.use_device("cuda")
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(here)
        assert waiting.wait(60)
        with block:
            assert seen.result() == "cpu"


def test_blocks_that_start_in_any_order_leave_the_process_as_it_was():
    first, second = ml.use_device("cuda:1"), ml.use_device("cuda:2")
    with first, second:
        assert here() == "cuda:2"
    assert here() == elsewhere() == "cpu"


def test_each_task_keeps_its_own_device():
    async def task(name):
        with ml.use_device(name):
            await asyncio.sleep(0)
            return here()

    async def both():
        return await asyncio.gather(task("cuda:1"), task("cuda:2"))

    assert asyncio.run(both()) == ["cuda:1", "cuda:2"]
    assert here() == "cpu"


def test_the_pools_threads_follow_the_block():
    both_at_work = threading.Barrier(2, timeout=60)

    def work(_):
        both_at_work.wait()
        return here()

    ml.set_threads(2)
    try:
        with ml.use_device("cuda"):
            assert run_parallel(work, [0, 1]) == ["cuda", "cuda"]
        assert run_parallel(work, [0, 1]) == ["cpu", "cpu"]
    finally:
        ml.set_threads(None)


def test_a_backward_pass_runs_where_its_forward_pass_ran(card):
    layer = ml.layers.Linear(3, 2)
    with ml.use_device("cuda"), ml.Tape() as tape:
        loss = layer(np.ones((4, 3), np.float32)).sum()
    assert card.products == [(4, 3)]
    gradients = tape.gradients(loss, layer.parameters())
    assert card.products == [(4, 3), (2, 4)]
    np.testing.assert_array_equal(gradients[layer.weight].numpy(), np.full((2, 3), 4))
    assert current_backend() is not card
