"""An --out folder may hold the user's files too. This tells ours apart, and replaces only those.

A file is ours if our page or our summary in that folder names it. Both are absent for a moment
while they are replaced, so a journal names the files meanwhile, in case the command is killed.
"""

import html
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from stream.errors import InputError
from stream.runtime.atomic import discard_partials, replacing, replacing_together
from stream.runtime.formats import DAMAGE, NewerFormat, read_json

PAGE, SUMMARY, COUNTS = "report.html", "summary.json", "counts.npz"
ARRAYS = (
    "online",
    "test",
    "order",
    "test_tasks",
    "test_scores",
)  # A result's fields that are paths.
GENERATOR = '<meta name="generator" content="replay-stream">'
FIGURE_KINDS, TABLE_KINDS = ("pdf", "png"), ("csv", "md", "tex")
_JOURNAL = ".replay-stream-journal"
_SUBFOLDERS = ("figures", "tables", "predictions")
_INSIDE = re.compile(rf"(({'|'.join(_SUBFOLDERS)})/)?[^/]+")


def _foreign(path: Path) -> InputError:
    return InputError(f"{path} is not from replay-stream. Move it, or change --out.")


def _our_page(folder: Path) -> str:
    """The text of the folder's page, or "" if it has none of ours."""
    if not (folder / PAGE).is_file():
        return ""
    text = (folder / PAGE).read_text(encoding="utf-8", errors="replace")
    return text if GENERATOR in text[:1000] else ""


def page_files(folder: Path) -> list[str]:
    """Our page in `folder`, if there is one, and then the figures and tables saved with it."""
    if not (page := _our_page(folder)):
        return []
    plots, tables = (
        [name for name in map(html.unescape, re.findall(tag, page)) if "/" not in name]
        for tag in ('<figure id="plot-([^"]+)"', '<table id="([^"]+)"')
    )
    return [
        PAGE,
        *(f"figures/{name}.{kind}" for name in plots for kind in FIGURE_KINDS),
        *(f"tables/{name}.{kind}" for name in tables for kind in TABLE_KINDS),
    ]


def run_files(folder: Path) -> list[str]:
    """A run's summary in `folder`, if there is one, and then the data saved with it."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        results, names = summary["results"], [SUMMARY, COUNTS, "a_t.csv"]
        if any(result["test"] for result in results):
            names.append("ir_h.csv")
        named = [result.get(field) for result in results for field in ARRAYS]
        named.append(summary.get("sample"))
        return names + [name for name in named if name and _INSIDE.fullmatch(name)]
    except (OSError, *DAMAGE):
        return []


def _journalled(folder: Path) -> list[str]:
    try:
        return list(filter(_INSIDE.fullmatch, json.loads((folder / _JOURNAL).read_bytes())))
    except (OSError, *DAMAGE):
        return []


def _present(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *(p for name in _SUBFOLDERS for p in folder.glob(f"{name}/*"))]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def our_files(folder: Path) -> list[str]:
    """By relative path. A summary or a page comes before the files that it names."""
    named = dict.fromkeys([*run_files(folder), *page_files(folder), *_journalled(folder)])
    present = set(_present(folder))
    return [name for name in named if name in present]


def check_page(folder: Path, *, identities: bool) -> None:
    """Raise if the folder has a page that is not ours, or is from the other kind of command."""
    if not (folder / PAGE).exists():
        return
    if not (page := _our_page(folder)):
        raise _foreign(folder / PAGE)
    if ("<pre>score-identities" in page) != identities:
        other = "a replay" if identities else "score-identities"
        raise InputError(f"{folder / PAGE} is the report of {other}. Move it, or change --out.")


def check_ours(path: Path, known: int, field: str, what: str) -> None:
    """Raise unless `path` is absent, or JSON of a known format that has `field`."""
    try:
        ours = not path.exists() or field in read_json(path, known)
    except NewerFormat:
        raise
    except DAMAGE:
        ours = False
    if not ours:
        raise InputError(f"{path} is not from {what}. Move it, or change --out.")


def _refuse_foreign(folder: Path, wanted: Callable[[str], object]) -> None:
    ours = set(our_files(folder))
    for name in _present(folder):
        in_the_way = name in _SUBFOLDERS and not (folder / name).is_dir()
        if in_the_way or (wanted(name) and name not in ours):
            raise _foreign(folder / name)


def check_folder(folder: Path, names: re.Pattern[str]) -> None:
    """Before any work: raise if a file that the command may write, by `names`, is the user's."""
    _refuse_foreign(folder, names.fullmatch)


@contextmanager
def replacing_ours(
    folder: Path, names: Sequence[str], stale: Iterable[str], *, checked: Iterable[str] = ()
) -> Iterator[Callable[[str], Path]]:
    """Yields a function that gives each of `names` a temporary path. The caller holds the folder.

    Afterwards our files `stale` go, and the new ones appear in the order of writing. `checked` are
    names that the caller knows to be its own, by their contents.
    """
    if odd := [name for name in names if not _INSIDE.fullmatch(name)]:
        raise ValueError(f"{odd[0]!r} cannot name a file")
    _refuse_foreign(folder, (set(names) - set(checked)).__contains__)
    try:
        with replacing_together([folder / name for name in stale]) as staged:
            yield lambda name: staged(folder / name)
            discard_partials(folder / _JOURNAL)
            with replacing(folder / _JOURNAL) as journal:
                journal.write_text(json.dumps([*our_files(folder), *set(names) - set(checked)]))
    finally:
        if set(our_files(folder)) <= {*run_files(folder), *page_files(folder)}:
            with suppress(OSError):
                (folder / _JOURNAL).unlink()


def write_files(folder: Path, made: dict[str, bytes], *, checked: Iterable[str] = ()) -> None:
    """Replace the folder's report. The page is last in `made`. The caller holds the folder."""
    of_report = ("figures/", "tables/", PAGE)
    stale = [name for name in our_files(folder) if name.startswith(of_report)]
    with replacing_ours(folder, list(made), stale, checked=checked) as staged:
        for name, content in made.items():
            staged(name).write_bytes(content)
