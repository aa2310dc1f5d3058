"""The README and the manual: their examples give what they show, and their links lead somewhere."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import click
import numpy as np
import pytest

from replay_stream_commands import MODULES
from tests.conftest import Command
from tests.extract.pictures import picture

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = {name.replace("_", "-"): module for name, module in MODULES.items()}


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fenced(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(block):
    """Each of our commands in a shell block, with its arguments."""
    for line in block.replace("\\\n", "").splitlines():
        name, *arguments = shlex.split(line, comments=True) or [""]
        if name in COMMANDS:
            yield import_module(COMMANDS[name]).main, arguments


def run(block):
    return "".join(Command(main)(*arguments).stdout for main, arguments in commands(block))


def first_table(path):
    table = re.search(r"(?m)(^\|.*\n)+", Path(path).read_text())[0]
    return [float(word) if word[0].isdigit() else word for word in re.findall(r"[^\s|*]+", table)]


def assert_shows_the_table(page):
    """Another CPU's rounding may change a prediction."""
    assert first_table("paper/tables/paper.md") == pytest.approx(first_table(ROOT / page), abs=0.6)


@pytest.mark.slow
def test_the_study_in_the_readme_gives_its_table():
    Path("study.toml").write_text(*fenced("README.md", "toml"))
    run(fenced("README.md", "sh")[0])
    assert_shows_the_table("README.md")


@pytest.mark.slow
def test_the_readme_replays_arrays_and_images():
    _, arrays, images = fenced("README.md", "sh")
    y = np.arange(400) % 4
    x = np.eye(4)[y] + np.random.default_rng(0).normal(0, 0.01, (400, 4))
    for name, values in {"x": x[:300], "y": y[:300], "x_test": x[300:], "y_test": y[300:]}.items():
        np.save(name, values)
    assert re.search(r"ncm +0 +0\.9867", run(arrays))  # Each class's first row is wrong.

    for number in range(60):
        (folder := Path("photos", f"class{number % 3}")).mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / f"{number}.png")
    Path("tiny.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.Conv2d(3, 4, 224), nn.Flatten())\n"
    )
    offline = "extract-features --backbone tiny.py:net --epochs 1"
    assert "slda" in run(images.replace("extract-features", offline))


@pytest.mark.slow
def test_the_tutorial_gives_what_it_shows(capsys):
    pytest.importorskip("sklearn")
    page = "docs/tutorial.md"
    Path("mine.py").write_text(*fenced(page, "py"))
    Path("study.toml").write_text(*fenced(page, "toml"))
    make_store, look_closer = fenced(page, "python")
    exec(make_store, names := {})
    run(*fenced(page, "sh"))
    assert_shows_the_table(page)
    assert Path("paper/figures/confusion-five-tasks.pdf").is_file()
    exec(look_closer, names)
    assert [capsys.readouterr().out] == fenced(page, "text")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("store", "replay", "write-a-head", "identities")),
    ],
)
def test_the_python_runs(page, capsys):
    exec("".join(fenced(page, "python")), {})
    assert capsys.readouterr().out


def test_every_command_is_one_that_exists():
    blocks = [block for page in PAGES for block in fenced(page, "sh")]
    shown = list(commands("".join(blocks).replace("$SLURM_ARRAY_TASK_ID", "1")))
    assert len({main for main, _ in shown}) == len(COMMANDS)
    for main, arguments in shown:
        if isinstance(main, click.Group):
            main.commands[arguments[0]].make_context("shown", arguments[1:])
        else:
            main.make_context("shown", arguments)


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
