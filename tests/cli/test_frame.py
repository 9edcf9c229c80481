import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import mindlayers as ml
from mindlayers._cli.main import COMMANDS, _parser, main


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example_that_parses(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    example = capsys.readouterr().out.partition("example:\n")[2].splitlines()[0]
    assert stopped.value.code == 0
    assert _parser(command).parse_args(shlex.split(example.partition(">")[0])[1:]).run


@pytest.mark.parametrize("words", [[], ["train"], ["inspect"], ["info", "--wrong"]])
def test_bad_usage_exits_with_2(words):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    assert stopped.value.code == 2


def test_the_demo_trains_saves_and_predicts_the_same_in_a_new_process(tmp_path, capsys):
    assert main(["demo", "--json", "--output", str(tmp_path / "digits.json")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["accuracy"] >= 0.97 and report["identical"] and report["reason"]
    assert ml.load(tmp_path / "digits.json").metadata["classes"]


def test_the_demo_replaces_its_own_model_until_that_is_changed(tmp_path, monkeypatch):
    model = ml.layers.Flatten()
    monkeypatch.setattr("mindlayers.models._digits.train", lambda *_, **__: model.replace())
    words = ["demo", "--output", str(tmp_path / "digits.json")]
    assert [main(words), main(words)] == [0, 0]
    changed = ml.load(words[-1])
    changed.metadata["owner"] = "me"
    changed.save(words[-1])
    assert main(words) == 2 and ml.load(words[-1]).metadata["owner"] == "me"


MISTAKES = {
    "generate": ["absent.json text"],
    "demo": ["-o absent/out.json", "-o folder"],
    "info": [""],
    "inspect": ["absent.json", "folder", "x.csv --html out.html", "cut.json --html out.html"],
    "verify": ["absent.json", "folder", "x.csv"],
    "diff": ["model.json", "model.json x.csv", "model.json cut.json --html out.html"],
    "seal": ["absent.json", "x.csv", "cut.json"],
    "convert": ["x.csv out.json", "cut.json out.onnx", "model.json absent/out.json"],
    "predict": [
        "cut.json x.csv -o out.npy",
        "model.json folder -o out.npy",
        "model.json x.csv -o out.txt",
        "model.json x.csv -o out.npy --shape 2,2",
    ],
    "schema": [],  # it reads nothing
}


@pytest.mark.parametrize(
    "line", [f"{command} {words}" for command in COMMANDS for words in MISTAKES[command]]
)
def test_bad_input_gets_one_message_and_status_2_and_changes_no_file(line, tmp_path):
    ml.layers.Linear(3, 1).save(tmp_path / "model.json", durable=False)
    (tmp_path / "cut.json").write_bytes((tmp_path / "model.json").read_bytes()[:200])
    (tmp_path / "x.csv").write_text("1,2,3\n")
    (tmp_path / "folder").mkdir()

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = files()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    if line == "info ":
        environment["MINDLAYERS_DEVICE"] = "abacus"
    command = [sys.executable, "-m", "mindlayers", *line.split()]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("mindlayers: error: ") and done.stderr.count("\n") == 1
    assert files() == before
