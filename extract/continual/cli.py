"""The `train-continual` command."""

import os
import shlex
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from extract.cli import size_of
from extract.continual.api import train_continual
from extract.continual.options import OPTIMISERS, PRECISIONS, PRESETS, SCHEDULES, TRAIN, USUAL_SEEDS
from stream.importers.options import encoding_option
from stream.runtime.machine import project_version
from stream.runtime.terminal import Command, part_of, printable, reporting

F = TypeVar("F", bound=Callable[..., Any])


def _named(_context: object, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, equals, path = text.partition("=")
        if not equals and option.name in ("images", "landmarks", "layouts"):
            name, path = TRAIN, text
        if not path or name in found:
            cause = "repeats a name" if path else "names no set"
            raise click.BadParameter(f"'{text}' {cause}. Write NAME=PATH, as in lfw=lfw.bin.")
        found[name] = path
    return found


def _by_name(*names: str, metavar: str, help: str) -> Callable[[F], F]:
    return click.option(*names, metavar=metavar, multiple=True, callback=_named, help=help)


@click.command(
    cls=Command, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(project_version())
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@_by_name("--eval", "evals", metavar="NAME=SOURCE", help="A set to embed after every step.")
@_by_name("--distractors", metavar="NAME=SOURCE", help="Distractors for the probes of --eval NAME.")
@_by_name("--images", metavar="[NAME=]DIR", help="Where the paths in a set's list start.")
@_by_name(
    "--layout", "layouts", metavar="[NAME=]PATTERN", help="A set's folders: '{label}/{label}'."
)
@_by_name("--landmarks", metavar="[NAME=]FILE", help="Five points for each face, to align it by.")
@click.option(
    "--separate-ids",
    metavar="NAME",
    multiple=True,
    help="This set and SOURCE use the same numbers for different identities.",
)
@click.option(
    "--unseen-share",
    metavar="SHARE",
    type=float,
    help="Hold this share of SOURCE's identities out of training, as the set 'unseen'.",
)
@click.option(
    "--method",
    "methods",
    metavar="SPEC",
    multiple=True,
    help="first-step, finetune, lfl, lwf, fkd, joint or FILE.py:Class, with any options as in "
    "fkd:top=50.  [default: all six]",
)
@click.option("--steps", type=int, help="Disjoint steps of identities.  [default: 5]")
@click.option("--split", metavar="FILE", help="The steps' identities, as lines '0: [12, 57]'.")
@encoding_option
@click.option("--seeds", default=USUAL_SEEDS, help="How many, counting from 0.")
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    help="The values of the options from here to --precision.  [default: person, or for a store "
    "projector]",
)
@click.option("--backbone", metavar="NAME", help="A timm model, or FILE.py:NAME.")
@click.option("--weights", metavar="hub|none|FILE", help="The backbone's starting weights.")
@click.option("--size", metavar="PX|HxW", callback=size_of, help="Images are stretched to this.")
@click.option("--dim", type=int, help="The embedding's width.")
@click.option("--epochs", type=int, help="In each step.")
@click.option("--batch", type=int, help="Images an update.")
@click.option("--optimiser", type=click.Choice(OPTIMISERS))
@click.option("--lr", type=float, help="The learning rate in the first step.")
@click.option("--later-lr", type=float, help="In later steps. It follows --lr unless given.")
@click.option("--momentum", type=float, help="Or Adam's first beta.")
@click.option("--weight-decay", type=float)
@click.option(
    "--schedule", type=click.Choice(SCHEDULES), help="Of the learning rate within each step."
)
@click.option("--warmup", type=float, help="The share of a step over which the rate rises.")
@click.option("--flip/--no-flip", default=None, help="Mirror half of the training images.")
@click.option("--shift", type=int, help="Move training images by up to this many pixels.")
@click.option("--erase", type=float, help="The chance of blanking a rectangle in one.")
@click.option("--mirror/--no-mirror", default=None, help="Add each mirror image's embedding.")
@click.option("--aligned", is_flag=True, default=None, help="Faces of any size need no landmarks.")
@click.option("--precision", type=click.Choice(PRECISIONS), help="Of the backbone.")
@click.option(
    "--part", metavar="I/N", callback=part_of, help="Do the I-th of N shares of the runs."
)
@click.option("--device", metavar="auto|cpu|cuda|cuda:N", default="auto")
@click.option("--threads", metavar="N", type=int, help="[default: all that the process may use]")
def main(source: Path, out: Path, **options: Any) -> None:
    """Learn the identities of SOURCE in steps, and save weights and embeddings after each to OUT.
    Run it again to resume, or to add methods, seeds or sets.

    \b
    SOURCE, and each set, may be:
      a folder or zip with a folder for each identity, or a CSV file of paths and labels
      CRL-person, Market-1501, Duke or MSMT17
      LFW's pairs.txt, an insightface .bin file or a MegaFace list (only to score)
      a store, to train only a projector on its features
    """
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    with reporting(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        train_continual(source, out, **options)
        done = "This part is done. When all are" if options["part"] else "Done. For the scores"
        click.echo(printable(f"{done}: score-identities steps {shlex.quote(str(out))}"))
