"""Every kernel compiles with NVIDIA's own compiler for three generations of card, unspilled.

Each file is compiled in every variant and for every generation. To try every pair of the two as
well, which takes three times as long, set MINDLAYERS_TEST_EVERY_PAIR=1.
"""

import itertools
import os
import re
from importlib.resources import files
from pathlib import Path

import cupy
import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_header_directory
from cupy_backends.cuda.libs import nvrtc

from mindlayers._backends import current_backend
from mindlayers._backends.cuda import fusion, launch, proofs
from mindlayers._backends.cuda.bfloat16 import BFLOAT16
from mindlayers._backends.cuda.overrides import copies
from mindlayers._backends.cuda.overrides.optimizers import CHUNK, NORM_CAPACITY, STEP_CAPACITY
from mindlayers._backends.cuda.rules import compile_rule
from mindlayers.compat.reference import activations, optimizers
from mindlayers.compat.reference.rounding import store_bfloat16

ARCHITECTURES = ["sm_75", "sm_80", "sm_90"]
CUPY_HEADERS = Path(cupy.__file__).parent / "_core/include"
HEADERS = [
    "--std=c++17",
    *(f"-I{CUPY_HEADERS / 'cupy/_cccl' / part}" for part in ("libcudacxx", "thrust", "cub")),
    f"-I{CUPY_HEADERS}",
    f"-I{find_nvidia_header_directory('cudart')}",
]
FILES = sorted(
    path.name
    for path in files("mindlayers._backends.cuda").joinpath("kernels").iterdir()
    if path.name.endswith(".cu")
)
VARIANTS = [("float16", "int32"), ("bfloat16", "int32"), ("float64", "int64")]
PAIRS = list(zip(VARIANTS, ARCHITECTURES))
if os.environ.get("MINDLAYERS_TEST_EVERY_PAIR") == "1":
    PAIRS = list(itertools.product(VARIANTS, ARCHITECTURES))
TAKE_BFLOAT16 = ["channel_norm", "columns", "compact", "layer_norm", "random", "softmax", "sums"]
FULLEST_ADAM = optimizers.Settings(
    0.1, 1.0, True, 0.1, 0.1, 0.1, beta1=0.9, beta2=0.9, amsgrad=True
)


def constants_of(file, precision, index):
    element, index = np.dtype(precision.replace("bfloat16", "float32")), np.dtype(index)
    is_compact = (file, precision) == ("optimizer.cu", "bfloat16")
    element = np.dtype("uint16") if is_compact else element
    rule = compile_rule(optimizers.adam_rule, FULLEST_ADAM, precision, 3, is_compact)
    own = {
        "channel_norm.cu": {"Variance": np.dtype("float64")},
        "compact.cu": {"Stored": np.dtype({2: "int8", 4: "uint16"}.get(element.itemsize, "e"))},
        "copies.cu": {"CHUNK": copies.CHUNK, "CAPACITY": copies.CAPACITY},
        "cross_entropy.cu": {"Label": index},
        "embedding.cu": {"Id": index},
        "indices.cu": {"Id": index},
        "optimizer.cu": {"CHUNK": CHUNK, "CAPACITY": STEP_CAPACITY, **rule.macros},
        "padding.cu": {"Bits": np.dtype(f"u{element.itemsize}"), "RANK": 4},
        "pooling.cu": {"Winner": np.dtype("uint8")},
        "softmax.cu": {"Mask": element if precision == "float16" else np.dtype(bool)},
        "sorting.cu": {"Key": launch.accumulator(element)},
        "squared_norm.cu": {"CHUNK": CHUNK, "CAPACITY": NORM_CAPACITY},
    }
    return {"Index": index, "T": element, **own.get(file, {})}


def assert_compiles_cleanly(source, architecture):
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    options = ["-ftz=true", "--device-as-default-execution-space", f"-arch={architecture}"]
    options += launch.OPTIONS
    try:
        nvrtc.compileProgram(
            program,
            [*HEADERS, *options, "--ptxas-options=-v", "--no-cache"],
        )
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    log = nvrtc.getProgramLog(program)
    nvrtc.destroyProgram(program)
    assert log.count("Compiling entry function") == source.count("__global__"), log
    assert set(re.findall(r"(\d+) bytes (?:spill stores|spill loads|stack frame)", log)) == {"0"}, (
        log
    )
    # A block of 256 threads has 65,536 registers, so any count can launch; this keeps two resident.
    assert max(map(int, re.findall(r"Used (\d+) registers", log))) <= 128, log


@pytest.mark.parametrize("precision, index, architecture", [(*one, other) for one, other in PAIRS])
@pytest.mark.parametrize("file", FILES)
def test_files(file, precision, index, architecture):
    assert_compiles_cleanly(
        launch.source(file, **constants_of(file, precision, index)), architecture
    )


@pytest.mark.parametrize("name", TAKE_BFLOAT16)
def test_files_with_bfloat16_in_two_bytes(name):
    constants = constants_of(f"{name}.cu", "bfloat16", "int32") | {"T": BFLOAT16}
    assert_compiles_cleanly(launch.source(f"{name}.cu", **constants), "sm_80")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_generated_kernel(architecture, monkeypatch):
    def chain(k, x, bias, flags):
        y = activations.activate(k, x + bias, "gelu") ** 1.5
        y = k.xp.where(flags | k.xp.isnan(y) | ~k.xp.isfinite(y), k.xp.log1p(abs(y)), k.xp.sign(y))
        return store_bfloat16(k, y), y.astype(np.float16), y.astype(np.int32)

    class Captured(Exception):
        pass

    def capture(source, *options, **keywords):
        raise Captured(source)

    k = current_backend().contexts["float32", False]
    arrays = cupy.empty((3, 4), "float16").T, cupy.empty(3, BFLOAT16), cupy.empty((), bool)
    monkeypatch.setattr(cupy.cuda.compiler, "_compile_module_with_cache", capture)
    with proofs.unguarded(), pytest.raises(Captured) as caught:
        fusion.Fused(chain)(k, *arrays)
    assert_compiles_cleanly(caught.value.args[0], architecture)


def test_no_product_is_fused_with_a_sum(monkeypatch):
    """g++ does not fuse them here, so only NVRTC's own output can show it."""

    class Captured(Exception):
        pass

    def capture(source, options, *rest, **keywords):
        raise Captured(source, options)

    def fuses(run, without=()):
        with proofs.unguarded(), pytest.raises(Captured) as caught:
            run()
        source, options = caught.value.args
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        options = [option for option in options if option not in (*without, *HEADERS)]
        nvrtc.compileProgram(program, [*HEADERS, *options, "-default-device", "-arch=compute_80"])
        # A product with no rounding mode may yet be fused by the assembler.
        return bool(re.search(rb"fma\.rn\.f64|mul\.f64", nvrtc.getPTX(program)))

    k, x = current_backend().contexts["float64", False], cupy.empty(3)
    monkeypatch.setattr(cupy.cuda.compiler, "_compile_module_with_cache", capture)
    chain = fusion.Fused(lambda k, a, b: a * a - b * b)
    assert fuses(lambda: chain(k, x, x), without=launch.OPTIONS)
    assert not fuses(lambda: chain(k, x, x))


def test_a_spill_would_be_noticed():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
      float held[64];
      _Pragma("unroll") for (int i = 0; i < 64; i++) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 64; i++) x[i] = held[63 - i];
    }"""
    with pytest.raises(AssertionError, match=r"[1-9]\d* bytes spill stores"):
        assert_compiles_cleanly(source, "sm_80")
