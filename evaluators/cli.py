"""The `replay-stream` command."""

from pathlib import Path
from typing import Any

import click

from evaluators.options import Options
from evaluators.protocol import KEEPS, METRICS, PRESETS, SCALES, SCORES
from evaluators.replay import run_replay
from evaluators.terminal import show
from stream.neighbours.settings import ENGINES, MODES, USUAL_RECALL
from stream.runtime.machine import project_version
from stream.runtime.progress import log
from stream.runtime.terminal import part_of, reporting
from stream.store.unlabelled import MEANINGS

_FOLDER = click.Path(path_type=Path, file_okay=False)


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


class _NumberOr(click.IntRange):
    """A whole number of at least `least`, or one word."""

    def __init__(self, word: str, least: int) -> None:
        super().__init__(least)
        self.word, self.name = word, f"whole number or '{word}'"

    def convert(
        self, value: Any, option: click.Parameter | None, context: click.Context | None
    ) -> Any:
        return value if value == self.word else super().convert(value, option, context)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(project_version())
@click.argument("store", type=click.Path(path_type=Path))
@click.option(
    "--head",
    "heads",
    metavar="[NAME=]SPEC",
    multiple=True,
    default=("acm", "blind"),
    help="A head to score, and its name in tables; repeatable.  [default: acm and blind]",
)
@click.option(
    "--delay",
    "delays",
    metavar="D|auto",
    type=_NumberOr("auto", 0),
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
@click.option(
    "--order",
    metavar="SPEC|FILE",
    default="stored",
    show_default=True,
    help="stored, shuffle, classes:tasks=10, blurry:tasks=5, groups, or a file of row numbers.",
)
@click.option(
    "--orders",
    metavar="N",
    type=click.IntRange(1),
    default=1,
    help="Replay in N orders, counting up from the order's seed, and show their spread.",
)
@click.option(
    "--test-every",
    metavar="N|P%|task",
    help="Also score the test split along the way, for A_auc, A_avg and forgetting.",
)
@click.option(
    "--tasks",
    metavar="N",
    type=click.IntRange(1),
    help="Take N equal stretches of the stream for tasks, and test after each.",
)
@click.option(
    "--capacity",
    metavar="M|all",
    type=_NumberOr("all", 1),
    multiple=True,
    default=("all",),
    help="The most rows that neighbour heads and er may hold; repeatable.  [default: all]",
)
@click.option(
    "--keep",
    type=click.Choice(KEEPS),
    default="recent",
    show_default=True,
    help="Which rows a full memory holds.",
)
@click.option(
    "--labelled",
    metavar="SHARE",
    type=float,
    default=1.0,
    help="The share of rows that ever get their label. All rows are scored.",
)
@click.option(
    "--minus-one",
    type=click.Choice(MEANINGS),
    help="What the label -1 is.  [default: unlabelled among 0, 1, 2, ...; a class beside 1 alone]",
)
@click.option(
    "--sample",
    metavar="N",
    type=click.IntRange(1),
    help="Predict and score only N rows, spread over the stream. All rows are still learned.",
)
@click.option(
    "--top",
    metavar="K",
    type=click.IntRange(1),
    help="Also count a row as right when its class is among a head's K highest.",
)
@click.option("--test/--no-test", default=True, help="Score the test split, if the store has one.")
@click.option(
    "--search",
    type=click.Choice(MODES),
    default="auto",
    show_default=True,
    help="auto is exact while that is affordable.",
)
@click.option(
    "--recall",
    metavar="SHARE",
    type=float,
    default=USUAL_RECALL,
    show_default=True,
    help="The share of true neighbours that an approximate search should find.",
)
@click.option(
    "--search-seed",
    metavar="N",
    type=click.IntRange(0),
    default=0,
    help="Seeds an approximate search and its audit.",
)
@click.option(
    "--engine",
    type=click.Choice(ENGINES),
    default="auto",
    show_default=True,
    help="auto is cuda where that can run, and otherwise cpu.",
)
@click.option(
    "--graph-k",
    metavar="K",
    type=click.IntRange(1),
    help="Neighbours a row in the graph.  [default: 16, or the largest k]",
)
@click.option(
    "--threads",
    metavar="N",
    type=click.IntRange(1),
    help="[default: all that this process may use]",
)
@click.option(
    "--memory",
    metavar="SIZE",
    help="The most to allocate, such as 12G.  [default: all that this process may use]",
)
@click.option(
    "--scratch",
    metavar="DIR",
    type=_FOLDER,
    help="Where working files go; best on a local disk.  [default: beside the cache]",
)
@click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Spread the work over this Dask scheduler's workers.",
)
@click.option(
    "--cache",
    metavar="DIR",
    type=_FOLDER,
    help="Where graphs and results are kept.  [default: in the store]",
)
@click.option("--no-cache", is_flag=True, help="Neither read nor keep a graph or result.")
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
    type=_FOLDER,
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
    **keywords: Any,
) -> None:
    """Replay STORE, or a folder of ACM .npy files, and score online heads on a_t and IR_h.

    \b
    SPEC is HEAD, HEAD:key=value,... or FILE.py:NAME for your own head.
    The heads are knn, acm, blind, ncm, slda, ridge, ranpac, randumb, fecam, sgd and er.
    Shell braces make a sweep: --head=knn:k={1,2,4}
    """
    if cache and no_cache:
        raise click.UsageError("Pass --cache or --no-cache, not both.")
    if part and (plan or no_cache or keywords["scheduler"]):
        raise click.UsageError("--part cannot go with --plan, --no-cache or --scheduler.")
    if (part or plan) and keywords["sample"]:
        raise click.UsageError("--part and --plan concern the whole graph. Leave out --sample.")
    options = Options.of(cache=cache or not no_cache, **keywords)
    with reporting():
        if part or plan:
            from evaluators.search_only import search_only

            search_only(store, options, part)
            return
        run = run_replay(store, options)
        show(run)
        if (out := options.machine.out) is None:
            log.info("Pass --out RUN to save the report, curves and predictions.")
        elif options.output.report:
            log.info("Saved in %s. Open %s.", out, Path(out, "report.html"))
        else:
            log.info("Saved in %s.", out)
    if any(result.error for result in run.results):
        raise SystemExit(1)
