"""scripts/gpu: its stages with a stand-in for Python, and a dry run as on a bare node."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
STAGES = "join-tests", "card-tests", "extract-tests", "join", "long-join", "extract"
STAND_IN = """#!/usr/bin/env bash
if [[ "$2" = *find_spec* ]]; then
    for module in "${@:3}"; do [ "$module" != "$LACKING" ] || echo "$module"; done
    exit
fi
echo "python $*"
[[ "$*" != *"$SLOW"* ]] || exec sleep 30
[[ "$*" != *"$FAILING"* ]]
"""
BARE_NODE = """
import sys
from importlib import metadata

sys.modules.update(dict.fromkeys(["river", "faiss", "dask", "distributed", "selenium"]))
installed = metadata.distribution
metadata.distribution = lambda name: installed(name.replace("replay", "not-installed"))
"""


def run(out, *arguments, script=ROOT / "scripts/gpu", **settings):
    command = script, "--out", out, *arguments
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


def outcomes(out):
    return dict(re.findall(r"Z (\S+): (.*) \(\d+ s\)", (out / "summary.txt").read_text()))


@pytest.fixture
def stood_in(tmp_path):
    (python := tmp_path / "python").write_text(STAND_IN)
    python.chmod(0o755)
    usual = {"PYTHON": str(python)} | dict.fromkeys(["LACKING", "FAILING", "SLOW"], "nothing")
    return lambda *arguments, **settings: run(tmp_path / "o ut", *arguments, **usual | settings)


@pytest.mark.parametrize(
    ("settings", "unusual", "code"),
    [
        ({}, {}, 0),
        ({"FAILING": "test_cards"}, {"card-tests": "FAILED"}, 1),
        ({"LACKING": "timm"}, dict.fromkeys(STAGES[2::3], "skipped, for want of timm"), 0),
    ],
)
def test_every_stage_runs_and_saves_its_outcome(stood_in, settings, unusual, code, tmp_path):
    result = stood_in(**settings)
    assert result.returncode == code
    assert outcomes(tmp_path / "o ut") == dict.fromkeys(STAGES, "passed") | unusual
    assert "scripts.benchmarks.gpu --long" in (tmp_path / "o ut/long-join.log").read_text()
    assert "pip" not in result.stdout


def test_a_stage_is_stopped_at_the_limit_and_the_next_runs(stood_in, tmp_path):
    text = (ROOT / "scripts/gpu").read_text()
    assert "SECONDS_EACH=450" in text
    (tmp_path / "scripts").mkdir()
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    script = Path(shutil.copy(ROOT / "scripts/gpu", tmp_path / "scripts"))
    script.write_text(text.replace("SECONDS_EACH=450", "SECONDS_EACH=1"))
    assert stood_in("long-join", "join", script=script, SLOW="--long").returncode == 1
    expected = {"long-join": "STOPPED at the time limit", "join": "passed"}
    assert outcomes(tmp_path / "o ut") == expected


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ([], {"FAILING": "obstacle"}, "The GPU cannot be used"),
        ([], {"LACKING": "numba"}, "lacks: numba"),
        (["jion"], {}, "Unknown stage or option 'jion'"),
    ],
)
def test_no_stage_runs_where_none_can(stood_in, arguments, settings, message, tmp_path):
    result = stood_in(*arguments, **settings)
    assert result.returncode != 0
    assert message in result.stdout + result.stderr
    assert not (tmp_path / "o ut").exists()


@pytest.mark.slow
def test_a_dry_run_needs_no_installation_and_none_of_the_other_extras(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "sitecustomize.py").write_text(BARE_NODE)
    result = run(tmp_path, "--dry-run", PYTHON=sys.executable, PYTHONPATH=str(tmp_path))
    assert result.returncode == 0, result.stdout + result.stderr
    assert outcomes(tmp_path) == dict.fromkeys(STAGES, "ready, by a dry run without a GPU")
    join, long = ((tmp_path / f"{stage}.log").read_text() for stage in ("join", "long-join"))
    assert "No GPU, a dry run" in join
    assert "faiss is left out" in join
    assert "The graphs are equal" in join
    assert "target 3: MISSED" in join  # The interpreter is no match for BLAS.
    assert "The estimated minutes" in long
