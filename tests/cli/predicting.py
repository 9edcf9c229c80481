"""Helpers for the tests of `mindlayers predict`, which run in an empty folder."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest

from mindlayers import layers as L
from mindlayers._cli.main import main


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, **metadata):
    model.metadata.update(metadata)
    Path("model.json").unlink(missing_ok=True)
    model.save("model.json", durable=False)
    return model


def predict(*words):
    return main(["predict", "model.json", *words])


def answer(*words):
    """What the command prints as JSON, or its message if it refuses."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as errors:
        status = predict(*words, "--json")
    if status == 0:
        return json.loads(printed.getvalue())
    assert status == 2 and printed.getvalue() == ""
    return errors.getvalue()


def mirror(columns):
    """A model that gives its input back. `columns` is a number of them, or a string of names."""
    names = columns.split(",") if isinstance(columns, str) else None
    width = len(names) if names else columns
    model = L.Linear(width, width, weight=np.eye(width), use_bias=False, precision="float64")
    model.metadata.update({"columns": names} if names else {})
    return model


def read(content, columns, *options, name="x.csv"):
    """The rows that such a model is given for a file, or the message."""
    saved(mirror(columns))
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return answer(name, *options)
