"""Builds CUDA kernels with g++, through a cache on disk that many processes may share."""

import ctypes
import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

from tests.gpu.cupy_on_cpu import card

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("CUPY_ON_CPU_CACHE") or HERE.parents[2] / ".cache" / "cupy_on_cpu")
SANITIZE = os.environ.get("CUPY_ON_CPU_SANITIZE") == "1"

_FLAGS = [
    *("-std=c++17", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-fwrapv", "-fno-gnu-unique"),
    *("-fno-exceptions", "-fno-rtti", "-fno-asynchronous-unwind-tables", "-U_FORTIFY_SOURCE"),
    *(("-fsanitize=address", "-g1") if SANITIZE else ()),
]
# Without -Og and -fwhole-program, g++ spends most of its time on functions that nothing calls.
_KERNEL_FLAGS = ["-Og", "-fwhole-program"]
_LINK_FLAGS = [
    *("-shared", "-nostdlib"),
    "-Wl,-Bsymbolic",  # or a kernel named "step" would bind to the C library's
    *(["-fuse-ld=gold"] if shutil.which("ld.gold") else []),
]
_CUPY_HEADER = re.compile(r'#include [<"]cupy/(\S+)[>"]')


@functools.cache
def scheduler():
    """The library that runs a kernel's threads, loaded so that every kernel can call it."""
    ctypes.CDLL("libm.so.6", os.RTLD_GLOBAL)
    return ctypes.PyDLL(library("scheduler.cpp"), os.RTLD_GLOBAL)


def library(file):
    """The path of a shared library that is built from a file beside this one."""
    return str(_build((HERE / file).read_text(), ".so", ["-O2", "-shared", "-x", "c++"]))


def compile_module(source, options=(), *, name_expressions=None, **ignored):
    """Stands in for `cupy.cuda.compiler._compile_module_with_cache`."""
    import cupy

    paths = [option for option in options if option.startswith("-I")]
    defines = [option for option in options if option.startswith("-D")]
    source, rank = _for_any_rank(_without_unused_complex(source))
    header = _precompiled_header(tuple(paths), tuple(dict.fromkeys(_CUPY_HEADER.findall(source))))
    source = re.sub(
        r"extern __shared__ ([\w :<>]+) (\w+)\[\];", r"\1* \2 = (\1*)emu_shared;", source
    )
    if name_expressions:
        names = {expression: f"instance{i}" for i, expression in enumerate(name_expressions)}
    else:
        names = {name: name for name in re.findall(r"__global__\s+void\s+(\w+)", source)}
    exports = "".join(f"\nEMU_EXPORT({name}, {kernel})" for kernel, name in names.items())
    flags = [*_KERNEL_FLAGS, *paths, *defines, *_LINK_FLAGS, "-include", str(header), "-x", "c++"]
    path = str(_build(source + exports, ".so", flags))
    ctypes.PyDLL(path)  # a missing symbol can be raised here, but not from the driver's callback
    module = cupy.cuda.function.Module()
    module.load_file(f"{path}:{rank}")
    module._set_mapping(names)
    return module


def _without_unused_complex(source):
    plain = source.replace("#include <cupy/complex.cuh>", "")
    return source if re.search("complex|thrust", plain) else plain


def _for_any_rank(source):
    """Rewrite an elementwise kernel with the types of any_rank.h, and give its rank too.

    Other kernels keep CuPy's types. So do those for which the arguments' exact sizes matter: under
    the sanitizer, and with so many arrays that they might not fit a launch's 4 KiB.
    """
    indexer = re.search(r"CIndexer<([0-4]), [01]> _ind\)", source)
    if indexer is None or SANITIZE or source.count("CArray<") > 16:
        return source, 0
    general = source.replace(indexer[0], "AnyIndexer _ind)")
    general = re.sub(
        rf"CArray<([^,]+), {indexer[1]}, [01], [01]> _raw_", r"AnyArray<\1> _raw_", general
    )
    is_elementwise = not re.search("CArray|CIndexer", general)
    return (general, int(indexer[1])) if is_elementwise else (source, 0)


@functools.cache
def _precompiled_header(paths, cupy_headers):
    text = (HERE / "shim.h").read_text() + (HERE / "any_rank.h").read_text()
    text += "".join(f"#include <cupy/{name}>\n" for name in cupy_headers)
    return _build(text, ".h.gch", [*_KERNEL_FLAGS, *paths, "-x", "c++-header"]).with_suffix("")


@functools.cache
def _toolchain():
    if not shutil.which("g++"):
        raise RuntimeError("the emulated card needs g++")
    compiler = subprocess.check_output(["g++", "-dumpfullversion", "-dumpmachine"], text=True)
    return compiler, version("cupy-cuda13x")


def _build(text, suffix, flags):
    name = hashlib.sha256(repr((text, _FLAGS, flags, _toolchain())).encode()).hexdigest()[:24]
    source, target = CACHE / f"{name}.h", CACHE / f"{name}{suffix}"
    if target.exists():
        return target
    CACHE.mkdir(parents=True, exist_ok=True)
    with source.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not target.exists():  # another process may have built it while this one waited
            source.write_text(text)
            _compile(source, target, flags)
    return target


def _compile(source, target, flags):
    card.counts["compiles"] += 1
    partial = target.with_suffix(".partial")
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    libraries = ["-lgcc"] if target.suffix == ".so" else []
    command = ["g++", *_FLAGS, *flags, source, "-o", partial, *libraries]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        errors = re.findall(".*error.*", done.stderr)[:6]
        raise RuntimeError("g++ refused a kernel:\n" + ("\n".join(errors) or done.stderr))
    partial.replace(target)
