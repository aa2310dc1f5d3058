"""`replay-report`, from Python."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from evaluators.options import Location, as_tuple
from evaluators.out_folder import PAGE
from evaluators.report.options import Limits, ReportOptions
from evaluators.run import Run
from stream.errors import InputError


def make_report(
    runs: Iterable[Run | Location] | Run | Location,
    out: Location,
    *,
    heads: Iterable[str] | str = (),
    columns: Iterable[str] | str = (),
    percent: bool = False,
    xlim: Mapping[str, Limits] | None = None,
    ylim: Mapping[str, Limits] | Limits | None = None,
) -> Path:
    """Write the page, figures and tables of some runs or their folders, and return the page.

    `heads` chooses those of the figures and the paper's table, by name. `columns` chooses that
    table's scores, and `percent` gives them in percent. Limits are `(low, high)` by figure, as
    `{"a_t": (0, 1000)}`; a bare pair for `ylim` holds for every plot of accuracy.
    """
    from evaluators.report.sections import build_report  # `--help` need not wait for it.

    given = as_tuple(runs)
    if not given or not all(isinstance(run, Run | str | os.PathLike) for run in given):
        raise InputError(
            "make_report takes one or more runs, each a Run or the path of its folder."
        )
    if Path(out).exists() and not Path(out).is_dir():
        raise InputError(f"{out} is a file, but a report is a folder. Choose another.")
    build_report(given, Path(out), ReportOptions.checked(heads, percent, xlim, ylim, columns))
    return Path(out, PAGE)
