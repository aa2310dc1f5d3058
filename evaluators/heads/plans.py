"""From a head as the user gave it to plans that the driver can run: one for each set of options."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

from evaluators.heads.catalogue import BUILT_IN, checked_option
from evaluators.heads.interface import Choice, LabelRule, Learner, Vote
from evaluators.heads.loading import HeadFiles
from evaluators.heads.specs import Head, parts_of
from evaluators.protocol import Protocol
from stream.errors import InputError, one_of, real_number, whole_number

Kind = Literal["learner", "vote", "rule", "labels"]
USUAL_K = 16
_RULE_DEFAULTS = {"k": None, "period": 1000, "window": 1000}
_DRIVER_OPTIONS = ("batch", "cost")
_ADAPTERS = {
    "partial_fit": "SklearnHead",
    "learn_one": "RiverHead",
    "named_parameters": "TorchHead",
}


@dataclass(frozen=True)
class _Maker:
    build: Callable[[int], Any]  # A fresh head for a seed.
    options: dict[str, Any]
    seed: int | None  # Its own, or None if it is not random.
    kind: Kind
    probe: object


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


def _kind(head: object, name: str) -> Kind:
    if isinstance(head, Learner):
        return "learner"
    for method, adapter in _ADAPTERS.items():
        if hasattr(head, method):
            raise InputError(f"'{name}' has no learn and predict. Wrap it in evaluators.{adapter}.")
    if not callable(head):
        raise InputError(
            f"'{name}' is not a head. A learner has learn(x, y) and predict(x); a neighbour rule "
            "is a function of (labels, similarities, ages)."
        )
    return "rule"


def _built_in(name: str, options: dict[str, Any], protocol: Protocol) -> _Maker:
    known = [option.name for option in fields(BUILT_IN[name])]
    values = dict(protocol.head_defaults.get(name, {}))
    for key, value in options.items():
        if one_of(f"{name} option", key, [*known, *_DRIVER_OPTIONS]) in known:
            values[key] = checked_option(name, key, value)
    probe = BUILT_IN[name](**values)
    kind: Kind = "vote" if isinstance(probe, Vote) else "learner"

    def build(seed: int) -> Any:
        return BUILT_IN[name](**values | ({"seed": seed} if "seed" in known else {}))

    kind = "labels" if isinstance(probe, LabelRule) else kind
    return _Maker(build, asdict(probe), getattr(probe, "seed", None), kind, probe)


def _accepts(function: Any, *arguments: Any, **options: Any) -> bool:
    try:
        inspect.signature(function).bind_partial(*arguments, **options)
    except (TypeError, ValueError):
        return False
    return True


def _is_factory(target: Any) -> bool:
    """A class, or a function other than a rule, whose first three arguments are required."""
    if inspect.isclass(target) or not (inspect.isfunction(target) or isinstance(target, partial)):
        return inspect.isclass(target)
    parameters = inspect.signature(target).parameters.values()
    positional = [p for p in parameters if p.kind <= p.VAR_POSITIONAL and p.default is p.empty]
    return len(positional) < 3 and not any(p.kind == p.VAR_POSITIONAL for p in positional)


def _stated(owner: object, name: str) -> int | None:
    value = getattr(owner, name, None)
    return value if isinstance(value, int) else None


def _users(target: Any, options: dict[str, Any], name: str) -> _Maker:
    """An option goes to the head if the head names it, or if the driver has no use for it."""
    factory = _is_factory(target)
    is_rule = not factory and _kind(target, name) == "rule"
    parameters = list(inspect.signature(target).parameters.items()) if factory or is_rule else []
    named = dict(parameters[3 if is_rule else 0 :])
    reserved = [*_DRIVER_OPTIONS, *_RULE_DEFAULTS, "seed"]
    own = {key: value for key, value in options.items() if key in named or key not in reserved}

    def refuse(key: str) -> None:
        one_of(f"option of '{name}':", key, dict.fromkeys([*named, *_DRIVER_OPTIONS]))

    for key in own:
        if not (parameters and _accepts(target, **{key: None})):
            refuse(key)

    def build(seed: int | None) -> Any:
        values = own | ({"seed": seed} if "seed" in named else {})
        head = target(**values) if factory else copy.deepcopy(target)
        if seed is not None and "seed" not in named and _stated(head, "seed") is not None:
            head.seed = seed
        return partial(head, **values) if is_rule and values else head

    seed = (_stated(named["seed"], "default") or 0) if "seed" in named else None
    try:
        probe = build(seed)
    except (Exception, SystemExit):  # It fails again in its trial, which reports it.
        return _Maker(build, options, seed, "rule" if is_rule else "learner", None)
    kind, seed = _kind(probe, name), _stated(probe, "seed") if seed is None else seed
    usable = [*own, *_DRIVER_OPTIONS, *["seed"] * (seed is not None)]
    for key in options:
        if key not in usable and not (kind == "rule" and key in _RULE_DEFAULTS):
            refuse(key)
    return _Maker(build, options, seed, kind, probe)


def _own_k(target: Any, rule: object) -> int | None:
    """The k that a rule states itself, as an attribute or as a default argument."""
    parameter = inspect.isfunction(target) and inspect.signature(target).parameters.get("k")
    return _stated(rule, "k") or _stated(parameter, "default")


def _plan(
    name: str, target: Any, options: dict[str, Any], protocol: Protocol, usual_k: int
) -> dict[str, Any]:
    built_in = target if isinstance(target, str) else None
    maker = _built_in(target, options, protocol) if built_in else _users(target, options, name)
    gradient = maker.kind == "learner" and _stated(maker.probe, "updates") is not None
    batch = options.get("batch", protocol.gradient_batch if gradient else protocol.batch)
    cost = real_number(f"The cost of '{name}'", options.get("cost", 1), 1)
    if cost != 1 and maker.kind != "learner":
        raise InputError(f"'{name}' does not train, so it has no cost. Leave that option out.")
    settings: dict[str, Any] = {
        "built_in": built_in,
        "kind": maker.kind,
        "build": maker.build,
        "options": {k: v for k, v in maker.options.items() if k not in (*_DRIVER_OPTIONS, "seed")},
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
        usual_k = _own_k(target, maker.probe) or usual_k
        k, period, window = (
            whole_number(f"The {key} of '{name}'", options.get(key, default or usual_k), 1)
            for key, default in _RULE_DEFAULTS.items()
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
            _kind(target, name)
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
