"""The `extract-features` command."""

import os
import re
import warnings
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from extract import Settings, extract_features
from extract.api import MAX_FAILURES
from extract.settings import DECODERS, DTYPES, INTERPOLATIONS, POOLINGS, PRECISIONS
from stream import open_store
from stream.importers.options import time_format_option
from stream.runtime.machine import project_version
from stream.runtime.terminal import part_of, printable, reporting

_USUAL = Settings()


def size_of(_context: object, _option: object, text: str | None) -> tuple[int, int] | None:
    """The callback of a --size PX|HxW option."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)):
        raise click.BadParameter(
            f"'{text}' is not a size. Write 224, or height and width: 256x128."
        )
    return int(match[1]), int(match[2] or match[1])


def _columns(_context: object, _option: object, texts: tuple[str, ...]) -> dict[str, str]:
    if odd := [text for text in texts if "=" not in text]:
        raise click.BadParameter(f"'{odd[0]}' names no role. Write ROLE=NAME, as in label=country.")
    return dict(text.split("=", 1) for text in texts)


def _show(store: Path) -> None:
    splits = open_store(store).splits
    dim = next(iter(splits.values())).features.shape[1]
    sizes = ", ".join(f"{len(split):,} in '{name}'" for name, split in splits.items())
    click.echo(printable(f"{store}: {dim}-d rows, {sizes}."))


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(project_version())
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("store", type=click.Path(path_type=Path))
@click.option("--images", metavar="DIR", help="The folder or zip where a list's paths start.")
@click.option(
    "--column",
    "columns",
    metavar="ROLE=NAME",
    multiple=True,
    callback=_columns,
    help="The column or JSON key with the path, label, time, group or split.",
)
@time_format_option
@click.option("--shuffle", is_flag=True, help="Shuffle the rows even if the source has an order.")
@click.option(
    "--pretrain-share",
    type=float,
    help="The first rows, which fit the projector.  [default: 0.2 if there are no splits]",
)
@click.option(
    "--test-share",
    type=float,
    help="Rows held out at random.  [default: 0.1 if there are no splits]",
)
@click.option("--seed", default=_USUAL.seed, help="For shuffling, splitting and the projector.")
@click.option(
    "--backbone",
    metavar="NAME",
    default=_USUAL.backbone,
    help="A timm model, a transformers model (OWNER/MODEL or a folder), or FILE.py:NAME.",
)
@click.option(
    "--weights", metavar="FILE[:KEY]", help="A checkpoint, in place of the hub's weights."
)
@click.option(
    "--pooling",
    type=click.Choice(POOLINGS),
    help="For a transformers model.  [default: the first of these that it has]",
)
@click.option(
    "--size",
    metavar="PX|HxW",
    callback=size_of,
    help="The backbone's input.  [default: 224, or its fixed size]",
)
@click.option("--crop", default=_USUAL.crop, help="The central share of the short side to keep.")
@click.option("--no-crop", is_flag=True, help="Stretch the whole image to --size.")
@click.option("--interpolation", type=click.Choice(INTERPOLATIONS), default=_USUAL.interpolation)
@click.option(
    "--decode",
    type=click.Choice(DECODERS),
    default=_USUAL.decode,
    help="'draft' and 'gpu' decode JPEGs faster, and not to the same pixels.",
)
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default=_USUAL.precision,
    help="'auto' is the fastest that agrees with float32.",
)
@click.option("--projector", metavar="train|none|FILE", default=_USUAL.projector)
@click.option("--dim", default=_USUAL.dim, help="The width of a projector that is trained.")
@click.option("--epochs", type=int, help="Its epochs.  [default: 10, or enough for 300 updates]")
@click.option("--normalise/--no-normalise", default=_USUAL.normalise, help="Store unit rows.")
@click.option("--dtype", type=click.Choice(DTYPES), default=_USUAL.dtype, help="As stored.")
@click.option("--shard-rows", type=int, help="Rows a shard.  [default: 256 to 32,768]")
@click.option("--fetch", is_flag=True, help="Only download the backbone to the hub's cache.")
@click.option("--prepare", is_flag=True, help="Only fetch weights, plan and fit the projector.")
@click.option("--part", metavar="I/N", callback=part_of, help="Only do the I-th of N shares.")
@click.option("--finish", is_flag=True, help="Only join the parts' shards into the store.")
@click.option("--scheduler", metavar="ADDRESS", help="Spread shards over this Dask cluster.")
@click.option("--replace", is_flag=True, help="Replace a store, or a job with other settings.")
@click.option("--max-failures", default=MAX_FAILURES, help="Stop if a larger share is unreadable.")
@click.option(
    "--device", metavar="auto|cpu|cuda|cuda:N", default="auto", help="'auto' uses all GPUs."
)
@click.option("--threads", type=int, help="[default: all that the process may use]")
@click.option("--batch", type=int, help="Images a batch.  [default: 4 on a CPU, 128 on a GPU]")
def main(
    source: Path,
    store: Path,
    *,
    no_crop: bool,
    fetch: bool,
    prepare: bool,
    finish: bool,
    **options: Any,
) -> None:
    """Turn the images of SOURCE into the features of STORE. Run it again to resume.

    \b
    SOURCE may be:
      a CLDatasets folder (CLOC, CGLM), unpacked or with its zips
      a CSV or TSV file with paths and labels, or a folder with one for each split
      a WebDataset tar, or a folder of them
      a Hugging Face image data set, in Parquet or Arrow files
      an MXNet RecordIO file, such as insightface's train.rec
      a folder, zip or tar with a folder for each class
      a store made with --projector none, to try a projector without the images
    """
    steps = {"fetch": fetch, "prepare": prepare, "finish": finish}
    step, *others = [name for name, given in steps.items() if given] or ["all"]
    if others:
        raise click.UsageError(f"Pass --{step} or --{others[0]}, not both.")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with reporting(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # Faults are listed by image instead.
        settings = Settings(**{field.name: options.pop(field.name) for field in fields(Settings)})
        if no_crop:
            settings = replace(settings, crop=None)
        extract_features(source, store, settings, step=step, **options)
        if step in ("all", "finish") and not options["part"]:
            _show(store)
