"""`run_study`: replay each setting of a study, and put them all in one table.

A study is TOML or a dict, whose keys are the flags of `replay-stream`.
"""

import json
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext, suppress
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import click

from evaluators.boards import boards_of
from evaluators.captions import slug
from evaluators.heads.spec import Head
from evaluators.options import SWITCH, Location, Options, about, as_tuple, flag_of
from evaluators.out_folder import PAGE, SUMMARY
from evaluators.replay import run_checked
from evaluators.report.options import ReportOptions
from evaluators.run import Run
from stream.errors import InputError, one_of, suggest
from stream.runtime.progress import log
from stream.runtime.terminal import table_text

MACHINE = [option.name for option in fields(Options) if about(option).role == "machine"]
_FIELDS = {flag_of(own): own for own in fields(Options) if own.name != "setting"}
_FIELDS["heads"] = _FIELDS.pop("head")
_ALSO = {own.name: key for key, own in _FIELDS.items()} | {"head": "heads"}  # As Python has them.
_PATHS = ("store", "tune_on", "out", "scratch", "cache", "checkpoint")
_TABLE_KEYS = ("columns", "heads", "percent")
_OUR_FOLDERS = ("figures", "tables", "predictions", "checkpoints")
Keys = tuple[str, ...]  # From the top of the study down to one key.


class Written(NamedTuple):
    """Each setting has the keywords of `replay`, with "store" among them."""

    settings: dict[str, dict[str, Any]]
    out: Path | None
    report: ReportOptions


def _holds(table: object, keys: Keys) -> bool:
    return not keys or (
        isinstance(table, dict) and keys[0] in table and _holds(table[keys[0]], keys[1:])
    )


@dataclass(frozen=True)
class _Reader:
    file: Path | None
    text: str = ""

    def _line(self, keys: Keys) -> int:
        """tomllib keeps no lines. A key's follows the longest start of the file that lacks it."""
        lines, lacking = self.text.split("\n"), 0
        for count in range(1, len(lines)):
            with suppress(tomllib.TOMLDecodeError):
                if _holds(tomllib.loads("\n".join(lines[:count])), keys):
                    break
                lacking = count
        return lacking + 1

    def refusal(self, keys: Keys, cause: str) -> InputError:
        where = f"{self.file}, line {self._line(keys)}" if self.file else "In the study"
        return InputError(f"{where}: {cause}")

    def table(self, keys: Keys, value: object) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            raise self.refusal(keys, f"'{keys[-1]}' must be a table of keys, not {value!r}.")
        return value

    def _heads(self, keys: Keys, value: object) -> list[Head]:
        heads = []
        for name, spec in (
            value.items() if isinstance(value, Mapping) else enumerate(as_tuple(value))
        ):
            own = (*keys, name) if (named := isinstance(name, str)) else keys
            if name in (*_FIELDS, "store"):
                raise self.refusal(own, f"'{name}' stands among the heads. Move it above [heads].")
            if self.file and not isinstance(spec, str):
                raise self.refusal(own, f'A head is a spec such as "knn:k=5", not {spec!r}.')
            try:
                head = spec if isinstance(spec, Head) else Head(spec)
            except InputError as error:
                raise self.refusal(own, str(error)) from None
            heads.append(head._called(str(name)) if named else head)
        return heads

    def _value(self, keys: Keys, option: Field[Any], value: Any) -> Any:
        """A file's value is parsed as its flag's is."""
        kind, repeats = about(option).kind, about(option).repeated_as

        def parsed(one: object) -> Any:
            if isinstance(one, bool) and (kind is SWITCH or option.name == "cache"):
                return one
            if kind is SWITCH or isinstance(one, bool) or not isinstance(one, str | int | float):
                wanted = "true or false, without quotes" if kind is SWITCH else "one value"
                raise InputError(f"It takes {wanted}, as --{flag_of(option)} does.")
            return click.types.convert_type(kind.parser).convert(str(one), None, None)

        try:
            if self.file:
                several = repeats and isinstance(value, list)
                value = list(map(parsed, value)) if several else parsed(value)
            Options(**{option.name: value})
        except (InputError, click.BadParameter) as error:
            raise self.refusal(keys, f"'{keys[-1]}' cannot be {value!r}. {error}") from None
        return value

    def keywords(self, keys: Keys, table: Mapping[str, Any], *more: str) -> dict[str, Any]:
        """Of the top of the study or of a setting. The keys `more` are left to the caller."""
        found: dict[str, Any] = {}
        for written, value in table.items():
            own, key = (*keys, written), _ALSO.get(written, written)
            if key not in (known := [*_FIELDS, "store", *more]):
                raise self.refusal(own, f"Unknown key '{written}'. {suggest(written, known)}")
            if (name := _FIELDS[key].name if key in _FIELDS else key) in found:
                raise self.refusal(own, f"'{key}' is given twice, in two spellings. Keep one.")
            if name == "out" and keys:
                raise self.refusal(own, "A setting's folder is named after it. Leave out 'out'.")
            if name == "store" and self.file and not isinstance(value, str):
                raise self.refusal(own, f"'store' is a path in quotes, not {value!r}.")
            if name == "heads":
                value = self._heads(own, value)
            elif key in _FIELDS:
                value = self._value(own, _FIELDS[key], value)
            if name in _PATHS and self.file and isinstance(value, str):
                value = self.file.absolute().parent / Path(value).expanduser()
            found[name] = value
        return found

    def report(self, table: Mapping[str, Any]) -> ReportOptions:
        for key, value in table.items():
            if key not in _TABLE_KEYS:
                cause = f"Unknown key '{key}' of [table]. {suggest(key, _TABLE_KEYS)}"
                raise self.refusal(("table", key), cause)
            if isinstance(value, bool) != (key == "percent"):
                wanted = "true or false" if key == "percent" else "a list of names"
                raise self.refusal(("table", key), f"'{key}' takes {wanted}, not {value!r}.")
        chosen = table.get("heads", ()), table.get("percent", True), None, None
        return ReportOptions.checked(*chosen, table.get("columns", ()))

    def study(self, top: Mapping[str, Any]) -> Written:
        shared = self.keywords((), top, "settings", "table")
        report = self.report(self.table(("table",), shared.pop("table", {})))
        written, out = (
            self.table(("settings",), shared.pop("settings", {})),
            shared.pop("out", None),
        )
        settings, folders = {}, {*_OUR_FOLDERS, ""}
        for name, table in (written or {self.file.stem if self.file else "study": {}}).items():
            keys = "settings", name
            settings[name] = shared | self.keywords(keys, self.table(keys, table))
            if "store" not in settings[name]:
                cause = f"The setting '{name}' has no store. Add store = \"PATH\" at the top."
                raise self.refusal(keys if written else (), cause)
            if (folder := slug(name)) in folders:
                cause = f"The setting '{name}' needs a folder of its own, and would get '{folder}'."
                raise self.refusal(keys if written else (), f"{cause} Rename it.")
            folders.add(folder)
        return Written(settings, out and Path(out), report)


def read_study(study: Path | Mapping[str, Any]) -> Written:
    if isinstance(study, Mapping):
        return _Reader(None).study(study)
    try:
        text = study.read_text(json.detect_encoding(study.read_bytes()))
        top = tomllib.loads(text)
    except UnicodeError:
        raise InputError(f"{study} is not Unicode text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{study} is not TOML: {error}. Text goes in straight quotes, and a path with "
            "backslashes in single ones."
        ) from None
    return _Reader(study, text).study(top)


def run_study(
    study: Location | Mapping[str, Any], out: Location | None = None, **machine: Any
) -> dict[str, Run]:
    """Run a study file, or a dict of the same form, and return each setting's run by its name.

    `out` gets a run folder for each setting, a page, and `tables/paper.{csv,md,tex}`. `machine`
    takes those options of `replay` that change no result, such as `threads` and `scheduler`.
    """
    return run_written(study, machine if out is None else machine | {"out": out})


@contextmanager
def _naming(setting: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the setting '{setting}': {error}") from None


def run_written(
    study: Location | Mapping[str, Any],
    machine: Mapping[str, Any],
    show: Callable[[str], None] | None = None,
) -> dict[str, Run]:
    """Every setting is checked before the first is run. `show` gets the tables."""
    # These import numba, which `--help` must not wait for.
    from evaluators.checked import check_replay
    from evaluators.report.paper import check_columns, paper_table
    from evaluators.report.sections import build_report, check_report_folder
    from evaluators.report.selection import chosen_heads

    given = {one_of("option for a study's machine:", k, MACHINE): v for k, v in machine.items()}
    for name in _PATHS:  # They start here, and all that the file names starts there.
        if isinstance(given.get(name), str | os.PathLike):
            given[name] = Path(given[name]).absolute()
    file = None if isinstance(study, Mapping) else Path(study)
    settings, out, report = read_study(file or study)  # type: ignore[arg-type]
    if out := given.pop("out", out):
        if out.is_file() or (out / SUMMARY).exists():
            raise InputError(f"{out} is a file or holds a run. Give the study its own --out.")
        check_report_folder(out)
    usual: dict[str, Any] = {"reuse": True, "checkpoint": out and out / "checkpoints"}
    waiting, runs = {}, dict[str, Run]()
    with chdir(file.parent) if file else nullcontext():
        for name, own in settings.items():
            keywords: dict[str, Any] = (
                usual | own | given | {"setting": name, "out": out and out / slug(name)}
            )
            with _naming(name):
                waiting[name] = check_replay(keywords.pop("store"), Options(**keywords))
        check_columns(report.columns, [s for one in waiting.values() for s in one.possible_scores])
        for name in settings:
            log.info("Setting %d of %d: %s.", len(runs) + 1, len(settings), name)
            with _naming(name):
                runs[name] = run_checked(waiting.pop(name), show and (lambda s: show(f"{s}\n")))
    if out:
        with suppress(OSError):
            (out / "checkpoints").rmdir()
    boards = build_report([out / slug(n) for n in runs], out, report) if out else boards_of(runs)
    if show and (table := paper_table(chosen_heads(boards, report.heads), report)).rows:
        show(table_text(*table.plain()))
    if out:
        log.info("Saved in %s. Open %s. The table is tables/paper.tex there.", out, out / PAGE)
    else:
        log.info("Pass --out DIR to save the table, the report and the runs.")
    return runs
