"""scripts/gpu, in a copy whose nvidia-smi, python and pytest are stand-ins."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[1] / "scripts"
STEPS = [
    "python -m pip install --quiet --editable .[test-gpu]",
    "python -c import sys; from stream.neighbours.cuda.probe import obstacle",
    "pytest -m gpu -x",
    "python -m scripts.benchmarks.gpu",
    "python -m scripts.benchmarks.extract",
]


@pytest.mark.parametrize(
    ("failing", "steps", "message"),
    [
        ("nothing", 5, "Installing"),
        ("nvidia-smi", 0, "finds no GPU"),
        ("python -c", 2, "Installing"),
        ("pytest", 5, "Failed: the tests."),
        ("python -m scripts.benchmarks.gpu", 5, "Failed: the benchmark of the join."),
    ],
)
def test_it_succeeds_only_if_every_step_ran_on_a_gpu(failing, steps, message, tmp_path):
    shutil.copytree(SCRIPTS, tmp_path / "scripts", ignore=shutil.ignore_patterns("benchmarks"))
    (commands := tmp_path / ".venv-gpu/bin").mkdir(parents=True)
    for path in (commands / "activate", tmp_path / "pyproject.toml"):
        path.touch()
    for name in ("nvidia-smi", "python", "pytest"):
        body = f'echo "{name} $*" | head -n 1; [[ "{name} $*" != "{failing}"* ]]'
        (commands / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (commands / name).chmod(0o755)
    settings = os.environ | {"PATH": f"{commands}:{os.environ['PATH']}"}
    command = tmp_path / "scripts/gpu", "-x"
    result = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert result.stdout.splitlines()[1:] == STEPS[:steps]
    assert message in result.stderr
    assert (result.returncode == 0) == (failing == "nothing")
