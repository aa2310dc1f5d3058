"""From a head as the user gave it to one that the driver can build and run.

A `Head` is a spec or an object, with options. `resolve` checks it and finds out its kind, and gives
a `ResolvedHead` for each combination of the values to tune.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any, Literal, NamedTuple

from evaluators.heads.adapters import check_needs_no_adapter, seeding_torch
from evaluators.heads.files import HeadFiles
from evaluators.heads.interface import Choice, LabelRule, Learner, Replaying, Vote, takes_neighbours
from evaluators.heads.names import name_and_spec, with_name
from evaluators.protocol import Protocol
from stream.errors import InputError, one_of, real_number, whole_number
from stream.runtime.specs import split_spec, value_of, written_options
from stream.runtime.user_code import code_digest

USUAL_K = 16
_DRIVER_OPTIONS = ("batch", "cost")  # Every head takes these, and the driver acts on them.
_RULE_OPTIONS = ("k", "period", "window")  # And every user's rule takes these.
_USUAL_PERIOD = _USUAL_WINDOW = 1000
# A vote is a built-in neighbour rule, a rule is a user's, and `labels` sees no feature.
Kind = Literal["learner", "hybrid", "vote", "rule", "labels", "imported"]


class Head:
    """A head with options, for `replay`: `Head(MyLearner, name="mine", batch=64, lr=0.1)`.

    `head` is a spec such as "knn:k=5" or "file.py:Name", a learner, its class, a function that
    makes one, or a neighbour rule. `tune` gives options whose best value is sought on `pretrain`.
    A spec may bring its own name, as in "5-NN=knn:k=5".
    """

    def __init__(
        self,
        head: object,
        /,
        *,
        name: str | None = None,
        tune: Mapping[str, Iterable[Any]] | None = None,
        **options: Any,
    ) -> None:
        self._tune = {key: list(values) for key, values in (tune or {}).items()}
        self._options, self._target = options, head
        shown = [f"{key}={value}" for key, value in options.items()]
        shown += [f"{key}={'|'.join(map(str, values))}" for key, values in self._tune.items()]
        if isinstance(head, str):
            written_name, head = name_and_spec(head)
            if written_name == "":
                raise InputError(f"The head '={head}' has no name before its '='. Write NAME=SPEC.")
            name = name or written_name
            self._target, written = split_spec(head)
            self._read(head)
            base, joiner = head, "," if written else ":"
        else:
            base, joiner = getattr(head, "__name__", type(head).__name__), ":"
        self._spec = base + (joiner + ",".join(shown) if shown else "")
        self._name, self._named = name or self._spec, bool(name)
        if empty := [key for key, values in self._tune.items() if not values]:
            raise InputError(f"The head '{self._name}' gives no values to try for {empty[0]}.")

    def __repr__(self) -> str:
        return f"Head({self._name!r})"

    @property
    def _in_command(self) -> str:
        """The value of --head that gives this head. An object has none, and stands by its name."""
        if self._named and isinstance(self._target, str):
            return with_name(self._name, self._spec)
        return self._name

    def _read(self, spec: str) -> None:
        for key, text in written_options(spec, "head", "knn:k=5,ties=smallest").items():
            if key in self._options or key in self._tune:
                raise InputError(f"The head '{spec}' sets {key} twice. Keep one.")
            if "|" in text:
                self._tune[key] = [value_of(part.strip()) for part in text.split("|")]
            else:
                self._options[key] = value_of(text)


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedHead:
    """A checked head with one value for each option."""

    name: str  # In results.
    named: bool = False  # Whether the user gave that name.
    in_command: str = ""  # As the command that repeats the run gives it.
    kind: Kind
    build: Callable[[int], Any]  # A fresh head for a seed.
    batch: int
    built_in: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # With a built-in's defaults filled in.
    given: tuple[str, ...] = ()  # The options that the user set or tunes.
    tuned: dict[str, Any] = field(default_factory=dict)  # The values that this is a try of.
    seed: int | None = None  # The first, or None for a head that is not random.
    gradient: bool = False  # It counts its updates.
    keeps_rows: bool = False  # So --capacity bounds it.
    cost: float = 1.0
    module: ModuleType | None = None  # The user's file that it came from.
    code: str | None = None  # A digest of that file, and of the user's modules that it imports.
    k: int = 0  # Neighbours needed.
    choice: Choice | None = None


class _Built(NamedTuple):
    """How to make a head, and what making one has shown."""

    build: Callable[[int], Any]
    sample: object  # None if making it failed.
    kind: Kind
    seed: int | None


def _integer(owner: object, name: str) -> int | None:
    """An attribute, if there is one and it is an integer."""
    value = getattr(owner, name, None)
    return value if isinstance(value, int) else None


def _built_in(name: str, options: dict[str, Any], protocol: Protocol) -> _Built:
    from evaluators.heads.catalogue import BUILT_IN, checked_option  # It imports numba.

    one_of("head", name, BUILT_IN)
    known = [option.name for option in fields(BUILT_IN[name])]
    values = dict(protocol.head_defaults.get(name, {}))
    for key, value in options.items():
        if one_of(f"{name} option", key, [*known, *_DRIVER_OPTIONS]) in known:
            values[key] = checked_option(name, key, value)

    def build(seed: int) -> Any:
        return BUILT_IN[name](**values | ({"seed": seed} if "seed" in known else {}))

    sample = BUILT_IN[name](**values)
    kind: Kind = "learner"
    if isinstance(sample, Vote | LabelRule):
        kind = "vote" if isinstance(sample, Vote) else "labels"
    return _Built(build, sample, kind, _integer(sample, "seed"))


def _users_kind(head: object, name: str) -> Kind:
    if isinstance(head, Learner):
        return "hybrid" if takes_neighbours(head.predict) else "learner"
    check_needs_no_adapter(head, name)
    if not callable(head):
        raise InputError(
            f"'{name}' is not a head. A learner has learn(x, y) and predict(x); a neighbour rule "
            "is a function of (labels, similarities, ages)."
        )
    return "rule"


def _is_factory(target: Any) -> bool:
    """A class makes heads, and so does a function, unless it needs a rule's three arguments."""
    if not (inspect.isfunction(target) or isinstance(target, partial)):
        return inspect.isclass(target)
    parameters = inspect.signature(target).parameters.values()
    positional = [p for p in parameters if p.kind <= p.VAR_POSITIONAL and p.default is p.empty]
    return len(positional) < 3 and not any(p.kind == p.VAR_POSITIONAL for p in positional)


def _takes_keyword(function: Any, key: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{key: None})
    except (TypeError, ValueError):
        return False
    return True


def _users(target: Any, options: dict[str, Any], name: str) -> _Built:
    """A user's head gets the options that it names, and those that the driver has no use for."""
    is_factory = _is_factory(target)
    is_rule = not is_factory and _users_kind(target, name) == "rule"
    parameters = list(inspect.signature(target).parameters.items()) if is_factory or is_rule else []
    named = dict(parameters[3:] if is_rule else parameters)
    reserved = [*_DRIVER_OPTIONS, *_RULE_OPTIONS, "seed"]
    own = {key: value for key, value in options.items() if key in named or key not in reserved}

    def refuse(key: str) -> None:
        one_of(f"option of '{name}':", key, dict.fromkeys([*named, *_DRIVER_OPTIONS]))

    def build(seed: int | None) -> Any:
        values = own | ({"seed": seed} if "seed" in named else {})
        with seeding_torch(seed if "seed" in named else None):
            head = target(**values) if is_factory else copy.deepcopy(target)
        # A factory that takes the seed may still leave an adapter's own at its default of 0.
        held = _integer(head, "seed")
        if seed is not None and held not in (None, seed) and (held == 0 or "seed" not in named):
            head.seed = seed
        return partial(head, **values) if is_rule and values else head

    for key in own:
        if not (parameters and _takes_keyword(target, key)):
            refuse(key)
    seed = (_integer(named["seed"], "default") or 0) if "seed" in named else None
    try:
        sample = build(seed)
    except (Exception, SystemExit):  # It fails again in its trial, which reports it.
        return _Built(build, None, "rule" if is_rule else "learner", seed)
    kind = _users_kind(sample, name)
    seed = _integer(sample, "seed") if seed is None else seed
    usable = {*own, *_DRIVER_OPTIONS, *{"rule": _RULE_OPTIONS, "hybrid": ("k",)}.get(kind, ())}
    for key in options:
        if key not in usable and (key != "seed" or seed is None):
            refuse(key)
    return _Built(build, sample, kind, seed)


def _neighbours_needed(
    built: _Built, target: Any, options: dict[str, Any], name: str, usual_k: int
) -> tuple[int, Choice | None]:
    """The head's k, and how the driver chooses among its candidates."""
    if built.kind == "vote":
        assert isinstance(built.sample, Vote)
        return built.sample.k, built.sample.choice
    if built.kind not in ("rule", "hybrid"):
        return 0, None
    parameter = inspect.isfunction(target) and inspect.signature(target).parameters.get("k")
    own_k = _integer(built.sample, "k") or _integer(parameter, "default") or usual_k
    if built.kind == "hybrid":
        return whole_number(f"The k of '{name}'", options.get("k", own_k), 1), None
    k, period, window = (
        whole_number(f"The {key} of '{name}'", options.get(key, default), 1)
        for key, default in zip(_RULE_OPTIONS, (own_k, _USUAL_PERIOD, _USUAL_WINDOW), strict=True)
    )
    return k, Choice(0, period, window)


def resolve(
    given: object, protocol: Protocol, usual_k: int = USUAL_K, files: HeadFiles | None = None
) -> list[ResolvedHead]:
    """One head, or one for each combination of the values to tune."""
    head = given if isinstance(given, Head) else Head(given)
    name, target, module, built_in = head._name, head._target, None, None
    if isinstance(target, str) and ".py" in target:
        module, target = (files or HeadFiles()).load(target)
    elif isinstance(target, str):
        built_in = target
    if head._tune.keys() & {*_DRIVER_OPTIONS, "seed"}:
        raise InputError(f"'{name}' tunes its batch, cost or seed, which are not its to choose.")

    def with_values(tuned: dict[str, Any]) -> ResolvedHead:
        options = head._options | tuned
        if built_in is not None:
            built = _built_in(built_in, options, protocol)
            shown = asdict(built.sample)  # type: ignore[call-overload]
        else:
            built, shown = _users(target, options, name), options
        learns = built.kind in ("learner", "hybrid")
        gradient = learns and _integer(built.sample, "updates") is not None
        batch = options.get("batch", protocol.gradient_batch if gradient else protocol.batch)
        cost = real_number(f"The cost of '{name}'", options.get("cost", 1), 1)
        if cost != 1 and built.kind != "learner":
            why = "sees all learned rows as neighbours" if learns else "does not train"
            raise InputError(f"'{name}' {why}, so it has no cost. Leave that option out.")
        k, choice = _neighbours_needed(built, target, options, name, usual_k)
        seed = options.get("seed", built.seed)
        return ResolvedHead(
            name=name,
            named=head._named,
            in_command=head._in_command,
            kind=built.kind,
            build=built.build,
            batch=whole_number(f"The batch of '{name}'", batch, 1),
            built_in=built_in,
            options={key: v for key, v in shown.items() if key not in (*_DRIVER_OPTIONS, "seed")},
            given=tuple(options),
            tuned=tuned,
            seed=None if built.seed is None else whole_number("seed", seed, 0),
            gradient=gradient,
            keeps_rows=k > 0 or (bool(built_in) and isinstance(built.sample, Replaying)),
            cost=cost,
            module=module,
            code=code_digest(module) if module else None,
            k=k,
            choice=choice,
        )

    combinations = product(*head._tune.values())
    return [with_values(dict(zip(head._tune, values, strict=True))) for values in combinations]


def head_departures(heads: Iterable[ResolvedHead], protocol: Protocol) -> list[str]:
    """How the heads' options differ from those of the protocol's preset, if it has one."""
    if protocol.name is None:
        return []
    found = []
    for head in heads:
        usual = {"batch": protocol.gradient_batch if head.gradient else protocol.batch}
        if head.built_in in ("acm", "blind"):
            usual |= resolve(head.built_in, protocol)[0].options
        ours, name = head.options | {"batch": head.batch}, head.built_in or head.name
        found += [f"{name}'s {k} is {ours[k]}, not {v}" for k, v in usual.items() if ours[k] != v]
    return list(dict.fromkeys(found))
