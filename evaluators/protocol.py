"""The rules of one replay, and the presets that follow the ACM paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stream import InputError, Store
from stream.errors import one_of, whole_number

METRICS = ("cosine", "euclidean")
SCALES = ("none", "online")
SCORES = ("all", "other-group")
PAPER_UNSCORED = 256


class Preset(NamedTuple):
    blind_window: int
    gradient_batch: int


PRESETS = {"cloc": Preset(25, 128), "cglm": Preset(1, 64)}


@dataclass(frozen=True)
class Protocol:
    name: str | None
    metric: str
    scale: str
    restore_norms: bool
    warm_start: bool
    unscored: int
    score: str
    batch: int
    rows: int
    partial: bool

    @property
    def head_defaults(self) -> dict[str, dict[str, object]]:
        return {"blind": {"window": PRESETS[self.name].blind_window}} if self.name else {}

    @property
    def gradient_batch(self) -> int:
        return PRESETS[self.name].gradient_batch if self.name else self.batch


def resolve_protocol(
    store: Store,
    name: str | None,
    *,
    metric: str,
    scale: str | None = None,
    restore_norms: bool | None = None,
    warm_start: bool = False,
    unscored: int | None = None,
    score: str = "all",
    batch: int = 1,
    rows: int | None = None,
) -> Protocol:
    """An option that is None takes the preset's value, or the plain default without a preset."""
    preset = name is not None and bool(one_of("protocol", name, PRESETS))
    total = len(store["train"])
    rows = total if rows is None else whole_number("rows", rows, 1)
    if rows > total:
        raise InputError(f"--rows is {rows:,}, but the stream has {total:,}. Ask for fewer.")
    if unscored is None:
        unscored = PAPER_UNSCORED if preset else 0
    if whole_number("unscored", unscored, 0) >= rows:
        raise InputError(
            f"The first {unscored:,} rows are unscored, and only {rows:,} are replayed. "
            "Pass a smaller --unscored."
        )
    used = [store["pretrain"]] if warm_start else []
    used += [store[split] for split in ("train", "test") if split in store]
    lacking = [split.name for split in used if "norms" not in split.columns]
    if restore_norms is None:
        restore_norms = preset and len(lacking) < len(used)
    if restore_norms and lacking:
        raise InputError(
            f"Norms cannot be restored, since '{lacking[0]}' has none. "
            "Import it again with --norms, or pass --no-restore-norms."
        )
    return Protocol(
        name=name,
        metric=one_of("metric", metric, METRICS),
        scale=one_of("scale", scale or ("online" if preset else "none"), SCALES),
        restore_norms=bool(restore_norms),
        warm_start=bool(warm_start),
        unscored=int(unscored),
        score=one_of("score", score, SCORES),
        batch=whole_number("batch", batch, 1),
        rows=rows,
        partial=rows < total,
    )


def _norms_are_lost(store: Store) -> bool:
    """Whether the rows were normalised: features that never were need nothing restored."""
    sample = store["train"].features[:256].astype(float)
    lengths = (sample**2).sum(axis=1) ** 0.5
    return "norms" in store["train"].columns or bool((abs(lengths[lengths > 0] - 1) < 0.01).all())


def departures(protocol: Protocol, store: Store, delays: Sequence[int]) -> list[str]:
    """How the settings differ from those of the protocol's preset, if it has one."""
    if protocol.name is None:
        return []
    settings = [
        ("metric", protocol.metric, "cosine"),
        ("scale", protocol.scale, "online"),
        ("unscored", protocol.unscored, PAPER_UNSCORED),
        ("score", protocol.score, "all"),
        ("batch", protocol.batch, 1),
        *(("delay", delay, 0) for delay in delays),
    ]
    found = [f"{key} is {ours}, not {theirs}" for key, ours, theirs in settings if ours != theirs]
    if not protocol.restore_norms and _norms_are_lost(store):
        found.append("the features are normalised, and their norms are not restored")
    if protocol.warm_start:
        found.append("pretrain is learned first")
    if protocol.partial:
        found.append(f"only the first {protocol.rows:,} rows are replayed")
    return found
