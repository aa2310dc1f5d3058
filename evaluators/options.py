"""The options of a replay, as they were asked for. Each is a keyword of `replay` and a flag.

A field's name gives its flag, and its default is the keyword's. So the command line that repeats a
run follows from these classes, and no option can be left out of it.
"""

import os
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from stream.neighbours.settings import USUAL_RECALL

Location = str | os.PathLike[str]


def _repeated(flag: str, *default: object) -> Any:
    """A field of several values, whose flag is given once for each."""
    return field(default=default, metadata={"flag": flag})


def as_tuple(given: object) -> tuple[Any, ...]:
    """The values of an option that takes one or several. A head may be iterable, yet is one."""
    if isinstance(given, Iterable) and not isinstance(given, str) and not callable(given):
        return tuple(given)
    return (given,)


@dataclass(frozen=True, kw_only=True)
class TrialOptions:
    """What is run and scored. There is a result for each head, delay, capacity, order and seed."""

    heads: tuple[object, ...] = _repeated("head")
    delays: tuple[int | str, ...] = _repeated("delay", 0)
    ir: tuple[int | str, ...] = _repeated("ir")
    capacity: tuple[int | str, ...] = _repeated("capacity", "all")
    keep: str = "recent"
    orders: int = 1
    seeds: int = 1
    predictions: tuple[Location, ...] = _repeated("predictions")
    test: bool = True
    minus_one: str | None = None


@dataclass(frozen=True, kw_only=True)
class ProtocolOptions:
    """The rules that all results share. None takes the preset's value, or else the usual one."""

    batch: int = 1
    metric: str = "cosine"
    protocol: str | None = None
    scale: str | None = None
    restore_norms: bool | None = None
    unscored: int | None = None
    score: str = "all"
    warm_start: bool = False
    rows: int | None = None
    order: Location = "stored"
    tasks: int | None = None
    test_every: int | str | None = None
    labelled: float = 1.0
    sample: int | None = None
    top: int | None = None


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """How neighbours are found."""

    search: str = "auto"
    recall: float = USUAL_RECALL
    search_seed: int = 0
    engine: str = "auto"
    graph_k: int | None = None


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """What is made besides the scores."""

    audit: bool = True
    report: bool = True


@dataclass(frozen=True, kw_only=True)
class MachineOptions:
    """Where the work is done and kept. These change no result, so they stay out of the command."""

    threads: int | None = None
    memory: int | str | None = None
    scratch: Location | None = None
    scheduler: str | None = None
    cache: bool | Location = True
    checkpoint: Location | None = None
    checkpoint_every: float = 300
    out: Location | None = None


@dataclass(frozen=True)
class Options:
    trials: TrialOptions
    protocol: ProtocolOptions
    search: SearchOptions
    output: OutputOptions
    machine: MachineOptions

    @classmethod
    def of(cls, **keywords: Any) -> "Options":
        """Sort keywords of `replay` into their groups. Those left out take their defaults."""

        def group(kind: Any) -> Any:
            values = {}
            for option in fields(kind):
                value = keywords.pop(option.name, option.default)
                values[option.name] = as_tuple(value) if "flag" in option.metadata else value
            return kind(**values)

        options = cls(*(group(part.type) for part in fields(cls)))
        if keywords:
            raise TypeError(f"{', '.join(keywords)} is in no group of options")
        return options

    def _flags(self) -> Iterator[str]:
        for group in (self.trials, self.protocol, self.search, self.output):
            for option in fields(group):
                value = getattr(group, option.name)
                flag = option.metadata.get("flag", option.name.replace("_", "-"))
                if value == option.default:
                    continue
                if isinstance(value, bool):
                    yield f"--{flag}" if value else f"--no-{flag}"
                else:
                    yield from (f"--{flag} {shlex.quote(str(one))}" for one in as_tuple(value))

    def command(self, store: Location | None) -> str:
        """The command line that repeats the run. Options at their defaults are left out."""
        path = shlex.quote(os.fspath(store or "STORE"))
        return " ".join(["replay-stream", path, *self._flags()])
