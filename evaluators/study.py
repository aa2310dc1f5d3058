"""`run_study`: replay each setting of a study, and put them all in one table."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from evaluators.boards import boards_of
from evaluators.captions import slug
from evaluators.options import Location, Options, about
from evaluators.out_folder import PAGE, SUMMARY
from evaluators.replay import run_checked
from evaluators.run import Run
from evaluators.study_file import read_study
from stream.errors import InputError, one_of
from stream.runtime.progress import log
from stream.runtime.terminal import table_text

MACHINE = [option.name for option in fields(Options) if about(option).role == "machine"]
_FOLDERS = ("out", "scratch", "cache", "checkpoint")


def run_study(
    study: Location | Mapping[str, Any], out: Location | None = None, **machine: Any
) -> dict[str, Run]:
    """Run a study file, or a dict of the same form, and return each setting's run by its name.

    `out` gets a run folder for each setting, a page, and `tables/paper.{csv,md,tex}`. `machine`
    takes those options of `replay` that change no result, such as `threads` and `scheduler`.
    """
    return run_written(study, machine if out is None else machine | {"out": out})


@contextmanager
def _naming(setting: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the setting '{setting}': {error}") from None


def run_written(
    study: Location | Mapping[str, Any],
    machine: Mapping[str, Any],
    show: Callable[[str], None] | None = None,
) -> dict[str, Run]:
    """Every setting is checked before the first is run. `show` gets the tables."""
    # These import numba, which `--help` must not wait for.
    from evaluators.checked import check_replay
    from evaluators.report.paper import check_columns, paper_table
    from evaluators.report.sections import build_report, check_report_folder
    from evaluators.report.selection import chosen_heads

    given = {one_of("option for a study's machine:", k, MACHINE): v for k, v in machine.items()}
    for name in _FOLDERS:  # They start here, and all that the file names starts there.
        if isinstance(given.get(name), str | os.PathLike):
            given[name] = Path(given[name]).absolute()
    file = None if isinstance(study, Mapping) else Path(study)
    settings, out, report = read_study(file or study)  # type: ignore[arg-type]
    if out := given.pop("out", out):
        if out.is_file() or (out / SUMMARY).exists():
            raise InputError(f"{out} is a file or holds a run. Give the study its own --out.")
        check_report_folder(out)
    usual: dict[str, Any] = {"reuse": True, "checkpoint": out and out / "checkpoints"}
    waiting, runs = {}, dict[str, Run]()
    with chdir(file.parent) if file else nullcontext():
        for name, own in settings.items():
            keywords: dict[str, Any] = (
                usual | own | given | {"setting": name, "out": out and out / slug(name)}
            )
            with _naming(name):
                waiting[name] = check_replay(keywords.pop("store"), Options(**keywords))
        check_columns(report.columns, [s for one in waiting.values() for s in one.possible_scores])
        for name in settings:
            log.info("Setting %d of %d: %s.", len(runs) + 1, len(settings), name)
            with _naming(name):
                runs[name] = run_checked(waiting.pop(name), show and (lambda s: show(f"{s}\n")))
    if out:
        with suppress(OSError):
            (out / "checkpoints").rmdir()
        build_report([out / slug(name) for name in runs], out, report)
    if show and (table := paper_table(chosen_heads(boards_of(runs), report.heads), report)).rows:
        show(table_text(*table.plain()))
    if out:
        log.info("Saved in %s. Open %s. The table is tables/paper.tex there.", out, out / PAGE)
    else:
        log.info("Pass --out DIR to save the table, the report and the runs.")
    return runs
