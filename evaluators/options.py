"""The options of a replay. Each is stated once, here, and the rest follows from its field.

That is the keyword of `replay`, the flag and its help, the check of its value, the command that
repeats a run and, for a rule, the keys of kept results and which runs are ranked together.
"""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, Field, dataclass, field, fields
from typing import Any, Literal, NamedTuple

import click

from stream.errors import InputError, one_of, real_number, whole_number
from stream.neighbours.settings import ENGINES, MODES, USUAL_RECALL
from stream.store.unlabelled import MEANINGS

Location = str | os.PathLike[str]
AUTO, ALL = "auto", "all"
KEEPS = ("recent", "reservoir", "balanced")
USUAL_SAMPLE = 20_000  # It gives a_T to about 0.007.
USUAL_TRIES = 12  # No built-in grid has more.


def as_tuple(given: object) -> tuple[Any, ...]:
    """The values of an option that takes one or several. A head may be iterable, yet is one."""
    if isinstance(given, Iterable) and not isinstance(given, str) and not callable(given):
        return tuple(given)
    return (given,)


class Kind(NamedTuple):
    """What an option takes: how its flag is parsed, and how any value of it is checked."""

    parser: Any
    check: Callable[[str, Any], Any] = lambda _, value: value


class _NumberOr(click.IntRange):
    def __init__(self, word: str, least: int) -> None:
        super().__init__(least)
        self.word, self.name = word, f"whole number or '{word}'"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == self.word else super().convert(value, param, ctx)


def _whole(least: int, word: str | None = None) -> Kind:
    """A whole number, or else that one word."""
    parser = _NumberOr(word, least) if word else click.IntRange(least)
    return Kind(parser, lambda name, v: v if v == word else whole_number(name, v, least))


def _choice(choices: Sequence[str]) -> Kind:
    return Kind(click.Choice(choices), lambda name, value: one_of(name, value, choices))


def _share(name: str, share: float) -> float:
    if not 0 < real_number(name, share, 0) <= 1:
        raise InputError(f"--{name} is {share}. Give a share above 0 and up to 1, such as 0.1.")
    return float(share)


SWITCH = Kind(bool, lambda _, value: bool(value))
_ANY, _TEXT = Kind(str), Kind(str, lambda _, value: str(value).strip())
_NUMBER = Kind(float, lambda name, value: real_number(name, value, 0))
_FOLDER = Kind(click.Path(file_okay=False))
# A rule is shared by all results of a run. The machine's options change no result.
Role = Literal["trials", "rule", "machine"]


class About(NamedTuple):
    role: Role
    kind: Kind
    metavar: str | None
    help: str
    repeated_as: str | None  # The flag of an option that takes several values.


def _option(
    role: Role, default: object, kind: Kind, metavar: str | None, help: str, each: str | None = None
) -> Any:
    return field(default=default, metadata={"about": About(role, kind, metavar, help, each)})


def about(option: Field[Any]) -> About:
    return option.metadata["about"]  # type: ignore[no-any-return]


def flag_of(option: Field[Any]) -> str:
    return about(option).repeated_as or option.name.replace("_", "-")


# fmt: off
@dataclass(frozen=True)
class Options:
    """One that repeats becomes a tuple. None leaves the value to --protocol, or to the store."""

    heads: Any = _option("trials", ("acm", "blind"), _ANY, "[NAME=]SPEC",
        "A head to score, and its name in tables", each="head")
    _: KW_ONLY
    delays: Any = _option("trials", 0, _whole(0, AUTO), "D|auto",
        "Rows by which labels lag. auto outlasts the bursts", each="delay")
    batch: int = _option("rule", 1, _whole(1), "B",
        "Rows predicted before any of them is learned")
    ir: Any = _option("trials", (), _TEXT, "H",
        "Retention on the last H test rows, a share (10%) or stream:H", each="ir")
    metric: str = _option("rule", "cosine", _choice(("cosine", "euclidean")), None,
        "How rows are compared")
    protocol: str | None = _option("trials", None, _choice(("cloc", "cglm")), None,
        "The ACM paper's scaler, norms, unscored rows, blind window and gradient batch")
    scale: str | None = _option("rule", None, _choice(("none", "online")), None,
        "online standardises each row by the rows up to it")
    restore_norms: bool | None = _option("rule", None, SWITCH, None,
        "Multiply rows by their stored norms first")
    unscored: int | None = _option("rule", None, _whole(0), "N",
        "Learn the first N rows without scoring them")
    score: str = _option("rule", "all", _choice(("all", "other-group")), None,
        "other-group skips rows of a user or album that was just learned, as CLOC does")
    predictions: Any = _option("trials", (), _ANY, "[NAME=][ONLINE][,TEST]",
        "Also score other code's predictions, such as ACM's .npy files", each="predictions")
    predictions_order: str | None = _option("trials", None, _choice(("stored", "replayed")), None,
        "Under --order, the order of the rows in --predictions that have no ids")
    encoding: str | None = _option("trials", None, _TEXT, "NAME",
        "Of the text in --predictions or an --order file, such as cp1252. By default UTF-8")
    warm_start: bool = _option("rule", False, SWITCH, None,
        "Learn the pretrain split before row 0")
    rows: int | None = _option("rule", None, _whole(1), "N",
        "Replay only the first N rows")
    order: Location = _option("rule", "stored", _ANY, "SPEC|FILE",
        "stored, shuffle, classes:tasks=10, blurry:tasks=5, groups, or a file of row numbers")
    orders: int = _option("trials", 1, _whole(1), "N",
        "Replay in N orders, counting up from the order's seed, and show their spread")
    test_every: int | str | None = _option("rule", None, _TEXT, "N|P%|task",
        "Also score the test split along the way, for A_auc, A_avg and forgetting")
    tasks: int | None = _option("rule", None, _whole(1), "N",
        "Cut the stream into N tasks, and test after each")
    capacity: Any = _option("trials", ALL, _whole(1, ALL), "M|all",
        "The most rows that neighbour heads and er may hold", each="capacity")
    keep: str = _option("trials", "recent", _choice(KEEPS), None,
        "Which rows a full memory holds")
    labelled: float = _option("rule", 1.0, Kind(float, _share), "SHARE",
        "The share of rows that ever get their label. All rows are scored")
    minus_one: str | None = _option("trials", None, _choice(MEANINGS), None,
        "What the label -1 is. By default it is unlabelled among 0, 1, 2, and a class beside 1")
    sample: int | None = _option("rule", None, _whole(1), "N",
        "Predict and score only N rows, spread over the stream. All rows are still learned")
    top: int | None = _option("rule", None, _whole(1), "K",
        "Also count a row as right when its class is among a head's K highest")
    test_scores: bool = _option("rule", False, SWITCH, None,
        "Keep each head's scores for the test rows, and give its calibration error")
    test: bool = _option("trials", True, SWITCH, None,
        "Score the test split, if the store has one")
    seeds: int = _option("trials", 1, _whole(1), "N",
        "Run each random head with N seeds, and show their spread")
    tune: bool = _option("trials", False, SWITCH, None,
        "Choose each head's options from its own grid: on pretrain, or on a share of train")
    tune_on: Location | None = _option("trials", None, _ANY, "STORE",
        "Tune on the train split of this other store")
    tries: int | None = _option("trials", None, _whole(1), "N",
        f"The most combinations that any head may try. Under --tune, {USUAL_TRIES}")
    search: str = _option("trials", AUTO, _choice(MODES), None,
        "auto is exact while that is affordable")
    recall: float = _option("trials", USUAL_RECALL, _NUMBER, "SHARE",
        "The share of true neighbours that an approximate search should find")
    search_seed: int = _option("trials", 0, _whole(0), "N",
        "Seeds an approximate search and its audit")
    engine: str = _option("trials", AUTO, _choice(ENGINES), None,
        "auto is cuda where that can run, and otherwise cpu")
    graph_k: int | None = _option("trials", None, _whole(1), "K",
        "Neighbours a row in the graph. By default 16, or the largest k")
    audit: bool = _option("trials", True, SWITCH, None,
        "Look for bursts and duplicate test rows")
    report: bool = _option("trials", True, SWITCH, None,
        "Save the page, figures and tables")
    setting: str | None = _option("trials", None, _TEXT, "NAME",
        "The name of this run's columns and figures in a report")
    out: Location | None = _option("machine", None, _ANY, "RUN",
        "A folder for report.html, summary.json, curves and predictions")
    threads: int | None = _option("machine", None, _whole(1), "N",
        "The cores to use. By default, all that this process may")
    memory: int | str | None = _option("machine", None, _ANY, "SIZE",
        "The most to allocate, such as 12G. By default, all that this process may")
    scratch: Location | None = _option("machine", None, _FOLDER, "DIR",
        "Where working files go; best on a local disk. By default, beside the cache")
    scheduler: str | None = _option("machine", None, _ANY, "ADDRESS",
        "Spread the work over this Dask scheduler's workers")
    cache: bool | Location = _option("machine", True, _FOLDER, "DIR",
        "Where graphs and results are kept. By default, in the store")
    reuse: bool = _option("machine", False, SWITCH, None,
        "Keep and reuse the results of your own heads too, as a study does")
    checkpoint: Location | None = _option("machine", None, _FOLDER, "DIR",
        "Save learners here now and then, and resume from here")
    checkpoint_every: float = _option("machine", 300, _NUMBER, "SECONDS",
        "The time between checkpoints")
    debug: bool = _option("machine", False, SWITCH, None,
        "Run your own heads in this process, and let their exceptions through")
    # fmt: on

    def __post_init__(self) -> None:
        for option in fields(self):
            value, check = getattr(self, option.name), about(option).kind.check
            if name := about(option).repeated_as:
                value = tuple(check(name, one) for one in as_tuple(value))
            elif value is not None or option.default is not None:
                value = check(option.name, value)
            object.__setattr__(self, option.name, value)

    @property
    def rules(self) -> dict[str, Any]:
        """The options that all results of a run share."""
        return {f.name: getattr(self, f.name) for f in fields(self) if about(f).role == "rule"}

    def _flags(self) -> Iterator[str]:
        for option in fields(self):
            value, flag = getattr(self, option.name), flag_of(option)
            if about(option).role == "machine" or value == getattr(USUAL, option.name):
                continue
            if isinstance(value, bool):
                yield f"--{flag}" if value else f"--no-{flag}"
            else:
                yield from (f"--{flag} {shlex.quote(str(one))}" for one in as_tuple(value))

    def command(self, store: Location | None) -> str:
        """The command line that repeats the run. Options at their defaults are left out."""
        return " ".join(["replay-stream", shlex.quote(os.fspath(store or "STORE")), *self._flags()])


USUAL = Options()
