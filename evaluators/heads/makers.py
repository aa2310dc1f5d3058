"""What kind of head a name or an object is, and how to make a fresh one with its options."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any, Literal

from evaluators.heads.catalogue import BUILT_IN, checked_option
from evaluators.heads.interface import LabelRule, Learner, Vote
from evaluators.protocol import Protocol
from stream.errors import InputError, one_of

Kind = Literal["learner", "vote", "rule", "labels"]
RULE_DEFAULTS = {"k": None, "period": 1000, "window": 1000}
DRIVER_OPTIONS = ("batch", "cost")
_ADAPTERS = {
    "partial_fit": "SklearnHead",
    "learn_one": "RiverHead",
    "named_parameters": "TorchHead",
}


@dataclass(frozen=True)
class Maker:
    build: Callable[[int], Any]  # A fresh head for a seed.
    options: dict[str, Any]
    seed: int | None  # Its own, or None if it is not random.
    kind: Kind
    probe: object


def kind_of(head: object, name: str) -> Kind:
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


def built_in_maker(name: str, options: dict[str, Any], protocol: Protocol) -> Maker:
    known = [option.name for option in fields(BUILT_IN[name])]
    values = dict(protocol.head_defaults.get(name, {}))
    for key, value in options.items():
        if one_of(f"{name} option", key, [*known, *DRIVER_OPTIONS]) in known:
            values[key] = checked_option(name, key, value)
    probe = BUILT_IN[name](**values)
    kind: Kind = "vote" if isinstance(probe, Vote) else "learner"

    def build(seed: int) -> Any:
        return BUILT_IN[name](**values | ({"seed": seed} if "seed" in known else {}))

    kind = "labels" if isinstance(probe, LabelRule) else kind
    return Maker(build, asdict(probe), getattr(probe, "seed", None), kind, probe)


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


def stated(owner: object, name: str) -> int | None:
    value = getattr(owner, name, None)
    return value if isinstance(value, int) else None


def users_maker(target: Any, options: dict[str, Any], name: str) -> Maker:
    """An option goes to the head if the head names it, or if the driver has no use for it."""
    factory = _is_factory(target)
    is_rule = not factory and kind_of(target, name) == "rule"
    parameters = list(inspect.signature(target).parameters.items()) if factory or is_rule else []
    named = dict(parameters[3 if is_rule else 0 :])
    reserved = [*DRIVER_OPTIONS, *RULE_DEFAULTS, "seed"]
    own = {key: value for key, value in options.items() if key in named or key not in reserved}

    def refuse(key: str) -> None:
        one_of(f"option of '{name}':", key, dict.fromkeys([*named, *DRIVER_OPTIONS]))

    for key in own:
        if not (parameters and _accepts(target, **{key: None})):
            refuse(key)

    def build(seed: int | None) -> Any:
        values = own | ({"seed": seed} if "seed" in named else {})
        head = target(**values) if factory else copy.deepcopy(target)
        if seed is not None and "seed" not in named and stated(head, "seed") is not None:
            head.seed = seed
        return partial(head, **values) if is_rule and values else head

    seed = (stated(named["seed"], "default") or 0) if "seed" in named else None
    try:
        probe = build(seed)
    except (Exception, SystemExit):  # It fails again in its trial, which reports it.
        return Maker(build, options, seed, "rule" if is_rule else "learner", None)
    kind, seed = kind_of(probe, name), stated(probe, "seed") if seed is None else seed
    usable = [*own, *DRIVER_OPTIONS, *["seed"] * (seed is not None)]
    for key in options:
        if key not in usable and not (kind == "rule" and key in RULE_DEFAULTS):
            refuse(key)
    return Maker(build, options, seed, kind, probe)


def own_k(target: Any, rule: object) -> int | None:
    """The k that a rule states itself, as an attribute or as a default argument."""
    parameter = inspect.isfunction(target) and inspect.signature(target).parameters.get("k")
    return stated(rule, "k") or stated(parameter, "default")
