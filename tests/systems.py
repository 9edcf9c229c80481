"""Marks for tests that need something that Windows lacks."""

import os

import pytest


def needs(feature):
    return pytest.mark.skipif(os.name == "nt", reason=f"Windows has no {feature}")


needs_links = needs("symbolic links for ordinary users")


def symlink(target, link):
    """Make a symbolic link, or skip the test where that cannot be done."""
    if os.name == "nt":
        pytest.skip(needs_links.kwargs["reason"])
    os.symlink(target, link)
