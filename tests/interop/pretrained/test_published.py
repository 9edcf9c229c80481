"""Two of the published models. `published.py` checks them all."""

import pytest

from tests.hub import download
from tests.interop.pretrained.published import check


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"]
)
def test_it_answers_as_the_original_without_pytorch_and_fine_tunes(name, tmp_path):
    download(name, "config.json")
    check(name, tmp_path)
