import json
import shlex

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
