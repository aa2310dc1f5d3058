"""The `replay-stream` command."""

from pathlib import Path
from typing import Any

import click

from evaluators import Run, replay
from evaluators.protocol import BLIND_WINDOWS, METRICS, SCALES, SEARCHES
from stream.progress import log
from stream.terminal import print_table, printable, reporting


def _caption(run: Run) -> str:
    data, rules, search = run.data, run.protocol, run.search
    rows = f"{rules['rows']:,} rows"
    if rules["partial"]:
        rows = f"PARTIAL, the first {rules['rows']:,} of {data['rows']['train']:,} rows"
    facts = [
        rows,
        data["synthetic"] and "synthetic",
        rules["name"]
        and f"protocol {rules['name']}" + " with departures" * bool(rules["departures"]),
        rules["metric"],
        rules["scale"] == "online" and "scaled online",
        rules["restore_norms"] and "norms restored",
        rules["warm_start"] and "warm start",
        rules["unscored"] and f"first {rules['unscored']:,} unscored",
    ]
    caption = f"{data['store']}: {', '.join(filter(None, facts))}."
    if "kernel" in search:
        how = "read from the cache" if search["cached"] else f"computed ({search['kernel']})"
        caption += f"\nExact {search['k']}-neighbour graph {how} in {search['seconds']:.2f} s."
    return caption


def _show(run: Run) -> None:
    click.echo(printable(_caption(run)) + "\n")
    header = ["head", "delay", "batch", "a_T", "correct", "scored"]
    header += [*(f"IR_{key}" for key in run.IR_spans), "seconds"]
    rows = [
        [
            *(
                r.head,
                str(r.delay),
                str(r.batch),
                f"{r.a_T:.4f}",
                f"{r.correct:,}",
                f"{r.scored:,}",
            ),
            *(f"{value:.4f}" for value in r.IR.values()),
            f"{r.seconds:.2f}",
        ]
        for r in run.results
    ]
    print_table(header, rows, left=(0,))
    if run.IR_spans:
        spans = (f"IR_{key}: {span['test_rows']:,}" for key, span in run.IR_spans.items())
        click.echo(f"\nTest rows in {'; '.join(spans)}.")


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="replay-stream")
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
    metavar="D",
    type=click.IntRange(0),
    multiple=True,
    default=(0,),
    help="Rows by which labels lag; repeatable.  [default: 0]",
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
    type=click.Choice(list(BLIND_WINDOWS)),
    help="The ACM paper's scaler, norms, unscored rows and blind window.",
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
@click.option("--warm-start", is_flag=True, help="Learn the pretrain split before row 0.")
@click.option("--rows", metavar="N", type=click.IntRange(1), help="Replay only the first N rows.")
@click.option("--search", type=click.Choice(SEARCHES), default="auto", show_default=True)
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
    "--cache",
    metavar="DIR",
    type=click.Path(path_type=Path, file_okay=False),
    help="Where graphs are kept.  [default: in the store]",
)
@click.option("--no-cache", is_flag=True, help="Neither read nor keep a graph.")
@click.option(
    "--out",
    metavar="RUN",
    type=click.Path(path_type=Path),
    help="A folder for summary.json, curves and predictions.",
)
def main(store: Path, cache: Path | None, no_cache: bool, **options: Any) -> None:
    """Replay STORE, or a folder of ACM .npy files, and score online heads on a_t and IR_h.

    \b
    Heads, with their defaults:
      knn:k=1,weights=uniform,ties=nearest     (weights=distance, ties=smallest)
      acm:max_k=16,period=1000,window=1000,start_k=2
      blind:window=1
    Shell braces make a sweep: --head=knn:k={1,2,4}
    """
    if cache and no_cache:
        raise click.UsageError("Pass --cache or --no-cache, not both.")
    with reporting():
        _show(replay(store, cache=cache or not no_cache, **options))
        if options["out"]:
            log.info("Saved in %s.", options["out"])
        else:
            log.info("Pass --out RUN to save the summary, curves and predictions.")
