"""The emulated card catches the faults that it is there to catch."""

import platform
import subprocess
import sys

import cupy
import numpy as np
import pytest

from mindlayers._backends.cuda import launch
from tests.gpu.launcher import environment

pytestmark = pytest.mark.usefixtures("emulated")


def run(body, threads, *arguments):
    source = f'extern "C" __global__ void planted(float* x) {{ {body} }}'
    cupy.RawKernel(source, "planted")((1,), (threads,), arguments)


@pytest.mark.parametrize("barrier", [0, 1])
def test_a_missing_barrier_changes_a_result(barrier, emulated, monkeypatch):
    single = np.dtype("float32")
    whole = launch.source("softmax.cu", Index=np.dtype("int32"), T=single, Mask=single)
    parts = whole.split("__syncthreads();")
    broken = "__syncthreads();".join(parts[: barrier + 1]) + "__syncthreads();".join(
        parts[barrier + 1 :]
    )
    gradient, y = np.random.default_rng(0).random((2, 3, 2000), np.float32)
    expected = (gradient - (gradient * y).sum(1, keepdims=True)) * y

    def is_right(source, backwards):
        monkeypatch.setattr(emulated, "backwards", backwards)
        arrays = cupy.asarray(gradient), cupy.asarray(y), cupy.empty(y.shape, y.dtype)
        cupy.RawKernel(source, "softmax_backward")((1,), (256,), (*arrays, *np.int32([3, 2000, 0])))
        return np.allclose(arrays[2].get(), expected, rtol=1e-4)

    assert is_right(whole, False) and is_right(whole, True)
    assert not (is_right(broken, False) and is_right(broken, True))


def test_a_race_shows_in_the_other_order(emulated, monkeypatch):
    winners = []
    for backwards in False, True:
        monkeypatch.setattr(emulated, "backwards", backwards)
        run("x[0] = threadIdx.x;", 64, x := cupy.zeros(1, np.float32))
        winners.append(x.item())
    assert winners == [63, 0]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is made to flush")
def test_subnormals_are_flushed_inside_a_kernel_alone():
    tiny = np.float32([1e-40, 1e-37])
    assert (cupy.asarray(tiny) * 2).get().tolist() == [0, tiny[1] * 2]
    assert tiny[0] * 2 > 0


def test_a_deadlock_raises_and_the_card_goes_on():
    x = cupy.zeros(1, np.float32)
    with pytest.raises(RuntimeError, match="planted deadlocked"):
        run("if (threadIdx.x % 2) __syncthreads(); else __syncwarp(); x[0] = 9;", 32, x)
    assert (x + 1).item() == 1


def test_too_large_a_block_raises():
    with pytest.raises(RuntimeError, match="a shape that a GPU refuses"):
        run("", 2048, cupy.zeros(1, np.float32))


def test_a_hidden_read_is_counted(traffic):
    x = cupy.asarray([1.0])
    with traffic() as seen:
        assert x[0]
    assert (seen["downloads"], seen["syncs"]) == (1, 1)


def test_the_sanitizer_catches_a_write_one_element_past_the_end():
    script = """
import cupy
source = 'extern "C" __global__ void overrun(float* x) { x[threadIdx.x] = 1; }'
cupy.RawKernel(source, "overrun")((1,), (6,), (cupy.empty(5, "float32"),))
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment(sanitize=True), capture_output=True, text=True)
    assert done.returncode != 0
    assert "heap-buffer-overflow" in done.stderr


def captured(work):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


def test_a_graph_freezes_addresses_and_values_and_runs_nothing_at_first():
    weight, rate, on_card = cupy.zeros(1, np.float32), np.ones(1, np.float32), cupy.ones(1, "f")
    source = """extern "C" __global__ void planted(float* x, float rate, float* on_card) {
      *x += rate + *on_card;
    }"""
    kernel = cupy.RawKernel(source, "planted")
    graph = captured(lambda: kernel((1,), (1,), (weight, rate, on_card)))
    assert weight.item() == 0
    rate[0], recorded, weight = 10, weight, cupy.zeros(1, np.float32)
    on_card.fill(100)
    graph.launch()
    assert (recorded.item(), weight.item()) == (101, 0)


def test_a_capture_refuses_what_a_real_one_does():
    x = cupy.ones((2, 2), np.float32)
    for work in x.get, lambda: x @ x, lambda: cupy.cuda.get_current_stream().synchronize():
        with pytest.raises(RuntimeError, match=r"(?i)captur"):
            captured(work)
