"""The acceptance command goes on after a failure, keeps its limit, and writes one report."""

import os
import sys

import pytest

from tests.gpu import acceptance

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it stops groups of processes")

SCRIPTS = {
    "check": "print('## tests: forged')",
    "tests": "raise SystemExit('2 failed')",
    "racecheck": "import time; print('started', flush=True); time.sleep(600)",
    "benchmark": "print('ratio 0.4')",
}


def test_every_stage_runs_and_a_later_run_replaces_only_its_own(tmp_path, monkeypatch):
    def stage(name, *_):
        if name not in scripts:
            return "no sanitizer"
        return acceptance.Stage([sys.executable, "-S", "-c", scripts[name]], dict(os.environ))

    def headings():
        lines = report.read_text().splitlines()
        return [line[3:].partition(" (")[0] for line in lines if line.startswith("## ")]

    scripts, report = dict(SCRIPTS), tmp_path / "report.md"
    monkeypatch.setattr(acceptance, "stage", stage)
    assert acceptance.main(["--report", str(report), "--minutes", "0.1"]) == 1
    middle = ["memcheck: NOT RUN", "racecheck: OUT OF TIME"]
    assert headings() == ["check: passed", "tests: FAILED", *middle, "benchmark: passed"]
    assert all(text in report.read_text() for text in ("2 failed", "started", "ratio 0.4"))
    scripts["tests"] = "print('all passed')"
    assert acceptance.main(["tests", "--report", str(report)]) == 0
    assert headings() == ["check: passed", "tests: passed", *middle, "benchmark: passed"]
    assert "2 failed" not in report.read_text() and "ratio 0.4" in report.read_text()
