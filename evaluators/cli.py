"""The `replay-stream` command. Its flags come from the fields of `Options`."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from evaluators.options import SWITCH, Options, about, as_tuple, flag_of
from evaluators.replay import run_replay
from evaluators.run import Run
from evaluators.study import MACHINE, run_written
from stream.runtime.machine import project_version
from stream.runtime.progress import log
from stream.runtime.terminal import Command, part_of, reporting


def _list_heads(context: click.Context, _option: click.Parameter, asked: bool) -> None:
    if asked:
        from evaluators.heads.catalogue import listing

        click.echo(listing())
        click.echo(
            "\nEvery head also takes batch=B, and every learner cost=C, to train one batch in C."
            "\nAn option written as 'penalty=0.1|1|10' is tuned, and --tune tries the grids."
            "\nYour own head is FILE.py:NAME, or FILE.py:NAME:key=value,..."
        )
        context.exit()


def _with_flags(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(fields(Options)):
        _, kind, metavar, text, repeats = about(option)
        flag, default = flag_of(option), option.default
        if kind is SWITCH:
            names = f"--{flag}" if default is False else f"--{flag}/--no-{flag}"
            settings: dict[str, Any] = {"is_flag": True, "default": default}
        else:
            names = f"--{flag}"
            settings = {"type": kind.parser, "metavar": metavar, "multiple": bool(repeats)}
            if default not in (None, ()) and default is not True:
                settings |= {"default": as_tuple(default) if repeats else default}
                settings |= {"show_default": True}
        text += "; repeatable." if repeats else "."
        command = click.option(names, option.name, help=text, **settings)(command)
    return command


def _study(file: Path, keywords: dict[str, Any]) -> list[Run]:
    """Only the flags that were typed override the file, and only those that change no result."""
    context, machine = click.get_current_context(), {}
    for option in context.command.params:
        if isinstance(option, click.Argument):
            continue
        if context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE:
            if (name := "cache" if option.name == "no_cache" else option.name) not in MACHINE:
                flags = " or ".join(option.opts + option.secondary_opts)
                raise click.UsageError(
                    f"{flags} cannot go with a study. Its file says what to run."
                )
            machine[name] = keywords[name]
    return list(run_written(file, machine, show=click.echo).values())


def _replay(store: Path, options: Options) -> Run:
    run = run_replay(store, options, show=click.echo)
    if options.out is None:
        log.info("Pass --out RUN to save the report, curves and predictions.")
    elif options.report:
        log.info("Saved in %s. Open %s.", options.out, Path(options.out, "report.html"))
    else:
        log.info("Saved in %s.", options.out)
    return run


@click.command(cls=Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(project_version())
@click.argument("store", type=click.Path(path_type=Path))
@_with_flags
@click.option("--no-cache", is_flag=True, help="Neither read nor keep a graph or result.")
@click.option(
    "--part",
    metavar="I/N",
    callback=part_of,
    help="Only cache the I-th of N shares of the graph, as one job of an array.",
)
@click.option("--plan", is_flag=True, help="Only estimate the search's time, memory and disk.")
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
    cache: str | None,
    no_cache: bool,
    part: tuple[int, int] | None,
    plan: bool,
    **keywords: Any,
) -> None:
    """Replay STORE, or a folder of ACM .npy files, and score online heads on a_t and IR_h.

    STORE may instead be a study, as FILE.toml, whose keys are these flags.

    \b
    SPEC is HEAD, HEAD:key=value,... or FILE.py:NAME for your own head.
    The heads are knn, acm, blind, ncm, slda, ridge, ranpac, randumb, fecam, sgd, er and joint.
    Shell braces make a sweep: --head=knn:k={1,2,4}
    """
    if cache and no_cache:
        raise click.UsageError("Pass --cache or --no-cache, not both.")
    if part and (plan or no_cache or keywords["scheduler"]):
        raise click.UsageError("--part cannot go with --plan, --no-cache or --scheduler.")
    if (part or plan) and keywords["sample"]:
        raise click.UsageError("--part and --plan concern the whole graph. Leave out --sample.")
    keywords["cache"], runs = cache or not no_cache, []
    with reporting():
        if store.suffix.lower() == ".toml" and not store.is_dir():
            runs = _study(store, keywords)
        elif part or plan:
            from evaluators.search_only import search_only

            search_only(store, Options(**keywords), part)
        else:
            runs = [_replay(store, Options(**keywords))]
    if any(result.error for run in runs for result in run.results):
        raise SystemExit(1)
