"""The `score-identities` command. Each protocol imports the compiler only when it runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from evaluators.identity.embeddings import AP_RULES, METRICS, comparison
from evaluators.identity.inputs import opened
from evaluators.identity.layout import open_experiment
from evaluators.identity.loading import column_from
from evaluators.identity.output import hand_over
from evaluators.identity.pairing import pairs_of
from evaluators.identity.pairs import USUAL_FARS, verification
from evaluators.identity.showing import step_details
from stream.errors import InputError
from stream.importers.identities import JUNK, identity_key
from stream.importers.pairs import read_pairs
from stream.runtime.terminal import reporting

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
_ending = _together(
    _trained,
    click.option(
        "--separate-ids", is_flag=True, help="Training used the same ids for other people."
    ),
    _json,
    click.option("--out", type=_PATH, metavar="DIR", help="Save JSON, tables, plots and a page."),
)
_comparing = _together(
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
_retrieving = _together(
    click.option("--ap", type=click.Choice(AP_RULES), default=AP_RULES[0], help="The rule for AP."),
    click.option("--no-cameras", is_flag=True, help="Keep matches from the query's own camera."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="replay-stream")
def main() -> None:
    """Score embeddings on identities that were never trained on, in percent.

    \b
    Embeddings may be:
      an .npz or .mat file with query_f, query_label, query_cam, and the same for gallery
      a store with the splits query and gallery, or test; or one split, as STORE:SPLIT
      one array, as x.npy or FILE:NAME, with --labels
      MegaFace's files, as LIST.json:FOLDER:ENDING
    """


@main.command()
@_two_sets
@_file("--cameras", "The cameras of FILE.")
@_file("--gallery-cameras", "Those of GALLERY.")
@_retrieving
@click.option(
    "--unmatched",
    type=click.Choice(["skip", "zero"]),
    default="skip",
    help="What a query with no match in the gallery scores.",
)
@_comparing
@_ending
def retrieval(file: str, gallery: str | None, **options: Any) -> None:
    """Top-1, CMC, mAP and mINP of queries in a gallery.

    FILE holds both, or only the queries of GALLERY. One set alone is scored against itself.
    """
    with reporting():
        how = comparison(options["metric"], options["threads"])
        sides = opened(file, gallery, options)
        from evaluators.identity.retrieval import retrieval

        scores = retrieval(
            *sides, how, options["ap"], not options["no_cameras"], options["unmatched"]
        )
        hand_over("retrieval", scores, options["as_json"], options["out"])


@main.command()
@_two_sets
@_comparing
@_ending
def centres(file: str, gallery: str | None, **options: Any) -> None:
    """Top-1 by the nearest class centre.

    The gallery makes the centres, or with one set its own rows do. No probe is part of its centre.
    """
    with reporting():
        how = comparison(options["metric"], options["threads"])
        sides = opened(file, gallery, options)
        from evaluators.identity.centres import centres

        hand_over("centres", centres(*sides, how), options["as_json"], options["out"])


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
@_ending
def pairs(file: str, listing: Path | None, far: tuple[float, ...], **options: Any) -> None:
    """Accuracy over LFW's folds, and TAR at a FAR.

    A store that was made from pairs.txt or an insightface file knows its pairs.
    """
    with reporting():
        if listing and options["same"]:
            raise InputError("Pass --pairs or --same, not both.")
        names = (
            [photo.name for pair in read_pairs(listing) for photo in pair[:2]] if listing else []
        )
        embeddings, gallery = opened(file, None, options, names)
        if gallery:
            raise InputError(f"{file} holds a query and a gallery. Name one, as PATH:NAME.")
        scores = verification(embeddings, pairs_of(embeddings, listing), far)
        hand_over("pairs", scores, options["as_json"], options["out"])


@main.command()
@click.argument("probes")
@click.argument("others", metavar="[DISTRACTORS]", required=False)
@_file("--labels", "The labels of PROBES, if it holds none.")
@click.option("--rank", metavar="K", type=int, multiple=True, default=(1, 10), help="Repeatable.")
@_comparing
@_ending
def distractors(probes: str, others: str | None, rank: tuple[int, ...], **options: Any) -> None:
    """MegaFace's rank-k among 10, 100, ... distractors.

    PROBES may hold the distractors too, as a gallery whose labels are all -1.
    """
    with reporting():
        how = comparison(options["metric"], options["threads"])
        query, gallery = opened(probes, others, options)
        if gallery is None:
            raise InputError(f"{probes} holds no distractors. Name their file after it.")
        ours, theirs = (
            set() if side.labels is None else set(map(identity_key, set(side.labels.tolist())))
            for side in (query, gallery)
        )
        if others is None and (shared := sorted(ours & theirs - {str(JUNK)})):
            raise InputError(
                f"'{shared[0]}' is both a probe and in {gallery.name}, so those rows are no "
                "distractors. Use score-identities retrieval, or give them the label -1."
            )
        from evaluators.identity.distractors import distractors

        scores = distractors(query, gallery, how, rank)
        hand_over("distractors", scores, options["as_json"], options["out"])


@main.command()
@click.argument("experiment", type=_PATH)
@_retrieving
@_comparing
@_trained
@click.option(
    "--separate-ids",
    metavar="NAME",
    multiple=True,
    help="Training used this set's ids for other people.",
)
@_json
@click.option("--out", type=_PATH, metavar="DIR", help="[default: EXPERIMENT/report]")
def steps(experiment: Path, trained: str | None, **options: Any) -> None:
    """Every step of an experiment, as mean ± deviation over seeds.

    EXPERIMENT is what train-continual wrote, or any folder of METHOD/seed-0/step-01/NAME.npz.
    """
    with reporting():
        from evaluators.identity.experiment import Rules, score_experiment

        record, how = open_experiment(experiment), comparison(options["metric"], options["threads"])
        known = column_from(trained, "labels").tolist() if trained else record.get("trained")
        separate = [*options["separate_ids"], *record.get("separate_ids", ())]
        rules = Rules(how, options["ap"], not options["no_cameras"], known, separate)
        scores = score_experiment(experiment, record, rules)
        out = options["out"] or experiment / "report"
        hand_over("steps", scores, options["as_json"], out, step_details(scores, record))
