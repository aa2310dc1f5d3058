"""The `replay-report` command."""

from pathlib import Path

import click

from stream.runtime.machine import project_version
from stream.runtime.progress import log
from stream.runtime.terminal import print_table, printable, reporting


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(project_version())
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    metavar="DIR",
    required=True,
    type=click.Path(path_type=Path, file_okay=False),
    help="A folder for report.html, figures/ and tables/.",
)
def main(runs: tuple[Path, ...], out: Path) -> None:
    """Compare the runs that replay-stream saved: one page, and figures and tables for a paper.

    Runs on different data, or under different protocols, are ranked apart. To compare
    predictions made by other code, score them first with replay-stream --predictions.
    """
    from evaluators.out_folder import PAGE
    from evaluators.report.alerts import alerts, incomparable
    from evaluators.report.leaderboards import leaderboard
    from evaluators.report.sections import build_report

    with reporting():
        boards = build_report(runs, out)
        for warning in incomparable(boards):
            log.warning("%s", warning)
        for board in boards:
            click.echo(printable(board.name) + "\n")
            if board.entries:
                print_table(*leaderboard(board).plain())
            click.echo("".join(f"\n{printable(alert.text)}" for alert in alerts(board)) + "\n")
        log.info("Saved in %s. Open %s.", out, out / PAGE)
