import json

import pytest

from mindlayers._cli.main import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, checks its status, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        found = main(line.split())
        printed = capsys.readouterr()
        assert found == status, printed
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    return run
