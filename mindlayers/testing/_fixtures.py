"""The pytest fixture. It is no plugin, so that it costs other projects nothing at start-up."""

from collections.abc import Iterator

import pytest

from mindlayers._backends import Device, use_device


def _available() -> list[str]:
    with use_device("auto") as best:
        has_gpu = best.name != "cpu"
    with use_device("cpu") as cpu:
        has_two_engines = cpu.engine != "numpy"
    return ["cpu"] + ["numpy"] * has_two_engines + ["cuda"] * has_gpu


@pytest.fixture(params=_available())
def each_device(request: pytest.FixtureRequest) -> Iterator[Device]:
    """Run a test on each CPU engine, and again on the GPU where one works."""
    with use_device(request.param) as device:
        yield device
