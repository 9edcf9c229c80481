import shutil

import pytest

from mindlayers._cli.main import main
from tests.cli.report.chromium import Browser


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    names = "chromium", "chromium-browser", "google-chrome"
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def show(browser, tmp_path):
    """Runs a command with --html, and gives the browser with the page open."""

    def show(line, status=0):
        assert main([*line.split(), "--html", "page.html"]) == status
        browser.open(tmp_path / "page.html")
        return browser

    return show
