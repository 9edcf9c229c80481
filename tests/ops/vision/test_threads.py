import contextvars
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from mindlayers._errors import SettingError
from mindlayers._host import blas, threads
from mindlayers.compat.tuned.products import product, products


@pytest.fixture(autouse=True)
def two_threads():
    threads.set_threads(2)
    yield
    threads.set_threads(None)


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]}


def test_items_run_side_by_side_and_come_back_in_order():
    meeting = threading.Barrier(2, timeout=60)
    results = threads.run_parallel(lambda n: (meeting.wait(), n * n)[1], range(6))
    assert results == [0, 1, 4, 9, 16, 25]


def test_nested_work_stays_in_its_thread_and_sees_the_context():
    variable = contextvars.ContextVar("variable")
    variable.set("seen")
    meeting = threading.Barrier(2, timeout=60)

    def outer(_):
        meeting.wait()
        inner = threads.run_parallel(lambda _: threading.get_ident(), range(4))
        return set(inner) == {threading.get_ident()}, threads.available_threads(), variable.get()

    assert threads.run_parallel(outer, range(2)) == [(True, 1, "seen")] * 2
    assert threads.available_threads() == 2


@pytest.mark.skipif(not blas_threads(), reason="threadpoolctl cannot see this NumPy's BLAS")
def test_blas_is_limited_during_work_and_restored_even_after_an_error():
    with threadpool_limits(3, "blas"):
        assert threads.run_parallel(lambda _: blas_threads(), range(2)) == [{1}, {1}]
        with pytest.raises(ZeroDivisionError):
            threads.run_parallel(lambda n: 1 / n, [1, 0, 2])
        assert blas_threads() == {3}
        threads.set_threads(threads._blas_default() + 1)
        with threads.limited_blas():
            threads.run_parallel(abs, range(2))
            assert blas_threads() == {threads.get_threads()}
        assert blas_threads() == {3}


@pytest.mark.skipif(not blas_threads(), reason="threadpoolctl cannot see this NumPy's BLAS")
def test_blas_is_limited_and_restored_whichever_thread_opens_and_closes():
    before, block = blas_threads(), blas.BlasLimit(max(blas_threads()) + 1)
    with ThreadPoolExecutor(1) as other:
        block.__enter__()
        other.submit(block.__exit__).result()
        assert blas_threads() == before
        other.submit(block.__enter__).result()
        assert blas_threads() == {max(before) + 1}
        block.__exit__()
        assert blas_threads() == before


@pytest.mark.skipif(not blas_threads(), reason="threadpoolctl cannot see this NumPy's BLAS")
def test_a_product_keeps_to_one_thread_when_told_to(monkeypatch):
    seen, matmul = [], np.matmul
    monkeypatch.setattr(threads, "_blas_default", lambda: 3)
    monkeypatch.setattr(
        np, "matmul", lambda *a, **k: (seen.append(blas_threads()), matmul(*a, **k))
    )
    threads.set_threads(1)
    with threadpool_limits(3, "blas"):
        product(np.ones((300, 300)), np.ones((300, 300)))
    assert seen == [{1}]


def test_a_blas_with_a_limit_for_each_thread_is_limited_in_helpers_too(monkeypatch):
    local, meeting = threading.local(), threading.Barrier(2, timeout=60)
    library = blas._Library(lambda: getattr(local, "n", 8), lambda n: setattr(local, "n", n))
    monkeypatch.setattr(blas, "_libraries", lambda: blas._Libraries([], [library]))
    monkeypatch.setattr(threads, "_helpers", threads._Helpers())
    seen = threads.run_parallel(lambda _: (meeting.wait(), library.get_threads())[1], range(2))
    assert (seen, library.get_threads()) == ([1, 1], 8)


@pytest.mark.parametrize("rows", [3, 130])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_products_side_by_side_equal_numpys(count, rows):
    threads.set_threads(count)
    random = np.random.default_rng(0)
    g, weight, x = (random.standard_normal(s) for s in [(rows, 301), (301, 260), (rows, 260)])
    for found, expected in zip(products((g, weight), (g.T, x)), [g @ weight, g.T @ x], strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-11, strict=True)


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True])
def test_a_bad_count_is_refused(count):
    with pytest.raises(SettingError, match="at least 1"):
        threads.set_threads(count)
    assert threads.get_threads() == 2


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({}, None),
    ],
)
def test_container_quota(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.container_quota(str(tmp_path)) == cores


def output_of(script, **variables):
    environment = {n: v for n, v in os.environ.items() if n != "OMP_NUM_THREADS"} | variables
    command = [sys.executable, "-c", "from mindlayers._host.threads import *\n" + script]
    return subprocess.check_output(command, env=environment, text=True, timeout=120).strip()


def test_the_default_respects_omp_num_threads():
    assert output_of("print(get_threads())", OMP_NUM_THREADS="1,4") == "1"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_respects_affinity():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(get_threads())"
    )
    assert output_of(script, OMP_NUM_THREADS="nonsense") == "1"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_helpers_of_its_own():
    script = """
import os, threading
def meet():
    barrier = threading.Barrier(2, timeout=60)
    return sorted(run_parallel(lambda _: barrier.wait(), range(2)))
set_threads(2)
meet()
if os.fork() == 0:
    print(meet(), flush=True)
    os._exit(0)
os.wait()
"""
    assert output_of(script) == "[0, 1]"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((301, 200), (200, 150)),
        ((1, 700), (700, 901)),
        ((3, 150, 200), (200, 101)),
        ((1, 150, 200), (5, 200, 101)),
        ((1, 301, 200), (1, 200, 150)),
        ((70, 70), (70, 70)),
        ((0, 900), (900, 900)),
    ],
)
def test_a_product_cut_over_threads_equals_numpys(first, second):
    random = np.random.default_rng(0)
    a, b = random.standard_normal(first), random.standard_normal(second)
    np.testing.assert_allclose(product(a, b), a @ b, rtol=0, atol=1e-11, strict=True)
    out = np.empty_like(a @ b, order="F")
    assert product(a, b, out) is out
    np.testing.assert_allclose(out, a @ b, rtol=0, atol=1e-11)


@pytest.mark.parametrize("interrupted", range(4))
def test_ctrl_c_while_limiting_or_restoring_leaves_blas_as_it_was(monkeypatch, interrupted):
    counts, calls = {"shared": 8, "own": 8}, iter(range(99))

    def library(name):
        def set_threads(count):
            if next(calls) == interrupted:
                raise KeyboardInterrupt
            counts[name] = count

        return blas._Library(lambda: counts[name], set_threads)

    libraries = blas._Libraries([library("shared")], [library("own")])
    monkeypatch.setattr(blas, "_libraries", lambda: libraries)
    with pytest.raises(KeyboardInterrupt), threads.single_blas():
        pass
    assert (counts, blas.held_limit()) == ({"shared": 8, "own": 8}, None)


def test_ctrl_c_is_not_hidden_by_an_earlier_items_error():
    meeting = threading.Barrier(2, timeout=60)

    def fail(error):
        meeting.wait()
        raise error

    with pytest.raises(KeyboardInterrupt):
        threads.run_parallel(fail, [ValueError, KeyboardInterrupt])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_another_thread_makes_a_plan_can_predict():
    script = """
import os, signal, threading
import mindlayers as ml
ml.use_device("cpu")
tracing, forked = threading.Event(), threading.Event()
class Waiting(ml.Layer):
    def forward(self, x):
        if not tracing.is_set():
            tracing.set()
            forked.wait()
        return x * 2
model = Waiting()
threading.Thread(target=model.predict, args=([1.0],)).start()
tracing.wait()
if os.fork() == 0:
    signal.alarm(30)
    print(model.predict([3.0]), flush=True)
    os._exit(0)
forked.set()
os.wait()
"""
    assert output_of(script) == "[6.]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_until_blas_has_taken_its_limit_and_the_child_is_not_limited():
    script = """
import os, threading
from mindlayers._host import blas
calls, setting, forked = [], threading.Event(), threading.Event()
def set_threads(count):
    setting.set()
    if not calls:
        forked.wait(0.2)
    calls.append(count)
blas._libraries = lambda: blas._Libraries([blas._Library(lambda: 8, set_threads)], [])
threading.Thread(target=blas.BlasLimit(1).__enter__).start()
setting.wait()
if os.fork() == 0:
    print(calls, flush=True)
    os._exit(0)
forked.set()
os.wait()
"""
    assert output_of(script) == "[1, 8]"


def test_work_without_products_shares_the_pool_and_never_looks_for_blas():
    script = """
import sys, threading
set_threads(4)
pair = threading.Barrier(2, timeout=60)
def work(item):
    pair.wait()
    return item, threading.get_ident()
items, workers = zip(*run_in_threads(work, range(6), most_threads=2))
print(items, len(set(workers)), "threadpoolctl" in sys.modules)
"""
    assert output_of(script) == "(0, 1, 2, 3, 4, 5) 2 False"
