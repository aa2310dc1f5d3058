"""A run as a pandas frame, with a line for each row and a column for each head."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from evaluators.core.stream import Labels
from evaluators.options import Location
from evaluators.provenance import labels_digest
from evaluators.results import Result, RunRecord
from stream import InputError, Store, open_store
from stream.errors import one_of
from stream.runtime.scratch import Scratch
from stream.store.model import stored_rows
from stream.store.unlabelled import MINUS_ONE, labelled_rows

if TYPE_CHECKING:  # It is slow to import.
    import pandas as pd

_OURS = ("order_seed", "place", "row", "id", "label", "task")
_VARYING = ("delay", "capacity", "seed")


def _store_and_labels(run: RunRecord, given: Store | Location | None) -> tuple[Store, Labels]:
    """As the run had them. A run saves neither labels nor ids."""
    if (given := given or run._store.value or run.data["store"]) is None:
        raise InputError("This run was made on arrays. Pass them as store=from_arrays(...).")
    store = given if isinstance(given, Store) else open_store(given)
    store = Store({n: own for n, own in store.splits.items() if n in run.data["rows"]}, store.path)
    store = labelled_rows(store) if set(run.classes).isdisjoint(MINUS_ONE) else store
    labels = Labels.read(store, Scratch(), warm_start=run.protocol["warm_start"])
    rows = len(store["train"]) if "order" in run.protocol else run.protocol["rows"]
    saved = (run.data["fingerprints"] or {}).get("labels")
    same = labels.classes == run.classes and len(store["train"]) >= run.data["rows"]["train"]
    if not same or saved not in (None, labels_digest(labels, rows)):
        raise InputError(
            f"{store.path or 'The stream'} does not have the labels of this run. "
            "Pass the store that it was made on, as store=."
        )
    return store, labels


def _column_names(results: list[Result]) -> list[str]:
    """Each head's name, with whatever tells its results apart."""
    names, taken = [], Counter(_OURS)
    for result in results:
        namesakes = [other for other in results if other.head == result.head]
        keys = [key for key in _VARYING if len({getattr(o, key) for o in namesakes}) > 1]
        values = ((key, getattr(result, key)) for key in keys)
        marks = ", ".join(f"{key} {'all' if value is None else value}" for key, value in values)
        taken[name := f"{result.head} ({marks})" if marks else result.head] += 1
        names.append(name if taken[name] == 1 else f"{name} #{taken[name]}")
    return names


def _of_order(
    run: RunRecord, results: list[Result], split: str, store: Store, labels: Labels
) -> dict[str, Any]:
    import pandas as pd

    first, kept = results[0], stored_rows(store[split])
    columns: dict[str, Any] = {} if first.order_seed is None else {"order_seed": first.order_seed}
    if split == "train":
        places = np.arange(run.protocol["rows"]) if run.sample is None else run.sample
        rows = places if first.order is None else first.order[places]
        at, columns["place"] = rows if kept is None else kept.searchsorted(rows), places
        tasks = np.searchsorted(first.task_ends, places, "right") if first.task_ends else None
    else:
        at, tasks = np.arange(len(store[split])), first.test_tasks
        rows = at if kept is None else kept
    columns["row"] = rows
    if "ids" in store[split].columns:
        columns["id"] = store[split].column("ids")[at]
    columns["label"] = pd.Categorical.from_codes(labels.of(split)[at], run.classes)
    if tasks is not None:
        columns["task"] = pd.arrays.IntegerArray(np.asarray(tasks, np.int64) + 1, tasks < 0)
    for name, result in zip(_column_names(results), results, strict=True):
        said = result.online if split == "train" else result.test
        if said is not None and len(said):
            columns[name] = pd.Categorical.from_codes(np.array(said), run.classes)
    return columns


def frame_of(run: RunRecord, split: str, store: Store | Location | None) -> "pd.DataFrame":
    import pandas as pd

    one_of("split", split, [name for name in ("train", "test") if name in run.data["rows"]])
    given, orders = _store_and_labels(run, store), dict[int | None, list[Result]]()
    for result in run.results:
        orders.setdefault(result.order_seed, []).append(result)
    frames = [pd.DataFrame(_of_order(run, own, split, *given)) for own in orders.values()]
    return pd.concat(frames, ignore_index=True)
