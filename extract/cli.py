"""The `extract-features` command."""

import os
import re
import warnings
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from extract import Settings, extract_features
from extract.api import MAX_FAILURES
from extract.settings import DECODERS, DTYPES, INTERPOLATIONS, PAPER_BACKBONE, POOLINGS, PRECISIONS
from stream import open_store
from stream.importers.options import encoding_option, time_format_option
from stream.runtime.machine import project_version
from stream.runtime.terminal import Command, part_of, printable, reporting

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


def _numbers(_context: object, _option: object, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"'{text}' is not 0.5, or three as in 0.5,0.4,0.3.") from None


class _Command(Command):
    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        """--mean 0.5 0.4 0.3, as timm's scripts take it, is one value to click."""
        for at in reversed(range(len(words) - 3)):
            three = words[at + 1 : at + 4]
            if words[at] in ("--mean", "--std") and all(re.fullmatch(r"[0-9.]+", w) for w in three):
                words[at + 1 : at + 4] = [",".join(three)]
        return super().parse_args(context, words)


def _show(store: Path) -> None:
    splits = open_store(store).splits
    dim = next(iter(splits.values())).features.shape[1]
    sizes = ", ".join(f"{len(split):,} in '{name}'" for name, split in splits.items())
    click.echo(printable(f"{store}: {dim}-d rows, {sizes}."))


@click.command(
    cls=_Command, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(project_version())
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("store", type=click.Path(path_type=Path))
@click.option("--images", metavar="DIR", help="The folder or zip where a list's paths start.")
@click.option(
    "--layout",
    metavar="PATTERN",
    help="The folders between SOURCE and the images, as in '{group}/{label}'. "
    "Also {split}, {time} and *.",
)
@click.option(
    "--column",
    "columns",
    metavar="ROLE=NAME",
    multiple=True,
    callback=_columns,
    help="The column or JSON key with the path, label, time, group or split.",
)
@time_format_option
@encoding_option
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
    help="A timm model, a transformers model (OWNER/MODEL or a folder), or FILE.py:NAME.  "
    f"[default: {PAPER_BACKBONE}, with the ACM paper's size and crop]",
)
@click.option(
    "--weights", metavar="FILE[:KEY]", help="A checkpoint, in place of the hub's weights."
)
@click.option(
    "--pooling",
    type=click.Choice(POOLINGS),
    help="For a transformers model.  [default: as its makers pool it]",
)
@click.option(
    "--size",
    metavar="PX|HxW",
    callback=size_of,
    help="The backbone's input.  [default: its own]",
)
@click.option(
    "--crop",
    type=float,
    help="The central share of the short side to keep.  [default: the backbone's own]",
)
@click.option("--no-crop", is_flag=True, help="Stretch the whole image to --size.")
@click.option("--interpolation", type=click.Choice(INTERPOLATIONS), default=_USUAL.interpolation)
@click.option(
    "--mean",
    metavar="M|R,G,B",
    callback=_numbers,
    help="Taken from pixels of 0 to 1.  [default: the backbone's own]",
)
@click.option(
    "--std",
    metavar="S|R,G,B",
    callback=_numbers,
    help="What they are then divided by.  [default: its own]",
)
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
      a standard set as it ships, such as CORe50, CLEAR, DomainNet or CUB-200
      a PyTorch data set, as FILE.py:NAME or torchvision:NAME --images ROOT
      a CLDatasets folder (CLOC, CGLM), unpacked or with its zips
      a CSV or TSV file with paths and labels, or a folder with one for each split
      a WebDataset tar, a folder of them, or img2dataset's files
      a Hugging Face image data set, in Parquet or Arrow files or in folders
      an MXNet RecordIO file, such as insightface's train.rec
      a folder, zip or tar with a folder for each class, or as --layout says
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
        if no_crop or options["crop"] is None:
            options["crop"] = None if no_crop else _USUAL.crop
        settings = Settings(**{field.name: options.pop(field.name) for field in fields(Settings)})
        extract_features(source, store, settings, step=step, **options)
        if step in ("all", "finish") and not options["part"]:
            _show(store)
