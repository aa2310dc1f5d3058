"""The rules of one replay, and the presets that follow the ACM paper."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields
from typing import Any, NamedTuple

from evaluators.options import ProtocolOptions
from stream import InputError, Store
from stream.errors import one_of, real_number, whole_number
from stream.orders import OrderSpec

METRICS = ("cosine", "euclidean")
SCALES = ("none", "online")
SCORES = ("all", "other-group")
KEEPS = ("recent", "reservoir", "balanced")
PAPER_UNSCORED = 256
USUAL_SAMPLE = 20_000  # It gives a_T to about 0.007.


class Preset(NamedTuple):
    blind_window: int
    gradient_batch: int


PRESETS = {"cloc": Preset(25, 128), "cglm": Preset(1, 64)}


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """The settings that all results of a run share, checked and with none left open.

    Every field keys the learners' cached results. Two runs are ranked together only if they agree
    in every field that is compared.
    """

    name: str | None = field(compare=False)
    metric: str
    scale: str
    restore_norms: bool
    warm_start: bool
    unscored: int
    score: str
    batch: int
    rows: int
    partial: bool = field(compare=False)
    # A summary holds the fields below only where they differ from these defaults.
    order: str = "stored"  # Without its seed.
    tasks: int | None = None
    test_every: str | None = None
    labelled: float = 1.0
    sample: int | None = None
    top: int | None = field(default=None, compare=False)

    @property
    def head_defaults(self) -> dict[str, dict[str, object]]:
        return {"blind": {"window": PRESETS[self.name].blind_window}} if self.name else {}

    @property
    def gradient_batch(self) -> int:
        return PRESETS[self.name].gradient_batch if self.name else self.batch

    def summary(self) -> dict[str, Any]:
        defaults = {setting.name: setting.default for setting in fields(self)}
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}


def compared_settings(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Of a saved protocol: all that must be equal for two runs to be ranked together."""
    defaults = {f.name: f.default for f in fields(Protocol) if f.default is not MISSING}
    settings = defaults | dict(summary)
    return {f.name: settings[f.name] for f in fields(Protocol) if f.compare}


def _restores_norms(store: Store, asked: ProtocolOptions) -> bool:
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
    return bool(restore)


def _labelled(share: float) -> float:
    if not 0 < real_number("labelled", share, 0) <= 1:
        raise InputError(f"--labelled is {share}. Give a share above 0 and up to 1, such as 0.1.")
    return float(share)


def resolve_protocol(store: Store, asked: ProtocolOptions, order: OrderSpec) -> Protocol:
    """Check the options against the store, and fill in those that were left to the preset."""
    if asked.protocol is not None:
        one_of("protocol", asked.protocol, PRESETS)
    total = len(store["train"]) if order.listed is None else len(order.listed)
    rows = total if asked.rows is None else whole_number("rows", asked.rows, 1)
    if rows > total:
        raise InputError(f"--rows is {rows:,}, but the stream has {total:,}. Ask for fewer.")
    unscored = asked.unscored
    if unscored is None:
        unscored = PAPER_UNSCORED if asked.protocol else 0
    if whole_number("unscored", unscored, 0) >= rows:
        raise InputError(
            f"The first {unscored:,} rows are unscored, and only {rows:,} are replayed. "
            "Pass a smaller --unscored."
        )
    test_every = None if asked.test_every is None else str(asked.test_every).strip()
    if asked.tasks is not None and test_every is None:
        test_every = "task"
    return Protocol(
        name=asked.protocol,
        metric=one_of("metric", asked.metric, METRICS),
        scale=one_of("scale", asked.scale or ("online" if asked.protocol else "none"), SCALES),
        restore_norms=_restores_norms(store, asked),
        warm_start=bool(asked.warm_start),
        unscored=int(unscored),
        score=one_of("score", asked.score, SCORES),
        batch=whole_number("batch", asked.batch, 1),
        rows=rows,
        partial=rows < len(store["train"]),
        order=order.name,
        tasks=None if asked.tasks is None else whole_number("tasks", asked.tasks, 1),
        test_every=test_every,
        labelled=_labelled(asked.labelled),
        sample=None if asked.sample is None else whole_number("sample", asked.sample, 1),
        top=None if asked.top is None else whole_number("top", asked.top, 1),
    )


def _norms_are_lost(store: Store) -> bool:
    """Whether the rows were normalised: features that never were need nothing restored."""
    sample = store["train"].features[:256].astype(float)
    lengths = (sample**2).sum(axis=1) ** 0.5
    return "norms" in store["train"].columns or bool((abs(lengths[lengths > 0] - 1) < 0.01).all())


def departures(protocol: Protocol, store: Store, delays: list[int]) -> list[str]:
    """How the settings differ from those of the protocol's preset, if it has one."""
    if protocol.name is None:
        return []
    settings = [
        ("metric", protocol.metric, "cosine"),
        ("scale", protocol.scale, "online"),
        ("unscored", protocol.unscored, PAPER_UNSCORED),
        ("score", protocol.score, "all"),
        ("batch", protocol.batch, 1),
        ("order", protocol.order, "stored"),
        ("labelled", protocol.labelled, 1),
        *(("delay", delay, 0) for delay in delays),
    ]
    found = [f"{key} is {ours}, not {theirs}" for key, ours, theirs in settings if ours != theirs]
    if not protocol.restore_norms and _norms_are_lost(store):
        found.append("the features are normalised, and their norms are not restored")
    if protocol.warm_start:
        found.append("pretrain is learned first")
    if protocol.partial:
        found.append(f"only the first {protocol.rows:,} rows are replayed")
    if protocol.sample:
        found.append("only a sample of the rows is scored")
    return found
