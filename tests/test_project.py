"""The project as it is installed: start-up, the wheel, and the examples in the docs."""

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


def fenced(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/write-a-head.md", "docs/identities.md"]
)
@pytest.mark.slow
def test_the_python_in_the_docs_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(fenced(page, "python"), {})
    assert capsys.readouterr().out


@pytest.mark.slow
def test_the_tutorial_gives_what_it_shows(tmp_path, monkeypatch, capsys, replay_stream):
    pytest.importorskip("sklearn")
    monkeypatch.chdir(tmp_path)
    page = "docs/tutorial.md"
    Path("mine.py").write_text(fenced(page, "py"))
    Path("study.toml").write_text(fenced(page, "toml"))
    exec(fenced(page, "python"), {})
    assert capsys.readouterr().out == fenced(page, "text")
    replay_stream(*fenced(page, "sh").split()[1:])

    def words(text):
        found = re.findall(r"[^\s|*]+", "".join(re.findall(r"(?m)^\|.*\n", text)))
        return [float(word) if word[0].isdigit() else word for word in found]

    table = words(Path("paper/tables/paper.md").read_text())
    assert table == pytest.approx(words((ROOT / page).read_text()), abs=0.6)
    assert Path("paper/figures/confusion-five-tasks.pdf").is_file()


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
