"""Every way in which a GPU can fail to work gives a fall back with its reason and remedy."""

import json
import os
import subprocess
import sys
import types
from contextlib import nullcontext

import numpy as np
import pytest

import mindlayers as ml
from mindlayers._backends import HOST, current_backend, host_only, select
from mindlayers._backends.cuda import probe
from mindlayers._cli.main import main


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


class CUBLASError(CUDARuntimeError):
    pass


class DynamicLibNotFoundError(RuntimeError):
    pass


class CompileException(Exception):
    pass


class WrongArray(np.ndarray):
    def get(self):
        return np.asarray(self) + 1


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    for module, name, value in [
        (select, "_process", select._Process()),
        (probe, "_backends", {}),
        (probe, "_failures", {}),
        (probe, "_cuda_of_driver", lambda: 13),
        (probe, "installed_cupy", lambda: {"cupy-cuda13x": "14.2.0"}),
    ]:
        monkeypatch.setattr(module, name, value)
    for name in "MINDLAYERS_DEVICE", "MINDLAYERS_TF32", "CUDA_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def mock_cupy(monkeypatch):
    def install(error=None, driver=13000, capability="90", version="14.2.0", free=0):
        calls = []

        def asarray(values):
            calls.append(values)
            if error is not None:
                raise error
            return values.view(WrongArray)

        def card(index):
            return type("Device", (nullcontext,), {"compute_capability": capability})()

        runtime = types.SimpleNamespace(
            getDevice=lambda: 0,
            getDeviceCount=lambda: 1,
            driverGetVersion=lambda: driver,
            memGetInfo=lambda: (free, 1 << 34),
        )
        cuda = types.SimpleNamespace(runtime=runtime, Device=card)
        module = types.SimpleNamespace(asarray=asarray, cuda=cuda, __version__=version)
        monkeypatch.setitem(sys.modules, "cupy", module)
        return calls

    return install


def assert_falls_back(reason, remedy):
    found = ml.current_device()
    assert found.name == "cpu" and current_backend().shares_host_memory
    assert reason in found.reason
    assert remedy in found.remedy
    with pytest.raises(ml.DeviceError) as caught:
        ml.use_device("cuda")
    assert reason in str(caught.value)
    assert remedy in str(caught.value)
    assert ml.current_device() is found


BAD_TARGET = CompileException("nvrtc: error: invalid value for --gpu-architecture (-arch)")
FAILURES = {
    "no driver": ({"error": CUDARuntimeError(35), "driver": 0}, "no NVIDIA driver", "install"),
    "old driver": ({"error": CUDARuntimeError(35), "driver": 12080}, "CUDA 12.8", "[cuda12]"),
    "no device": ({"error": CUDARuntimeError(100)}, "sees no GPU", "nvidia-smi"),
    "mismatch": ({"error": CUDARuntimeError(803)}, "does not match", "Reboot"),
    "fork": ({"error": CUDARuntimeError(3)}, "forked", "spawn"),
    "exclusive": ({"error": CUDARuntimeError(46)}, "exclusive", "cuda:N"),
    "no nvrtc": (
        {"error": DynamicLibNotFoundError('Failure finding "libnvrtc.so.13"')},
        "NVRTC",
        "[cuda13]",
    ),
    "no cublas": ({"error": ImportError("libcublas.so.13: cannot open")}, "cuBLAS", "[cuda13]"),
    "no curand": ({"error": ImportError("libcurand.so.10: cannot open")}, "cuRAND", "[cuda13]"),
    "no headers": ({"error": RuntimeError("Failed to find CUDA headers.")}, "headers", "[cuda13]"),
    "no header file": (
        {"error": CompileException('catastrophic error: could not open source file "cuda.h"')},
        "headers",
        "[cuda13]",
    ),
    "error after a warning": (
        {"error": CompileException("nvrtc: warning: sm_61 is deprecated\nerror: the cause")},
        "error: the cause",
        "show_config",
    ),
    "old card": ({"error": BAD_TARGET, "capability": "70"}, "(sm_70) is older", "[cuda12]"),
    "oldest card": ({"error": BAD_TARGET, "capability": "35"}, "(sm_35) is older", "sm_50 or"),
    "cublas with room": ({"error": CUBLASError(1), "free": 1 << 33}, "status 1", "show_config"),
    "new card": ({"error": BAD_TARGET, "capability": "120"}, "(sm_120) is newer", "[cuda13]"),
    "old cupy": ({"version": "13.6.0"}, "CuPy 13.6.0 is older", "[cuda13]"),
    "wrong answer": ({}, "wrong answer", "nvidia-smi"),
    "anything else": (
        {"error": OSError("odd\x1b[2J\nmore")},
        r"OSError: odd\x1b[2J)",
        "show_config",
    ),
}


@pytest.mark.parametrize("fault, reason, remedy", FAILURES.values(), ids=FAILURES)
def test_each_failure_has_its_reason_and_remedy(mock_cupy, fault, reason, remedy):
    mock_cupy(**fault)
    assert_falls_back(reason, remedy)


def test_hidden_cards_name_the_variable(mock_cupy, monkeypatch):
    mock_cupy(CUDARuntimeError(100))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_falls_back("CUDA_VISIBLE_DEVICES=''", "Unset")


def test_a_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_falls_back("CuPy is not installed", 'pip install "mindlayers[cuda13]"')


@pytest.mark.parametrize(
    "packages, driver, remedy",
    [
        ([], 12, 'Run pip install "mindlayers[cuda12]"'),
        ([], 14, 'Run pip install "mindlayers[cuda13]"'),
        ([], 11, "Update the NVIDIA driver"),
        (["cupy-cuda12x"], 13, 'Run pip install "mindlayers[cuda12]"'),
        (["cupy"], 12, 'pip install ".[cuda12]"'),
        (["cupy-cuda13x", "cupy-cuda12x"], 13, 'pip install ".[cuda13]"'),
    ],
)
def test_the_extra_suits_the_driver_and_adds_no_second_cupy(
    packages, driver, remedy, mock_cupy, monkeypatch
):
    mock_cupy(ImportError("libcublas.so: cannot open"))
    monkeypatch.setattr(probe, "installed_cupy", lambda: dict.fromkeys(packages, "14.2.0"))
    monkeypatch.setattr(probe, "_cuda_of_driver", lambda: driver)
    assert_falls_back("cuBLAS", remedy)


def test_a_broken_package(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise AttributeError('half installed')")
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(probe, "_has_driver", lambda: True)
    assert_falls_back("cannot be imported (AttributeError: half installed)", "new virtual")


@pytest.mark.parametrize(
    "error", [MemoryError(), CUDARuntimeError(2), *map(CUBLASError, (1, 3, 14))]
)
def test_a_full_card_is_not_hidden_by_a_fall_back(mock_cupy, error):
    mock_cupy(error)
    with pytest.raises(ml.DeviceError, match=r"out of memory.*MINDLAYERS_DEVICE=cpu"):
        ml.current_device()


def test_a_card_that_is_not_there(mock_cupy):
    mock_cupy()
    with pytest.raises(ml.DeviceError, match="no GPU number 1 among the 1"):
        ml.use_device("cuda:1")


def test_auto_probes_once_in_each_process(mock_cupy, monkeypatch):
    calls = mock_cupy(CUDARuntimeError(803))
    ml.use_device("auto")
    ml.use_device("auto")
    assert len(calls) == 1
    monkeypatch.setattr(os, "getpid", lambda: -1)
    ml.use_device("auto")
    assert len(calls) == 2


def test_with_no_driver_cupy_is_not_even_imported():
    script = """
import sys, mindlayers as ml
from mindlayers._backends.cuda import probe
probe.DRIVER_LIBRARY = "no-such-driver"
print(ml.current_device().reason, "cupy" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "no NVIDIA driver was found False\n"


def test_a_call_lasts_and_a_block_ends(mock_cupy):
    mock_cupy(CUDARuntimeError(100))
    ml.use_device("cpu")
    with pytest.raises(ZeroDivisionError), ml.use_device("auto") as inside:
        assert inside is ml.current_device()
        assert "sees no GPU" in inside.reason
        raise ZeroDivisionError
    after = ml.current_device()
    assert (after.name, after.reason) == ("cpu", "use_device asked for 'cpu'")


def test_the_environment_is_read_at_first_use(monkeypatch):
    monkeypatch.setenv("MINDLAYERS_DEVICE", " CPU ")
    assert ml.current_device().reason == "MINDLAYERS_DEVICE asked for 'cpu'"


def test_host_only_needs_no_device(monkeypatch):
    monkeypatch.setenv("MINDLAYERS_DEVICE", "nonsense")
    with host_only():
        assert current_backend() is HOST


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cpu:0", "cuda\n", "", 0, None])
def test_bad_names(name):
    with pytest.raises(ml.SettingError, match="use_device: expected a device"):
        ml.use_device(name)


@pytest.mark.parametrize("name", ["MINDLAYERS_DEVICE", "MINDLAYERS_TF32"])
def test_bad_variables(name, monkeypatch, capsys):
    monkeypatch.setenv(name, "tpu")
    assert main(["info"]) == 2
    assert f"{name}: expected" in capsys.readouterr().err


def test_info_prints_the_reason_and_the_remedy(mock_cupy, capsys):
    mock_cupy(CUDARuntimeError(803))
    assert main(["info"]) == 0
    found = ml.current_device()
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == [
        "device      cpu",
        f"reason      {found.reason}",
        f"remedy      {found.remedy}",
    ]
    assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["device"], report["reason"], report["remedy"]) == (
        "cpu",
        found.reason,
        found.remedy,
    )
    assert report["versions"]["numpy"] == np.__version__
