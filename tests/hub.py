"""Published models, by name."""

import pytest


def download(repository, name):
    """The path of a file from the model hub. The test is skipped if it cannot be had."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        return hf_hub_download(repository, name)
    except (LocalEntryNotFoundError, HfHubHTTPError, ConnectionError) as error:
        pytest.skip(f"the model hub cannot be reached for {repository}: {error}")
