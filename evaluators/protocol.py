"""The rules of one replay once nothing is left open, and the presets that follow the ACM paper."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from evaluators.options import USUAL, Options
from stream import InputError, Store
from stream.orders import OrderSpec

PAPER_UNSCORED = 256
_ALWAYS_SAVED = ("metric", "warm_start", "score", "batch")  # Other rules, only where they are set.
_ONLY_ADD_SCORES = ("top", "test_scores")


class Preset(NamedTuple):
    blind_window: int
    gradient_batch: int


PRESETS = {"cloc": Preset(25, 128), "cglm": Preset(1, 64)}


def _restores_norms(store: Store, asked: Options) -> bool:
    used = [store["pretrain"]] if asked.warm_start else []
    used += [store[split] for split in ("train", "test") if split in store]
    lacking = [split.name for split in used if "norms" not in split.columns]
    restore = asked.restore_norms
    if restore is None:
        restore = asked.protocol is not None and len(lacking) < len(used)
    if restore and lacking:
        raise InputError(
            f"Norms cannot be restored, since '{lacking[0]}' has none. "
            "Import it again with --norms, or pass --no-restore-norms."
        )
    return restore


def settled(store: Store, asked: Options, order: OrderSpec) -> Options:
    """The options, with those filled in that were left to the preset or the store.

    The heads are left out, so that these can be sent to another process.
    """
    total = len(store["train"]) if order.listed is None else len(order.listed)
    if (rows := asked.rows or total) > total:
        raise InputError(f"--rows is {rows:,}, but the stream has {total:,}. Ask for fewer.")
    if (unscored := asked.unscored) is None:
        unscored = PAPER_UNSCORED if asked.protocol else 0
    if unscored >= rows:
        raise InputError(
            f"The first {unscored:,} rows are unscored, and only {rows:,} are replayed. "
            "Pass a smaller --unscored."
        )
    return replace(
        asked,
        heads=(),
        scale=asked.scale or ("online" if asked.protocol else "none"),
        restore_norms=_restores_norms(store, asked),
        unscored=unscored,
        rows=rows,
        order=order.name,
        test_every="task" if asked.tasks and asked.test_every is None else asked.test_every,
    )


def saved_rules(options: Options, store: Store) -> dict[str, Any]:
    """Settled options, as the `protocol` of `summary.json` has them."""
    usual = USUAL.rules
    rules = {k: v for k, v in options.rules.items() if k in _ALWAYS_SAVED or v != usual[k]}
    return {"name": options.protocol, **rules, "partial": rules["rows"] < len(store["train"])}


def compared_rules(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Of a saved protocol: all that must be equal for two runs to be ranked together."""
    rules = {name: saved.get(name, usual) for name, usual in USUAL.rules.items()}
    return {name: value for name, value in rules.items() if name not in _ONLY_ADD_SCORES}


def _norms_are_lost(store: Store) -> bool:
    """Whether the rows were normalised: features that never were need nothing restored."""
    sample = store["train"].features[:256].astype(float)
    lengths = (sample**2).sum(axis=1) ** 0.5
    return "norms" in store["train"].columns or bool((abs(lengths[lengths > 0] - 1) < 0.01).all())


def departures(options: Options, store: Store, delays: list[int]) -> list[str]:
    """How settled options differ from those of their preset."""
    settings = [
        ("metric", options.metric, "cosine"),
        ("scale", options.scale, "online"),
        ("unscored", options.unscored, PAPER_UNSCORED),
        ("score", options.score, "all"),
        ("batch", options.batch, 1),
        ("order", options.order, "stored"),
        ("labelled", options.labelled, 1),
        *(("delay", delay, 0) for delay in delays),
    ]
    found = [f"{key} is {ours}, not {theirs}" for key, ours, theirs in settings if ours != theirs]
    if not options.restore_norms and _norms_are_lost(store):
        found.append("the features are normalised, and their norms are not restored")
    if options.warm_start:
        found.append("pretrain is learned first")
    if options.rows != len(store["train"]):
        found.append(f"only the first {options.rows:,} rows are replayed")
    if options.sample:
        found.append("only a sample of the rows is scored")
    if any(isinstance(capacity, int) for capacity in options.capacity):
        found.append("storage is bounded")
    return found
