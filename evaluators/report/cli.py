"""The `replay-report` command."""

from pathlib import Path

import click

from evaluators.report.options import Limits, ReportOptions
from stream.runtime.machine import project_version
from stream.runtime.progress import log
from stream.runtime.terminal import Command, print_table, printable, reporting


def _limits(_context: object, _option: object, texts: tuple[str, ...]) -> dict[str, Limits]:
    """The callback of an option whose values are [FIGURE=]LOW:HIGH."""
    found = {}
    for text in texts:
        figure, _, ends = text.rpartition("=")
        try:
            low, high = (float(end) if end.strip() else None for end in ends.split(":"))
        except ValueError:
            raise click.BadParameter(
                f"'{printable(text)}' is not FIGURE=LOW:HIGH, such as a_t=0.5:0.9 or a_t=1000:"
            ) from None
        found[figure.strip()] = low, high
    return found


@click.command(cls=Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(project_version())
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    metavar="DIR",
    required=True,
    type=click.Path(path_type=Path, file_okay=False),
    help="A folder for report.html, figures/ and tables/.",
)
@click.option(
    "--head",
    "heads",
    metavar="NAME",
    multiple=True,
    help="A head for the figures and the paper's table; repeatable.  [default: all]",
)
@click.option(
    "--column",
    "columns",
    metavar="SCORE",
    multiple=True,
    help="A column of the paper's table, such as A_last or MB; repeatable.  "
    "[default: two that suit each setting]",
)
@click.option("--percent", is_flag=True, help="The paper's table in percent.")
@click.option(
    "--xlim",
    metavar="FIGURE=LOW:HIGH",
    multiple=True,
    callback=_limits,
    help="The x axis of a figure, such as a_t=1000:5000; repeatable. An end may be left out.",
)
@click.option(
    "--ylim",
    metavar="[FIGURE=]LOW:HIGH",
    multiple=True,
    callback=_limits,
    help="The accuracy axis of one figure or of all, such as 0.5:1; repeatable.",
)
def main(
    runs: tuple[Path, ...],
    out: Path,
    heads: tuple[str, ...],
    columns: tuple[str, ...],
    percent: bool,
    xlim: dict[str, Limits],
    ylim: dict[str, Limits],
) -> None:
    """Compare the runs that replay-stream saved: one page, and figures and tables for a paper.

    Runs on different data, or under different protocols, are ranked apart. To compare
    predictions made by other code, score them first with replay-stream --predictions.
    """
    from evaluators.alerts import alerts, incomparable
    from evaluators.leaderboards import leaderboard
    from evaluators.out_folder import PAGE
    from evaluators.report.sections import build_report, marked_table

    with reporting():
        boards = build_report(runs, out, ReportOptions.checked(heads, percent, xlim, ylim, columns))
        for warning in incomparable(boards):
            log.warning("%s", warning)
        for board in boards:
            click.echo(printable(board.name) + "\n")
            if board.entries:
                print_table(*marked_table(leaderboard(board), board).plain())
            click.echo("".join(f"\n{printable(alert)}" for alert in alerts(board)) + "\n")
        log.info("Saved in %s. Open %s.", out, out / PAGE)
