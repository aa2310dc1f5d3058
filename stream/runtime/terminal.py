"""What every command shares: notes on stderr, and one message in place of a traceback."""

import errno
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click

from stream.errors import InputError, checked_part
from stream.runtime.atomic import final_names
from stream.runtime.progress import log, lossy_stderr
from stream.runtime.signals import Stoppable

_REMEDIES = {
    errno.ENOSPC: "Free some space, or choose a folder on another disk.",
    errno.EDQUOT: "Free some space, or choose a folder on another disk.",
    errno.EACCES: "Check its permissions, or choose another place.",
    errno.EMFILE: "Raise the limit, as with `ulimit -n 4096`, and run the command again.",
    errno.ENFILE: "The whole machine has run out of them. Run the command again when it has some.",
    errno.EROFS: "Choose a place that can be written.",
}


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


class _ToStderr(logging.Handler):
    def __init__(self, stop: Stoppable) -> None:
        super().__init__()
        self._stop = stop

    def emit(self, record: logging.LogRecord) -> None:
        if self._stop.asked:  # What fails from now on fails because of that.
            return
        prefix = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=lossy_stderr(), flush=True)


@contextmanager
def reporting() -> Iterator[None]:
    """Wraps a command's body."""
    stop = Stoppable()
    handler, level = _ToStderr(stop), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with stop:
            yield
    except InputError as error:
        raise click.ClickException(printable(str(error))) from None
    except BrokenPipeError:
        raise  # click exits quietly.
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        place = f"{final_names(str(error.filename))}: " if error.filename else ""
        remedy = _REMEDIES.get(error.errno or 0, "Check the path and run the command again.")
        raise click.ClickException(printable(f"{place}{cause}. {remedy}")) from None
    except MemoryError:
        raise click.ClickException("Out of memory. Try fewer rows, heads or neighbours.") from None
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class Command(click.Command):
    """Refuses a second value for an option that takes one, where click would keep the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, count in given.items():
            if count > 1 and not option.multiple:
                names = " or ".join(option.opts + option.secondary_opts)
                raise click.UsageError(f"{names} is given {count} times. Give it once.", ctx)
        return super().parse_args(ctx, args)


class Group(click.Group):
    command_class = Command


def part_of(_context: object, _option: object, text: str | None) -> tuple[int, int] | None:
    """The callback of a --part I/N option. Part 0 is part N, for arrays that count from 0."""
    if text is None:
        return None
    if not (match := re.fullmatch(r" *([0-9]{1,9}) */ *([0-9]{1,9}) *", text)):
        raise click.BadParameter(
            f"'{printable(text)}' is not a part. Write 2/8 for the second of eight."
        )
    try:
        return checked_part((int(match[1]), int(match[2])))
    except InputError as error:
        raise click.BadParameter(str(error)) from None


def table_text(header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int]) -> str:
    """Columns other than those in `left` align right. Cells are plain text and are never cut."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, name in enumerate(header):
        table.add_column(Text(name), justify="left" if column in left else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    with (console := Console(width=100_000)).capture() as capture:
        console.print(table)
    return capture.get().rstrip("\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int]) -> None:
    click.echo(table_text(header, rows, left))
