"""The pytest fixture. It is no plugin, so that it costs other projects nothing at start-up."""

from collections.abc import Iterator

import pytest

from mindlayers._backends import Device, use_device


def _available() -> list[str]:
    with use_device("auto") as best:
        return ["cpu"] if best.name == "cpu" else ["cpu", "cuda"]


@pytest.fixture(params=_available())
def each_device(request: pytest.FixtureRequest) -> Iterator[Device]:
    """Run a test on the CPU, and again on the GPU where one works."""
    with use_device(request.param) as device:
        yield device
