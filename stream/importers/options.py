"""The option that every command which reads times shares."""

import click

from stream.store.times import TIME_FORMATS

time_format_option = click.option(
    "--time-format",
    type=click.Choice(TIME_FORMATS),
    help="How to read 01/02/03, or whether 43831 is a spreadsheet's date.  [default: detected]",
)
