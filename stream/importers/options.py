"""The options that the commands which read tables share."""

import click

from stream.errors import InputError
from stream.importers.text import text_encoding
from stream.store.times import TIME_FORMATS


def _use_encoding(context: click.Context, _option: object, name: str | None) -> None:
    try:
        context.with_resource(text_encoding(name))
    except InputError as error:
        raise click.BadParameter(str(error)) from None


encoding_option = click.option(
    "--encoding",
    metavar="NAME",
    expose_value=False,
    callback=_use_encoding,
    help="Of text tables and lists, such as cp1252.  [default: UTF-8]",
)
time_format_option = click.option(
    "--time-format",
    type=click.Choice(TIME_FORMATS),
    help="How to read 01/02/03, or whether 43831 is a spreadsheet's date.  [default: detected]",
)
