"""The `score-identities` command. Each protocol imports the compiler only when it runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from evaluators.identity.distances import check_no_metric, distances_in, open_distances
from evaluators.identity.embeddings import AP_RULES, METRICS, RetrievalRules, comparison
from evaluators.identity.files import ColumnFiles, column_from, open_sides
from evaluators.identity.guard import Guard, check_strangers
from evaluators.identity.pairs import USUAL_FARS, pairs_of, verification
from evaluators.identity.report import check_out, hand_over, step_details
from stream.errors import InputError
from stream.importers.options import encoding_option
from stream.importers.pairs import read_pairs
from stream.runtime.machine import project_version
from stream.runtime.terminal import Group, reporting

_PATH = click.Path(path_type=Path)


def _together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _file(name: str, help: str) -> Callable[[Any], Any]:
    return click.option(name, metavar="FILE", help=help)


_json = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
_trained = _file("--trained", "The identities that were trained on, one a line.")
_guard_and_output = _together(
    encoding_option,
    _trained,
    click.option(
        "--separate-ids", is_flag=True, help="Training used the same ids for other people."
    ),
    _json,
    click.option("--out", type=_PATH, metavar="DIR", help="Save JSON, tables, plots and a page."),
)
_comparison_options = _together(
    click.option("--metric", type=click.Choice(METRICS), default=METRICS[0]),
    click.option(
        "--threads", metavar="N", type=int, help="[default: all that the process may use]"
    ),
)
_two_sets = _together(
    click.argument("file"),
    click.argument("gallery", required=False),
    _file("--labels", "The labels of FILE, if it holds none."),
    _file("--gallery-labels", "Those of GALLERY."),
)
_retrieval_options = _together(
    click.option("--ap", type=click.Choice(AP_RULES), default=AP_RULES[0], help="The rule for AP."),
    click.option("--no-cameras", is_flag=True, help="Keep matches from the query's own camera."),
)


@click.group(
    cls=Group, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(project_version())
def main() -> None:
    """Score embeddings on identities that were never trained on, in percent.

    \b
    Embeddings may be:
      an .npz or .mat file with query_f, query_label, query_cam, and the same for gallery
      a store with the splits query and gallery, or test; or one split, as STORE:SPLIT
      one array, as x.npy or FILE:NAME, with --labels
      MegaFace's files, as LIST.json:FOLDER:ENDING
    """


def _in_place_of_file(context: click.Context, _option: object, text: str | None) -> str | None:
    """The callback of --distances, with which FILE may be left out."""
    if text is not None:
        context.default_map = {"file": text}
    return text


@main.command()
@_two_sets
@click.option(
    "--distances",
    metavar="FILE",
    is_eager=True,
    callback=_in_place_of_file,
    help="A query x gallery matrix, to rank by in place of embeddings.",
)
@_file("--cameras", "The cameras of FILE.")
@_file("--gallery-cameras", "Those of GALLERY.")
@_retrieval_options
@click.option(
    "--unmatched",
    type=click.Choice(["skip", "zero"]),
    default="skip",
    help="What a query with no match in the gallery scores.",
)
@_comparison_options
@_guard_and_output
def retrieval(
    *,
    file: str,
    gallery: str | None,
    labels: str | None,
    gallery_labels: str | None,
    distances: str | None,
    cameras: str | None,
    gallery_cameras: str | None,
    ap: str,
    no_cameras: bool,
    unmatched: str,
    metric: str,
    threads: int | None,
    trained: str | None,
    separate_ids: bool,
    as_json: bool,
    out: Path | None,
) -> None:
    """Top-1, CMC, mAP and mINP of queries in a gallery.

    FILE holds both, or only the queries of GALLERY. One set alone is scored against itself.

    FILE may hold a query x gallery `distmat` in place of embeddings. With --distances, FILE gives
    only the labels and cameras, and may be left out if the options name their files.
    """
    with reporting():
        how = comparison(metric, threads)
        columns = ColumnFiles(labels=labels, groups=cameras)
        gallery_columns = ColumnFiles(labels=gallery_labels, groups=gallery_cameras)
        rules = RetrievalRules(ap=ap, cameras=not no_cameras, unmatched=unmatched)
        check_out(out, "retrieval")
        if distances is None and gallery is None:
            distances = distances_in(file)
        if distances is None:
            matrix, sides = None, open_sides(file, gallery, columns, gallery_columns)
        else:
            check_no_metric(metric)
            matrix, sides = open_distances(distances, file, gallery, columns, gallery_columns)
        Guard(trained=trained, separate_ids=separate_ids).check(sides)
        from evaluators.identity.retrieval import matrix_retrieval, retrieval

        if matrix is None:
            scores = retrieval(sides.query, sides.gallery, how, rules)
        else:
            scores = matrix_retrieval(sides.query, sides.gallery, matrix, rules)
        hand_over("retrieval", scores, out, as_json=as_json)


@main.command()
@_two_sets
@_comparison_options
@_guard_and_output
def centres(
    *,
    file: str,
    gallery: str | None,
    labels: str | None,
    gallery_labels: str | None,
    metric: str,
    threads: int | None,
    trained: str | None,
    separate_ids: bool,
    as_json: bool,
    out: Path | None,
) -> None:
    """Top-1 by the nearest class centre.

    The gallery makes the centres, or with one set its own rows do. No probe is part of its centre.
    """
    with reporting():
        how = comparison(metric, threads)
        columns = ColumnFiles(labels=labels), ColumnFiles(labels=gallery_labels)
        check_out(out, "centres")
        sides = open_sides(file, gallery, *columns)
        Guard(trained=trained, separate_ids=separate_ids).check(sides)
        from evaluators.identity.centres import centres

        hand_over("centres", centres(sides.query, sides.gallery, how), out, as_json=as_json)


@main.command()
@click.argument("file")
@click.option("--pairs", "listing", type=_PATH, metavar="FILE", help="LFW's pairs.txt.")
@_file("--ids", "Each row's image name. With none, rows 2k and 2k + 1 are pair k.")
@_file("--same", "In place of --pairs: 1 or 0 for each pair.")
@click.option(
    "--far",
    metavar="SHARE",
    type=float,
    multiple=True,
    default=USUAL_FARS,
    help="Give TAR at this FAR; repeatable.",
)
@_guard_and_output
def pairs(
    *,
    file: str,
    listing: Path | None,
    ids: str | None,
    same: str | None,
    far: tuple[float, ...],
    trained: str | None,
    separate_ids: bool,
    as_json: bool,
    out: Path | None,
) -> None:
    """Accuracy over LFW's folds, and TAR at a FAR.

    A store that was made from pairs.txt or an insightface file knows its pairs.
    """
    with reporting():
        if listing and same:
            raise InputError("Pass --pairs or --same, not both.")
        check_out(out, "pairs")
        listed = read_pairs(listing) if listing else []
        people = [photo.name for pair in listed for photo in (pair.first, pair.second)]
        sides = open_sides(file, None, ColumnFiles(ids=ids, same=same))
        Guard(trained=trained, separate_ids=separate_ids).check(sides, people)
        if sides.gallery:
            raise InputError(f"{file} holds a query and a gallery. Name one, as PATH:NAME.")
        scores = verification(sides.query, pairs_of(sides.query, listing), far)
        hand_over("pairs", scores, out, as_json=as_json)


@main.command()
@click.argument("probes")
@click.argument("others", metavar="[DISTRACTORS]", required=False)
@_file("--labels", "The labels of PROBES, if it holds none.")
@click.option("--rank", metavar="K", type=int, multiple=True, default=(1, 10), help="Repeatable.")
@_comparison_options
@_guard_and_output
def distractors(
    *,
    probes: str,
    others: str | None,
    labels: str | None,
    rank: tuple[int, ...],
    metric: str,
    threads: int | None,
    trained: str | None,
    separate_ids: bool,
    as_json: bool,
    out: Path | None,
) -> None:
    """MegaFace's rank-k among 10, 100, ... distractors.

    PROBES may hold the distractors too, as a gallery whose labels are all -1.
    """
    with reporting():
        how = comparison(metric, threads)
        check_out(out, "distractors")
        sides = open_sides(probes, others, ColumnFiles(labels=labels))
        Guard(trained=trained, separate_ids=separate_ids).check(sides)
        if sides.gallery is None:
            raise InputError(f"{probes} holds no distractors. Name their file after it.")
        if others is None:
            check_strangers(sides.query, sides.gallery)
        from evaluators.identity.distractors import distractors

        scores = distractors(sides.query, sides.gallery, how, rank)
        hand_over("distractors", scores, out, as_json=as_json)


@main.command()
@click.argument("experiment", type=_PATH)
@_retrieval_options
@_comparison_options
@encoding_option
@_trained
@click.option(
    "--separate-ids",
    metavar="NAME",
    multiple=True,
    help="Training used this set's ids for other people.",
)
@_json
@click.option("--out", type=_PATH, metavar="DIR", help="[default: EXPERIMENT/report]")
def steps(
    *,
    experiment: Path,
    ap: str,
    no_cameras: bool,
    metric: str,
    threads: int | None,
    trained: str | None,
    separate_ids: tuple[str, ...],
    as_json: bool,
    out: Path | None,
) -> None:
    """Every step of an experiment, as mean ± deviation over seeds.

    EXPERIMENT is what train-continual wrote, or any folder of METHOD/seed-0/step-01/NAME.npz.
    """
    with reporting():
        from evaluators.identity.steps import StepOptions, open_experiment, score_experiment

        files, out = open_experiment(experiment), out or experiment / "report"
        check_out(out, "steps", set(files.sets()))
        options = StepOptions(
            how=comparison(metric, threads),
            rules=RetrievalRules(ap=ap, cameras=not no_cameras),
            trained=column_from(trained, "labels").tolist() if trained else None,
            separate_ids=separate_ids,
        )
        scores = score_experiment(files, options)
        hand_over("steps", scores, out, step_details(scores, files.record), as_json=as_json)
