"""Orders in which `train` can be replayed, and the tasks into which they cut it."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError, one_of, real_number, suggest, whole_number
from stream.importers.formats import open_input
from stream.importers.interface import whole_column
from stream.importers.locate import address, say_how_read
from stream.runtime.progress import log
from stream.runtime.specs import split_spec, value_of, written_options
from stream.store.codes import NONE
from stream.store.model import Store, coded_into, stored_rows, where

USUAL_SEED = 1993  # The field's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "stored": {},
    "shuffle": {"seed": USUAL_SEED},
    "classes": {"tasks": 10, "first": None, "seed": USUAL_SEED},
    "blurry": {"tasks": 5, "disjoint": 0.5, "blur": 0.1, "uneven": False, "seed": USUAL_SEED},
    "groups": {"seed": USUAL_SEED},
}
_CLASS_ORDERED = 0.6  # Two tasks give 0.75, and a shuffled stream 0.
_ROWS_TO_JUDGE, _MOST_DRAWS = 2**16, 100
# How an order's name gives uneven=true. Saved runs that say True drew their tasks otherwise.
_SI_BLURRY = "si-blurry"
Numbers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class OrderSpec:
    """An --order as it was written: a kind with its options, or the rows that a file lists."""

    kind: str = "stored"
    options: dict[str, Any] = field(default_factory=dict)  # All but the seed.
    seed: int | None = None
    listed: Numbers | None = None

    @property
    def name(self) -> str:
        """The same for orders whose results may be averaged: one spec, or one set of rows."""
        if self.listed is not None:
            return f"file:rows={hashlib.sha256(np.sort(self.listed).data).hexdigest()[:8]}"
        given = [f"{key}={value}" for key, value in self.options.items() if value is not None]
        return f"{self.kind}:{','.join(given)}" if given else self.kind

    def seeds(self, count: int) -> list[int | None]:
        """Those of `--orders count`."""
        if self.seed is None:
            if count > 1:
                raise InputError(
                    f"--orders {count} needs an order with a seed. Add one, such as "
                    "--order shuffle or --order classes:tasks=10."
                )
            return [None]
        if self.seed + count > 2**32:
            raise InputError(f"The order's seed is {self.seed}. Keep its seeds below 2^32.")
        return list(range(self.seed, self.seed + count))


@dataclass(frozen=True, eq=False)
class Order:
    """One arrangement of `train`."""

    seed: int | None = None
    rows: Numbers | None = None  # The stored row at each place; None for the stored order.
    task_ends: Numbers | None = None  # In places, where the order has tasks of its own.
    test_tasks: Numbers | None = None  # Each test row's task or NONE, where that can be told.

    def arranged(self, column: NDArray[Any], count: int) -> NDArray[Any]:
        """The values of a column of `train` at the first `count` places."""
        return column[:count] if self.rows is None else column[self.rows[:count]]

    def tasks_within(self, rows: int) -> tuple[Numbers, Numbers | None] | None:
        """Its `task_ends` and `test_tasks`, for a stream that is cut after so many rows."""
        if self.task_ends is None:
            return None
        ends, tested = np.append(self.task_ends[self.task_ends < rows], rows), self.test_tasks
        return ends, None if tested is None else np.where(tested < len(ends), tested, NONE)


def class_by_class(labels: NDArray[np.int32]) -> bool:
    """Whether a row's class tells most of where the row lies."""
    labels = labels[:: -(-len(labels) // _ROWS_TO_JUDGE)]
    sizes, places = np.bincount(labels), np.arange(float(len(labels)))
    classes = np.count_nonzero(sizes)
    if not 1 < classes <= len(labels) // 2:
        return False
    middles = np.bincount(labels, places) / sizes.clip(1)
    within = np.square(places - middles[labels]).sum() / (len(labels) - classes)
    return bool(1 - within / places.var(ddof=1) > _CLASS_ORDERED)


def _checked_option(kind: str, key: str, value: Any) -> Any:
    name = f"The {key} of --order {kind}"
    if key == "uneven":
        if not isinstance(value, bool) and value != _SI_BLURRY:
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return value and _SI_BLURRY
    if key in ("disjoint", "blur"):
        if real_number(name, value, 0) > 1:
            raise InputError(f"{name} is {value}. Give a share from 0 to 1.")
        return float(value)
    return whole_number(name, value, 0 if key == "seed" else 1)


def _listed_rows(path: str, total: int) -> Numbers:
    """`path` is FILE or FILE:COLUMN."""
    paths, name = address("order", path, [])
    files = [open_input(file, one_column=name is None, wanted=[name or ""]) for file in paths]
    rows = whole_column(file.column("order", name) for file in files)
    say_how_read(files)
    if rows.dtype.kind != "i":
        at = next(i for i, text in enumerate(rows) if not str(text).isdecimal())
        raise InputError(f"{path}: entry {at + 1:,} is '{rows[at]}'. List row numbers, from 0.")
    if len(outside := np.flatnonzero((rows < 0) | (rows >= total))):
        raise InputError(
            f"{path}: entry {outside[0] + 1:,} is row {rows[outside[0]]}, but the stream's rows "
            f"run from 0 to {total - 1:,}. Count from 0."
        )
    repeats = np.ones(len(rows), bool)
    repeats[np.unique(rows, return_index=True)[1]] = False
    if repeats.any():
        row = rows[repeats.argmax()]
        first, second = np.flatnonzero(rows == row)[:2] + 1
        raise InputError(
            f"{path} lists row {row} twice, as entries {first:,} and {second:,}. A head would be "
            "scored on a row that it has learned: list each row once."
        )
    if len(rows) < total:
        share = f"{len(rows):,} of the {total:,}"
        log.warning("%s lists %s stored rows. The others are not replayed.", path, share)
    return rows.astype(np.int64)


def order_spec(given: str | os.PathLike[str], store: Store, stored: int) -> OrderSpec:
    """Read and check an --order. A kind's name wins over a file of that name.

    A file counts among the `stored` rows of `train`, of which `store` may lack the unlabelled ones.
    """
    text = os.fspath(given)
    kind = split_spec(text)[0]
    if not isinstance(given, str) or kind not in _DEFAULTS:
        if not any(Path(file).is_file() for file in (text, text.rpartition(":")[0])):
            raise InputError(f"--order {text} is no order and no file. {suggest(kind, _DEFAULTS)}")
        listed = _listed_rows(text, stored)
        if (kept := stored_rows(store["train"])) is not None:
            listed = kept.searchsorted(listed[np.isin(listed, kept)])
        return OrderSpec("file", listed=listed)
    options = dict(_DEFAULTS[kind])
    for key, written in written_options(text, "order", "classes:tasks=10,seed=1").items():
        if not options:
            raise InputError(f"--order {kind} takes no options. Leave out '{key}'.")
        one_of(f"option of --order {kind}:", key, options)
        options[key] = _checked_option(kind, key, value_of(written))
    if kind == "groups" and "groups" not in store["train"].columns:
        raise InputError(
            f"--order groups needs each row's domain, and {where(store['train'])} has no groups. "
            "Import it again with --groups."
        )
    seed = options.pop("seed", None)
    return OrderSpec(kind, options, seed)


def _task_sizes(options: dict[str, Any], classes: int) -> Numbers:
    """How many classes each task has."""
    tasks, first = options["tasks"], options.get("first")
    if tasks > classes:
        raise InputError(f"--order asks for {tasks:,} tasks of {classes:,} classes. Ask for fewer.")
    if first is None:
        return np.bincount(np.arange(classes) % tasks)
    if tasks < 2 or classes - first < tasks - 1:
        raise InputError(
            f"--order gives {first:,} of {classes:,} classes to the first task, which does not "
            f"suit {tasks:,} tasks in all. Change first or tasks."
        )
    return np.append(first, np.bincount(np.arange(classes - first) % (tasks - 1)))


def _blur(
    task_of_row: Numbers,
    labels: NDArray[np.int32],
    permuted: Numbers,
    options: dict[str, Any],
    rng: np.random.Generator,
) -> None:
    """Move a share of the rows of each class that is not disjoint to random tasks."""
    # The disjoint classes are spread evenly along the permuted ones, and so over the tasks.
    disjoint_so_far = np.floor(np.arange(len(permuted) + 1) * options["disjoint"] + 0.5)
    blurry = permuted[np.diff(disjoint_so_far) == 0]
    sizes = np.bincount(labels)
    by_class = np.split(labels.argsort(kind="stable"), sizes.cumsum()[:-1])
    for label in blurry:
        moved = rng.choice(by_class[label], round(options["blur"] * sizes[label]), replace=False)
        task_of_row[moved] = rng.integers(options["tasks"], size=len(moved))


def _si_blurry(
    labels: NDArray[np.int32],
    classes: int,
    options: dict[str, Any],
    legacy: np.random.RandomState,
    rng: np.random.Generator,
) -> tuple[Numbers, Numbers]:
    """The task of each class and of each row, as Moon et al. 2023 draw them at `legacy`'s seed.

    Their code takes torch's generator, whose numbers are those of numpy's legacy one, each modulo
    its range. It drops the blurry classes that the tasks do not divide, which here come last.
    """
    tasks = options["tasks"]

    def below(limit: Any, count: int) -> Numbers:
        return np.asarray(legacy.randint(2**32, size=count, dtype=np.uint32) % np.int64(limit))

    def cuts(total: int) -> Numbers:
        return np.sort(below(total, tasks - 1)) if total else np.zeros(tasks - 1, np.int64)

    permuted = np.flatnonzero(np.bincount(labels))
    count = len(permuted)
    for at, step in enumerate(below(count - np.arange(count - 1), count - 1)):
        permuted[[at, at + step]] = permuted[[at + step, at]]
    disjoint = int(count * options["disjoint"] + 1e-9) // tasks * tasks
    task_of_class = np.full(classes, NONE)
    for own in np.split(permuted, [disjoint]):
        task_of_class[own] = cuts(len(own) // tasks * tasks).searchsorted(range(len(own)), "right")
    task_of_row = task_of_class[labels]
    blurry = rng.permutation(np.flatnonzero(np.isin(labels, permuted[disjoint:])))
    edges = cuts(blurred := int(len(blurry) * options["blur"] + 1e-9))
    # Each task gives its amount to a pool, as far as it can, and in turn takes as many from there.
    amounts = enumerate(np.diff([0, *edges, blurred]))
    pool = np.concatenate([blurry[task_of_row[blurry] == task][:most] for task, most in amounts])
    task_of_row[rng.permutation(pool)] = edges.searchsorted(range(len(pool)), "right")
    return task_of_class, task_of_row


def _class_tasks(
    spec: OrderSpec, seed: int, labels: NDArray[np.int32], classes: int, rng: np.random.Generator
) -> tuple[Numbers, Numbers]:
    """The task of each class and of each row."""
    present, legacy = np.flatnonzero(np.bincount(labels)), np.random.RandomState(seed)
    sizes = _task_sizes(spec.options, len(present))
    if spec.options.get("uneven"):
        for _ in range(_MOST_DRAWS):  # With few classes, a draw may leave a task empty.
            task_of_class, task_of_row = _si_blurry(labels, classes, spec.options, legacy, rng)
            if np.bincount(task_of_row, minlength=len(sizes)).all():
                break
        return task_of_class, task_of_row
    permuted, task_of_class = legacy.permutation(present), np.full(classes, NONE)
    task_of_class[permuted] = np.arange(len(sizes)).repeat(sizes)
    task_of_row = task_of_class[labels]
    if spec.kind == "blurry":
        _blur(task_of_row, labels, permuted, spec.options, rng)
    return task_of_class, task_of_row


def _group_tasks(store: Store, seed: int) -> tuple[Numbers, Numbers | None]:
    """The task of each row of `train`, and of each test row if those have groups."""
    names = [name for name in ("train", "test") if name in store]
    splits = [store[name] for name in names if "groups" in store[name].columns]
    codes = np.empty(sum(map(len, splits)), np.int32)
    task_of_group = np.full(len(coded_into(codes, splits, "groups")), NONE)
    train, test = np.split(codes, [len(store["train"])])
    permuted = np.random.RandomState(seed).permutation(np.unique(train))
    task_of_group[permuted] = np.arange(len(permuted))
    return task_of_group[train], task_of_group[test] if len(test) else None


def arrange(
    spec: OrderSpec,
    seed: int | None,
    store: Store,
    labels: NDArray[np.int32],
    test_labels: NDArray[np.int32] | None,
    classes: int,
) -> Order:
    """The order of one seed. Labels index the sorted classes, and `labels` are as stored.

    A class that `train` lacks is in no task, and has no say in the order.
    """
    if seed is None:
        return Order(rows=spec.listed)
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(labels))
    if spec.kind == "shuffle":
        return Order(seed, shuffled)
    if spec.kind == "groups":
        task_of_row, test_tasks = _group_tasks(store, seed)
        sizes = np.bincount(task_of_row)
    else:
        task_of_class, task_of_row = _class_tasks(spec, seed, labels, classes, rng)
        test_tasks = None if test_labels is None else task_of_class[test_labels]
        sizes = np.bincount(task_of_row, minlength=spec.options["tasks"])
    if not sizes.all():
        raise InputError(
            f"At seed {seed}, task {sizes.argmin() + 1} of --order {spec.name} has drawn no row. "
            "Ask for fewer tasks, or another seed."
        )
    rows = shuffled[task_of_row[shuffled].argsort(kind="stable")]
    return Order(seed, rows, sizes.cumsum(), test_tasks)
