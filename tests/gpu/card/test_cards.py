"""Which cards a process touches, and what a forked child is told."""

import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._cli.main import main

START = """
import sys, threading, cupy, numpy as np, mindlayers as ml
from tests.gpu.cupy_on_cpu import card
model, x = ml.layers.Linear(300, 300), np.ones((1, 300), np.float32)
"""


def on_three_cards(script, **variables):
    variables = os.environ | {"CUPY_ON_CPU_CARDS": "3", **variables}
    done = subprocess.run(
        [sys.executable, "-c", START + script], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0 and not done.stderr, done.stderr


@pytest.mark.parametrize(
    "variables",
    [{"MINDLAYERS_DEVICE": "cuda:2"}, {"MINDLAYERS_DEVICE": "auto", "MPI_LOCALRANKID": "5"}],
)
def test_choosing_a_card_touches_only_that_card(variables, emulated):
    script = """
y = model(x)
for work in y.numpy, lambda: [model.predict(x) for _ in range(4)], ml.trim_memory:
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
assert card.opened == {2} and str(ml.current_device()) == "cuda:2", card.opened
"""
    on_three_cards(script, **variables)


def test_the_users_own_card_stays_current_and_a_move_empties_the_old_one(emulated):
    script = """
cupy.cuda.Device(1).use()
def fails():
    try:
        model.predict(x[:, :2])
    except ml.InputError:
        assert cupy.cuda.Device().id == 1
def with_profiler():
    sys.settrace(lambda *_: None)
    model.predict(x)
    sys.settrace(None)
expected = model.predict(x)
for work in lambda: model(x).numpy(), lambda: ml.ops.arange(3), fails, with_profiler:
    work()
    assert cupy.cuda.Device().id == 1 and sys.gettrace() is sys.getprofile() is None
assert model.weight._data.device.id == 0
ml.use_device("cuda:2")
assert np.array_equal(model.predict(x), expected) and cupy.cuda.Device().id == 1
with cupy.cuda.Device(0):
    assert cupy.get_default_memory_pool().total_bytes() < 10_000
"""
    on_three_cards(script)


def test_a_forked_child_is_told_what_to_do():
    model, x = L.Linear(2, 2), np.ones((1, 2), np.float32)
    model.predict(x)

    def child():
        for name in "cuda", "auto", "cpu":
            with pytest.raises(ml.DeviceError, match=r'forked.*"spawn"'), ml.use_device(name):
                model.predict(x)
        with ml.use_device("auto") as device:
            assert device.name == "cpu" and L.Linear(2, 2).predict(x).shape == (1, 2)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_spawned_child_can_use_the_model():
    model, x = L.Linear(2, 2), np.ones((1, 2), np.float32)
    expected = model.predict(x)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(model.predict, (x,)), expected)


def test_verify_and_convert_upload_nothing(tmp_path, traffic):
    L.Linear(2, 2).save(source := str(tmp_path / "model.json"))
    with traffic() as seen:
        assert main(["verify", source]) == 0
        assert main(["convert", source, str(tmp_path / "weights.safetensors")]) == 0
    assert seen["uploads"] == 0
