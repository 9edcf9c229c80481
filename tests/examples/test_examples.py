"""The examples run as a user runs them, and print what they promise."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mindlayers as ml
from mindlayers._cli.main import main

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
DEFAULT_INSTALL = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "cupy", "safetensors", "PIL", "sklearn"]))
from mindlayers._cli.main import main
sys.exit(main())
"""


@pytest.fixture(autouse=True)
def _as_if_installed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = tmp_path / "bin" / "mindlayers"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m mindlayers "$@"\n')
    command.chmod(0o755)
    monkeypatch.setenv("PATH", str(command.parent), prepend=os.pathsep)


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def accuracy(printed):
    return float(re.search(r"Held-out accuracy: (.*)%", printed)[1])


def interrupt_and_resume(script, data, checkpoint):
    """Press Ctrl-C once there is a checkpoint, and run again for some more epochs."""
    with subprocess.Popen(
        [sys.executable, script, data, "--epochs", "100000"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a job may ignore it
    ) as running:
        try:
            while not Path(checkpoint).exists() and running.poll() is None:
                time.sleep(0.01)
            running.send_signal(signal.SIGINT)
            errors = running.communicate(timeout=60)[1]
        finally:
            running.kill()
    assert errors == f"Stopped. Run this again to go on from {checkpoint}\n"
    done = len(ml.training.Trainer.load(checkpoint).history)
    epochs = str(done + 12)
    printed = python(script, data, "--epochs", epochs)
    assert printed.startswith(f"Resuming after {done} epochs")
    return printed, epochs


def test_the_readme_lists_every_example():
    listed = re.findall(r"\]\((\w+\.py)\)", (EXAMPLES / "README.md").read_text("utf-8"))
    assert sorted(listed) == sorted(path.name for path in EXAMPLES.glob("*.py"))


def test_custom_layer():
    Path("test_mine.py").write_bytes((EXAMPLES / "test_custom_layer.py").read_bytes())
    report = python("-m", "pytest", "-v", "test_mine.py")
    assert "[cpu] PASSED" in report and "skipped" not in report


def test_train_csv_resumes_to_the_unbroken_runs_model(capsys):
    x = np.random.default_rng(0).normal([170, 0.5], [10, 0.01], (200, 2))
    kinds = np.where((x[:, 0] - 170) / 10 > (x[:, 1] - 0.5) / 0.01, "tall", "wide")
    rows = [f"{a:.1f},{b:.4f},7,{kind}\r\n" for (a, b), kind in zip(x, kinds)]
    Path("x.csv").write_text("height,width,fixed,kind\r\n" + "".join(rows) + ",,,\r\n", "utf-8-sig")
    script = EXAMPLES / "train_csv.py"
    printed, epochs = interrupt_and_resume(script, "x.csv", "table-run.json")
    assert accuracy(printed) >= 90
    resumed = ml.load("table.json")
    os.remove("table-run.json")
    python(script, "x.csv", "--epochs", epochs)
    assert ml.load("table.json").equals(resumed)

    assert main(printed.split("Try: mindlayers")[1].split()) == 0
    assert np.mean(re.findall("tall|wide", capsys.readouterr().out) == kinds) >= 0.9


def test_train_images_resumes_and_predict_names_the_pictures(capsys):
    random = np.random.default_rng(0)
    for name, colour in ("green", (0, 120, 0)), ("red", (120, 0, 0)):
        Path("photos", name).mkdir(parents=True)
        Path("photos", name, "Thumbs.db").write_text("no picture")
        for i in range(15):
            pixels = random.integers(0, 128, (36 + i, 40, 3)) + colour
            Image.fromarray(np.uint8(pixels)).save(f"photos/{name}/{i}.{'png' if i % 2 else 'jpg'}")
    printed, _ = interrupt_and_resume(EXAMPLES / "train_images.py", "photos", "pictures-run.json")
    assert accuracy(printed) == 100
    assert main(printed.split("Try: mindlayers")[1].split()) == 0
    assert re.findall(r"class \d +(\w+)", capsys.readouterr().out) == ["green"] * 15 + ["red"] * 15


def test_convert_pytorch_gives_a_file_that_the_default_install_runs():
    printed = python(EXAMPLES / "convert_pytorch.py")
    assert float(re.search("from PyTorch: (.*)", printed)[1]) < 1e-5
    verify, predict = re.findall("^  mindlayers (.*)", printed, re.M)
    assert "its examples replay" in python("-c", DEFAULT_INSTALL, *verify.split())
    python("-c", DEFAULT_INSTALL, *predict.split())
    np.testing.assert_allclose(np.load("tags.npy"), np.load("pytorch-tags.npy"), atol=1e-5)


def test_edit_by_hand():
    printed = python(EXAMPLES / "edit_by_hand.py")
    assert re.search(r"Before: -0.5\nRefused: .*mindlayers seal.*\nSealed.*\nAfter: -6.0", printed)


def test_review_in_git():
    printed = python(EXAMPLES / "review_in_git.py")
    assert "lr: 0.01 -> 0.001" in printed and "body.weight: frozen: false -> true" in printed
    assert re.findall(r"^(\w+\.weight) +(\d+) of", printed, re.M) == [("head.weight", "16")]


def test_the_gan_learns_its_ring():
    first, last = map(float, re.findall(r": ([\d.]+)", python(EXAMPLES / "wgan.py")))
    assert first > 1 and last < 0.4


def test_the_physics_informed_network_finds_the_sine():
    assert float(python(EXAMPLES / "physics_informed.py").split()[-1]) < 0.05
