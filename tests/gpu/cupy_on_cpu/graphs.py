"""Stream capture, as CUDA does it.

Work on a captured stream is noted and not run. A graph repeats it with the addresses and the values
that were passed then. Waiting for a captured stream spoils the capture.
"""

import itertools

from tests.gpu.cupy_on_cpu import card

_SPOILT = 901  # cudaErrorStreamCaptureInvalidated
_captures, _graphs = {}, {}  # lists of calls, by stream and by handle
_spoilt = set()
_handles = itertools.count(1)


def install(cupy):
    """A callback cannot raise, so the error for a spoilt capture comes from CuPy's method."""
    end = cupy.cuda.Stream.end_capture

    def checked_end(stream):
        graph = end(stream)
        if stream.ptr in _spoilt:
            raise cupy.cuda.runtime.CUDARuntimeError(_SPOILT)
        return graph

    cupy.cuda.Stream.end_capture = checked_end


def begin_capture(stream, *_):
    _captures[stream] = []
    _spoilt.discard(stream)


def is_capturing(stream, *_):
    return stream in _captures


def record(stream, function, *arguments):
    """Note a call if the stream is captured, and tell whether it is."""
    if stream in _captures:
        _captures[stream].append((function, arguments))
    return stream in _captures


def spoil(stream):
    if stream in _captures:
        _spoilt.add(stream)


def end_capture(stream, *_):
    _graphs[handle := next(_handles)] = _captures.pop(stream)
    card.counts["captures"] += 1
    return handle


def launch(handle, *_):
    card.counts.update(graphs=1, replayed=len(_graphs[handle]))
    for function, arguments in _graphs[handle]:
        function(*arguments)


def destroy(handle, *_, graphs=_graphs):
    del graphs[handle]
