"""The project as it is installed: start-up, the wheel, and the examples in docstrings."""

import doctest
import importlib
import json
import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
COMMANDS = Path(sysconfig.get_path("scripts"))


def output(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options)


@pytest.mark.parametrize("command", ["replay-stream", "feature-store", "replay-report"])
def test_help_imports_no_compiler(command):
    result = output(sys.executable, "-X", "importtime", COMMANDS / command, "--help")
    assert "Usage:" in result.stdout
    assert "click" in result.stderr
    assert not re.search(r"\| +(numba|llvmlite|torch|scipy)\b", result.stderr)


@pytest.mark.slow
def test_the_wheel_works_elsewhere_and_a_second_run_compiles_nothing(tmp_path):
    output(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    settings = {"PYTHONPATH": str(tmp_path / "site"), "NUMBA_DEBUG_CACHE": "1"}
    elsewhere = {"cwd": tmp_path, "env": os.environ | settings}
    output(COMMANDS / "feature-store", "synth", "s", "--rows=500", **elsewhere)
    command = COMMANDS / "replay-stream", "s", "--no-cache", "--protocol=cloc", "--out=run"
    first, second = (output(*command, **elsewhere) for _ in range(2))
    assert first.stderr.count("Compiling") == 1
    assert "Compiling" not in second.stderr
    first, second = first.stdout, second.stdout
    assert "data saved" in first
    assert "data saved" not in second
    assert f"data loaded from '{tmp_path / 'site'}" in second
    assert json.loads((tmp_path / "run/summary.json").read_text())["results"][0]["scored"] == 244


@pytest.mark.parametrize(
    "module", ["stream.store.in_place", "evaluators.replay", "evaluators.check_head"]
)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted > failed == 0
