"""The same tests on each instruction set that this processor has, and under the sanitizers."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from mindlayers._backends.native import build, library

ROOT = Path(__file__).parents[2]
TESTS = [f"tests/native/test_{name}.py" for name in ("kernels", "programs", "hostile_words")]


def run(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, "MINDLAYERS_DEVICE": "cpu", **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def run_tests(**variables):
    run("-m", "pytest", "-qxs", "-p", "no:cacheprovider", "-k", "not signal", *TESTS, **variables)


def narrower_sets():
    names = {"SSE2": "baseline", "AVX2": "avx2", "AVX-512": "avx512", "AVX-512 VNNI": None}
    widest = library.load().instruction_set
    return (
        list(names.items())[: list(names).index(widest)]
        if widest in names
        else [(widest, "baseline")]
    )


@pytest.mark.parametrize(("shown", "name"), narrower_sets())
def test_a_narrower_instruction_set(shown, name):
    assert f"uses {shown}\n" in run("-m", "mindlayers", "info", MINDLAYERS_INSTRUCTIONS=name)
    run_tests(MINDLAYERS_INSTRUCTIONS=name)


@pytest.mark.skipif(platform.system() != "Linux", reason="it preloads GCC's sanitizer for Linux")
def test_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    options = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -DCHECKED_MEMORY"
    build.build(tmp_path / "checked.so", ["gcc"], options=options.split())
    sanitizer = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    run_tests(
        MINDLAYERS_ENGINE_LIBRARY=str(tmp_path / "checked.so"),
        LD_PRELOAD=sanitizer,
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=512",
    )


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "was not built"), (b"text", "does not load")]
)
def test_without_the_library_numpy_runs_and_info_gives_the_remedy(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "engine.so").write_bytes(content)
    variables = {"MINDLAYERS_ENGINE_LIBRARY": str(tmp_path / "engine.so")}
    printed = run("-m", "mindlayers", "info", **variables)
    assert f"numpy: the compiled engine {cause}" in printed and "native.build" in printed
    code = "import mindlayers as ml; print(ml.layers.ReLU().predict([-1.0, 2.0]))"
    assert run("-c", code, **variables) == "[0. 2.]\n"


def test_a_library_that_is_older_than_its_sources_is_not_used(monkeypatch):
    monkeypatch.setattr(library.files, "fingerprint", lambda: -1)
    assert "older than its sources" in library.load.__wrapped__().reason


def test_a_missing_or_failing_compiler_is_an_error_that_setup_can_pass_over(tmp_path):
    for compiler in "no-such-compiler", "false":
        with pytest.raises(build.BuildError, match=compiler):
            build.build(tmp_path / "engine.so", [compiler])
    assert not list(tmp_path.iterdir())
