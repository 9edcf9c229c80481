"""`mindlayers info --check` on the CPU's engine, and the faults that it has to find."""

import json

import numpy as np
import pytest

from mindlayers._backends.checks.report import check_overrides
from mindlayers._backends.numpy import NumpyBackend
from mindlayers._cli import info
from mindlayers._cli.main import main
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.softmax import softmax


def test_every_override_has_a_case_and_agrees(capsys):
    assert main(["info", "--check", "--json"]) == 0
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert len(checks) > 30
    assert [check for check in checks if check["verdict"] != "ok"] == []


def wrong_in_long_rows(k, x, axis):
    return softmax(Context(), x, axis) * (1.01 if x.shape[axis] > 1024 else 1)


def loses_the_last_value(k, x, axis):
    y = softmax(Context(), x, axis)
    y.flat[-1] = np.nan
    return y


def changes_its_input(k, x, axis):
    x -= x.max()
    return softmax(Context(), x, axis)


@pytest.mark.parametrize(
    "planted, problem",
    [
        (wrong_in_long_rows, "case 1: result 0"),
        (loses_the_last_value, "at [22, 76], expected"),
        (changes_its_input, "argument 0"),
        (lambda k, x, axis: softmax(Context(), x, axis).T, "expected shape (23, 77)"),
        (lambda k, x, axis: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_planted_fault_is_named_and_fails_the_command(planted, problem, monkeypatch, capsys):
    monkeypatch.setattr(info, "current_backend", lambda: NumpyBackend({"softmax": planted}))
    assert main(["info", "--check"]) == 1
    printed = capsys.readouterr().out
    assert problem in printed and "0 kernels ok, 1 wrong" in printed
    assert main(["info", "--check", "--json"]) == 1


def test_an_override_with_no_case_or_that_takes_none_is_not_called_right():
    backend = NumpyBackend({"new": print, "softmax": lambda *_: NotImplemented})
    assert [finding.verdict for finding in check_overrides(backend)] == ["unchecked"] * 2
