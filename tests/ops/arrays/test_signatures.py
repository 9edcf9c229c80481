"""Every layer that PyTorch has too is built and called like PyTorch's."""

import inspect

import pytest
import torch

from mindlayers import layers as L

NAMES = [name for name in dir(L) if name[0].isupper() and hasattr(torch.nn, name)]
# Arguments of PyTorch's that docs/layers.md says are left out.
LEFT_OUT = {
    *("inplace", "device", "dtype", "batch_first"),
    *("size_average", "reduce", "min_value", "max_value"),
    *("max_norm", "norm_type", "scale_grad_by_freq", "sparse", "_weight", "_freeze"),
}
# Defaults that are spelt differently, or that settle what PyTorch has deprecated.
OWN_DEFAULTS = {"count_include_pad": None, "dim": -1, "activation": "relu"}


def arguments(function):
    found = inspect.signature(function).parameters.values()
    return [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def assert_alike(ours, theirs):
    by_name = {p.name: (place, p) for place, p in enumerate(ours)}
    for place, wanted in enumerate(p for p in theirs if p.name not in LEFT_OUT):
        found_at, found = by_name["use_bias" if wanted.name == "bias" else wanted.name]
        assert wanted.kind == wanted.KEYWORD_ONLY or (found_at, found.kind) == (place, wanted.kind)
        if wanted.default is not wanted.empty:
            assert found.default == OWN_DEFAULTS.get(wanted.name, wanted.default), wanted.name


@pytest.mark.parametrize("name", NAMES)
def test_constructor_and_call(name):
    ours, theirs = getattr(L, name), getattr(torch.nn, name)
    assert_alike(arguments(ours), arguments(theirs))
    if name == "CTCLoss":  # it takes logits with the batch first, and the lengths are optional
        return
    skipped = 1 if name.endswith("Loss") else 2  # self, and a first input that goes by position
    assert_alike(arguments(ours.forward)[skipped:], arguments(theirs.forward)[skipped:])
