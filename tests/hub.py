"""Published models, by name."""

import pytest


def download(repository, name):
    """The path of a file from the model hub. The test is skipped if it cannot be had."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, name)
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        pytest.skip(f"the model hub cannot be reached for {repository}: {error!r:.200}")
