"""The `replay-stream` command."""

from pathlib import Path
from typing import Any

import click

from evaluators import replay
from evaluators.protocol import METRICS, PRESETS, SCALES, SCORES
from evaluators.search_options import search_options
from evaluators.table import show
from stream.runtime.machine import project_version
from stream.runtime.progress import log
from stream.runtime.terminal import part_of, reporting


def _list_heads(context: click.Context, _option: click.Parameter, asked: bool) -> None:
    if asked:
        from evaluators.heads.catalogue import listing

        click.echo(listing())
        click.echo(
            "\nEvery head also takes batch=B, and every learner cost=C, to train one batch in C."
            "\nAn option written as 'penalty=0.1|1|10' is tuned on pretrain."
            "\nYour own head is FILE.py:NAME, or FILE.py:NAME:key=value,..."
        )
        context.exit()


class _Delay(click.IntRange):
    name = "whole number or 'auto'"

    def convert(
        self, value: Any, option: click.Parameter | None, context: click.Context | None
    ) -> Any:
        return value if value == "auto" else super().convert(value, option, context)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(project_version())
@click.argument("store", type=click.Path(path_type=Path))
@click.option(
    "--head",
    "heads",
    metavar="SPEC",
    multiple=True,
    default=("acm", "blind"),
    help="A head to score; repeatable.  [default: acm and blind]",
)
@click.option(
    "--delay",
    "delays",
    metavar="D|auto",
    type=_Delay(0),
    multiple=True,
    default=(0,),
    help="Rows by which labels lag; repeatable. auto outlasts the bursts.  [default: 0]",
)
@click.option(
    "--batch",
    metavar="B",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="Rows predicted before any of them is learned.",
)
@click.option(
    "--ir",
    metavar="H",
    multiple=True,
    help="Retention on the last H test rows, a share (10%) or stream:H; repeatable.",
)
@click.option("--metric", type=click.Choice(METRICS), default="cosine", show_default=True)
@click.option(
    "--protocol",
    type=click.Choice(list(PRESETS)),
    help="The ACM paper's scaler, norms, unscored rows, blind window and gradient batch.",
)
@click.option(
    "--scale",
    type=click.Choice(SCALES),
    help="Standardise each row by the rows up to it.  [default: none]",
)
@click.option(
    "--restore-norms/--no-restore-norms",
    default=None,
    help="Multiply rows by their stored norms first.",
)
@click.option(
    "--unscored",
    metavar="N",
    type=click.IntRange(0),
    help="Learn the first N rows without scoring them.",
)
@click.option(
    "--score",
    type=click.Choice(SCORES),
    default="all",
    show_default=True,
    help="other-group skips rows of a user or album that was just learned, as CLOC does.",
)
@click.option(
    "--predictions",
    metavar="[NAME=]ONLINE[,TEST]",
    multiple=True,
    help="Also score other code's predictions, such as ACM's .npy files; repeatable.",
)
@click.option("--warm-start", is_flag=True, help="Learn the pretrain split before row 0.")
@click.option("--rows", metavar="N", type=click.IntRange(1), help="Replay only the first N rows.")
@search_options
@click.option(
    "--part",
    metavar="I/N",
    callback=part_of,
    help="Only cache the I-th of N shares of the graph, as one job of an array.",
)
@click.option("--plan", is_flag=True, help="Only estimate the search's time, memory and disk.")
@click.option(
    "--out",
    metavar="RUN",
    type=click.Path(path_type=Path),
    help="A folder for report.html, summary.json, curves and predictions.",
)
@click.option("--audit/--no-audit", default=True, help="Look for bursts and duplicate test rows.")
@click.option("--report/--no-report", default=True, help="Save the page, figures and tables.")
@click.option(
    "--seeds",
    metavar="N",
    type=click.IntRange(1),
    default=1,
    help="Run each random head with N seeds and show their spread.",
)
@click.option(
    "--checkpoint",
    metavar="DIR",
    type=click.Path(path_type=Path, file_okay=False),
    help="Save learners here now and then, and resume from here.",
)
@click.option(
    "--checkpoint-every",
    metavar="SECONDS",
    type=click.FloatRange(0),
    default=300,
    show_default=True,
    help="The time between checkpoints.",
)
@click.option(
    "--list-heads",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_heads,
    help="Show the built-in heads and their options, and exit.",
)
def main(
    store: Path,
    cache: Path | None,
    no_cache: bool,
    part: tuple[int, int] | None,
    plan: bool,
    **options: Any,
) -> None:
    """Replay STORE, or a folder of ACM .npy files, and score online heads on a_t and IR_h.

    \b
    SPEC is NAME, NAME:key=value,... or FILE.py:NAME for your own head.
    The names are knn, acm, blind, ncm, slda, ridge, ranpac, randumb, sgd and er.
    Shell braces make a sweep: --head=knn:k={1,2,4}
    """
    if cache and no_cache:
        raise click.UsageError("Pass --cache or --no-cache, not both.")
    if part and (plan or no_cache or options["scheduler"]):
        raise click.UsageError("--part cannot go with --plan, --no-cache or --scheduler.")
    options["cache"] = cache or not no_cache
    with reporting():
        if part or plan:
            from evaluators.search_alone import search_alone

            search_alone(store, options, part)
            return
        run = replay(store, **options)
        show(run)
        if options["out"]:
            page = f" Open {options['out'] / 'report.html'}." * options["report"]
            log.info("Saved in %s.%s", options["out"], page)
        else:
            log.info("Pass --out RUN to save the report, curves and predictions.")
    if any(result.error for result in run.results):
        raise SystemExit(1)
