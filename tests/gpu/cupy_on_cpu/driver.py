"""Host versions of the CUDA runtime and driver calls that CuPy makes."""

import ctypes
import itertools
import threading
import time

from cupy_backends.cuda.api import driver, runtime

from tests.gpu.cupy_on_cpu import card, compiler, graphs

MEMORY = 16 << 30
_HOST_TO_DEVICE, _DEVICE_TO_HOST = 1, 2
_ATTRIBUTES = {75: 9, 76: 0, 16: 132}  # sm_90, with 132 multiprocessors
_C_TYPES = {
    "PyObject *": ctypes.py_object,
    "float": ctypes.c_float,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
}
_LAUNCH_FAULTS = {
    1: "deadlocked: its threads wait at different barriers",
    2: "was launched with a shape that a GPU refuses",
}

_libc = ctypes.CDLL(None)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_libraries, _kernels, _event_times = [], [], {}
_pinned = {}  # start -> size
_handles = itertools.count(100)


class _PerThread(threading.local):
    card = 0
    has_context = False


_thread = _PerThread()


def install():
    nothing = _returns(None)
    _replace(
        runtime,
        getDevice=lambda *_, thread=_thread: thread.card,
        getDeviceCount=lambda *_: card.number_of_cards,
        driverGetVersion=_returns(13000),
        deviceGetAttribute=lambda key, *_: _ATTRIBUTES.get(key, 0),
        getDeviceProperties=_returns({"name": b"CuPy on the CPU", "warpSize": 32}),
        memGetInfo=_returns((MEMORY, MEMORY)),
        pointerGetMemoryType=_returns(0),
        malloc=_allocate,
        hostAlloc=_allocate_pinned,
        free=_free,
        freeHost=_free,
        memcpy=_copy,
        memcpyAsync=_copy_on_stream,
        memset=lambda *given: _fill(*given[:3], 0),
        memsetAsync=_fill,
        streamCreate=_new_handle,
        streamCreateWithFlags=_new_handle,
        streamCreateWithPriority=_new_handle,
        streamIsCapturing=graphs.is_capturing,
        streamBeginCapture=graphs.begin_capture,
        streamEndCapture=graphs.end_capture,
        graphInstantiate=lambda graph, *_: graph,
        graphLaunch=graphs.launch,
        graphDestroy=nothing,
        graphExecDestroy=graphs.destroy,
        streamWaitEvent=_counts("stream_waits"),
        eventCreateWithFlags=_new_handle,
        eventQuery=_returns(0),
        eventRecord=_record,
        eventElapsedTime=lambda start, end, *_: 1e3 * (_event_times[end] - _event_times[start]),
        eventDestroy=lambda event, *_, times=_event_times: times.pop(event, None),
        deviceSynchronize=_counts("syncs"),
        streamSynchronize=_wait_for,
        eventSynchronize=_counts("syncs"),
        setDevice=_select,
        streamDestroy=nothing,
        _ensure_context=nothing,
    )
    _replace(driver, moduleLoad=_load, moduleGetFunction=_get_function, moduleUnload=nothing)
    _replace(driver, ctxGetCurrent=lambda *_: int(_thread.has_context))
    # A ctypes callback cannot raise, so launches go through a C function that does it instead.
    scheduler = compiler.scheduler()
    scheduler.emu_set_launcher(_callback(driver, "launchKernel", _launch))
    _set_pointer(driver, "launchKernel", scheduler.emu_launch_or_raise)


def _replace(module, **functions):
    for name, function in functions.items():
        _set_pointer(module, name, _callback(module, name, function))
        setattr(module, name, function)


def _callback(module, name, function):
    signature = _capsule_name(module.__pyx_capi__[name]).decode()
    result, parameters = signature.replace(" __pyx_skip_dispatch", "").rstrip(")").split("(")
    types = [_C_TYPES.get(p, ctypes.c_void_p) for p in parameters.split(", ") if p != "void"]
    return _immortal(ctypes.PYFUNCTYPE(_C_TYPES[result.strip()], *types)(function))


def _set_pointer(module, name, function):
    signature = _immortal(_capsule_name(module.__pyx_capi__[name]))
    pointer = ctypes.cast(function, ctypes.c_void_p)
    module.__pyx_capi__[name] = _new_capsule(pointer, signature, None)


def _immortal(value):
    """CuPy frees arrays while Python shuts down, when module globals have gone."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _returns(value):
    return lambda *_: value


def _counts(name):
    return lambda *_: card.counts.update([name])


def _new_handle(*_):
    return next(_handles)


def _select(number, *_, thread=_thread, opened=card.opened):
    """As in CUDA 12 and later, choosing a card opens a context on it."""
    thread.card, thread.has_context = number, True
    opened.add(number)


def _wait_for(stream, *_):
    graphs.spoil(stream)
    card.counts["syncs"] += 1


def _record(event, *_):
    _event_times[event] = time.perf_counter()


def _allocate(size, *_):
    _select(_thread.card)
    pointer = ctypes.c_void_p()
    _libc.posix_memalign(ctypes.byref(pointer), ctypes.c_size_t(512), ctypes.c_size_t(size))
    return ctypes.memset(pointer, 0xFF, size)  # fresh memory reads as NaN


def _allocate_pinned(size, *_):
    pointer = _allocate(size)
    _pinned[pointer] = size
    card.counts["pinned_bytes"] += size
    return pointer


def _free(pointer, *_, free=_libc.free, wrap=ctypes.c_void_p, pinned=_pinned):
    pinned.pop(pointer, None)
    free(wrap(pointer))


def _copy(target, source, size, kind, *_):
    if kind == _HOST_TO_DEVICE:
        card.counts.update(uploads=1, uploaded_bytes=size)
        # CUDA waits for the stream before it copies from memory that could be paged out.
        if not any(start <= source < start + length for start, length in _pinned.items()):
            card.counts["syncs"] += 1
    elif kind == _DEVICE_TO_HOST:
        card.counts["downloads"] += 1
    else:
        card.counts["device_copies"] += 1
    ctypes.memmove(target, source, size)


def _copy_on_stream(target, source, size, kind, stream, *_):
    if not graphs.record(stream, ctypes.memmove, target, source, size):
        card.counts["side_stream_copies"] += stream >= 100
        _copy(target, source, size, kind)


def _fill(pointer, value, size, stream, *_):
    if not graphs.record(stream, ctypes.memset, pointer, value, size):
        card.counts["fills"] += 1
        ctypes.memset(pointer, value, size)


def _load(name, *_):
    path, _, rank = name.rpartition(":")  # as `compiler.compile_module` names it
    # PyDLL keeps the GIL, as the scheduler runs one launch at a time.
    _libraries.append((ctypes.PyDLL(path), int(rank)))
    return len(_libraries)


def _get_function(module, name, *_):
    (library, rank), sizes = _libraries[module - 1], (ctypes.c_size_t * 1024)()
    count = getattr(library, f"emu_sizes_{name}")(sizes)
    _kernels.append((name, getattr(library, f"emu_{name}"), sizes[:count], rank))
    return len(_kernels)


def _launch(handle, *arguments):
    name, kernel, sizes, rank = _kernels[handle - 1]
    shape, (shared, stream, parameters) = (ctypes.c_uint * 7)(*arguments[:6], rank), arguments[6:9]
    if graphs.is_capturing(stream):
        addresses = (ctypes.c_void_p * len(sizes)).from_address(parameters)
        values = list(map(_frozen, addresses, sizes))
        graphs.record(stream, _launch_again, kernel, shape, shared, values)
        return None
    card.counts["launches"] += 1
    card.launches[name] += 1
    fault = kernel(shape, ctypes.c_void_p(parameters), card.backwards)
    return RuntimeError(f"{name} {_LAUNCH_FAULTS[fault]}") if fault else None


def _frozen(address, size):
    return (ctypes.c_char * size).from_buffer_copy(ctypes.string_at(address, size))


def _launch_again(kernel, shape, shared, values):
    memory = ctypes.create_string_buffer(shared)
    ctypes.c_void_p.in_dll(compiler.scheduler(), "emu_shared").value = ctypes.addressof(memory)
    parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    assert not kernel(shape, parameters, card.backwards)
