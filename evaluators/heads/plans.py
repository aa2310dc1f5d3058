"""From a head as the user gave it to plans that the driver can run: one for each set of options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from evaluators.heads.catalogue import BUILT_IN
from evaluators.heads.interface import Choice, Vote
from evaluators.heads.loading import HeadFiles
from evaluators.heads.makers import (
    DRIVER_OPTIONS,
    RULE_DEFAULTS,
    Kind,
    built_in_maker,
    kind_of,
    own_k,
    stated,
    users_maker,
)
from evaluators.heads.specs import Head, parts_of
from evaluators.protocol import Protocol
from stream.errors import InputError, one_of, real_number, whole_number

USUAL_K = 16


@dataclass(frozen=True)
class Plan:
    name: str  # In results.
    built_in: str | None
    kind: Kind
    build: Callable[[int], Any]
    options: dict[str, Any]  # With a built-in head's defaults filled in.
    seed: int | None  # The first, or None for a head that is not random.
    gradient: bool
    batch: int
    cost: float
    source: Path | None  # The file that a user's head was loaded from.
    k: int = 0  # Neighbours needed.
    choice: Choice | None = None
    tuned: dict[str, Any] = field(default_factory=dict)  # The options that this plan is a try of.


def _plan(
    name: str, target: Any, options: dict[str, Any], protocol: Protocol, usual_k: int
) -> dict[str, Any]:
    built_in = target if isinstance(target, str) else None
    maker = (
        built_in_maker(target, options, protocol)
        if built_in
        else users_maker(target, options, name)
    )
    gradient = maker.kind == "learner" and stated(maker.probe, "updates") is not None
    batch = options.get("batch", protocol.gradient_batch if gradient else protocol.batch)
    cost = real_number(f"The cost of '{name}'", options.get("cost", 1), 1)
    if cost != 1 and maker.kind != "learner":
        raise InputError(f"'{name}' does not train, so it has no cost. Leave that option out.")
    settings: dict[str, Any] = {
        "built_in": built_in,
        "kind": maker.kind,
        "build": maker.build,
        "options": {k: v for k, v in maker.options.items() if k not in (*DRIVER_OPTIONS, "seed")},
        "seed": None
        if maker.seed is None
        else whole_number("seed", options.get("seed", maker.seed), 0),
        "gradient": gradient,
        "batch": whole_number(f"The batch of '{name}'", batch, 1),
        "cost": cost,
    }
    if isinstance(maker.probe, Vote) and built_in:
        settings |= {"k": maker.probe.k, "choice": maker.probe.choice}
    elif maker.kind == "rule":
        usual_k = own_k(target, maker.probe) or usual_k
        k, period, window = (
            whole_number(f"The {key} of '{name}'", options.get(key, default or usual_k), 1)
            for key, default in RULE_DEFAULTS.items()
        )
        settings |= {"k": k, "choice": Choice(0, period, window)}
    return settings


def plans_for(head: object, protocol: Protocol, usual_k: int, files: HeadFiles) -> list[Plan]:
    """One plan, or one for each combination of the values to tune."""
    name, target, options, tune = parts_of(head if isinstance(head, Head) else Head(head))
    source = None
    if isinstance(target, str) and ".py" in target:
        source, target = files.load(target)
        if isinstance(target, str):
            kind_of(target, name)
    elif isinstance(target, str):
        one_of("head", target, BUILT_IN)
    if "batch" in tune or "cost" in tune or "seed" in tune:
        raise InputError(f"'{name}' tunes its batch, cost or seed, which are not its to choose.")
    tries: list[Mapping[str, Any]] = [
        dict(zip(tune, v, strict=True)) for v in product(*tune.values())
    ]
    return [
        Plan(
            name,
            source=source,
            tuned=dict(tried),
            **_plan(name, target, options | dict(tried), protocol, usual_k),
        )
        for tried in tries
    ]
