import os
import warnings

import numpy as np
import pytest

from tests.interop.keras_import.recording import record_small


@pytest.fixture(scope="session")
def keras():
    """Keras 3 on PyTorch."""
    os.environ["KERAS_BACKEND"] = "torch"
    return pytest.importorskip("keras")


@pytest.fixture(scope="session")
def recorded(keras, tmp_path_factory):
    """A function from the name of a model to its path, without a suffix, and its record."""
    folder, records = tmp_path_factory.mktemp("keras"), {}

    def get(name):
        if name not in records:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                records[name] = record_small(keras, name, folder)
        return folder / name, records[name]

    return get


@pytest.fixture
def saved(tmp_path):
    def save(model, suffix=".keras"):
        model.save(tmp_path / f"model{suffix}")
        return tmp_path / f"model{suffix}"

    return save
