import pytest
import torch


@pytest.fixture(autouse=True)
def _repeatable_pytorch():
    torch.manual_seed(0)
