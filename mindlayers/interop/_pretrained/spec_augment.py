"""SpecAugment, which hides spans of a recording in training, with draws that can be converted.

The speech models of transformers each have a copy of one function that draws the spans with NumPy.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F


def _spans(
    shape: tuple[Any, Any],
    mask_prob: float,
    mask_length: int,
    attention_mask: Any = None,
    min_masks: int = 0,
) -> Any:
    """True in the spans to hide. Their number and their places are drawn as transformers does."""
    steps = torch.ones(shape) if attention_mask is None else attention_mask.float()
    lengths, places = steps.sum(1, keepdim=True), torch.arange(shape[1])
    room = (lengths - (mask_length - 1)).clamp(min=0)  # the places at which a span can start
    count = (mask_prob * lengths / mask_length + torch.rand_like(lengths[:1])).floor()
    most = (torch.ones_like(steps).sum(1, keepdim=True) / mask_length).floor()
    count = torch.minimum(torch.minimum(count.clamp(min=min_masks), most), room)
    ranks = torch.where(places < room, torch.rand_like(steps), 2.0).argsort(1).argsort(1)
    starts = F.pad((ranks < count).float(), (mask_length - 1, 0))
    return F.max_pool1d(starts[:, None], mask_length, 1)[:, 0] > 0


@contextmanager
def convertible_masking(module: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for source in {sys.modules[type(part).__module__] for part in module.modules()}:
            if hasattr(source, "_compute_mask_indices"):
                stack.enter_context(mock.patch.object(source, "_compute_mask_indices", _spans))
        yield
