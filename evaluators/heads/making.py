"""How a head is made for each trial, and what making a first one shows of it."""

import copy
import inspect
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from evaluators.heads.adapters import check_needs_no_adapter, seeding_torch
from evaluators.heads.interface import (
    BlockLearner,
    Choice,
    Form,
    Grid,
    LabelRule,
    Learner,
    Vote,
    takes_neighbours,
)
from evaluators.heads.source import Source, source_of
from stream.errors import InputError, one_of, whole_number
from stream.runtime.user_code import defined_in, run_file

SHARED_OPTIONS = ("batch", "cost")  # Every head takes these, and its schedule acts on them.
_RULE_OPTIONS = ("k", "period", "window")  # And every rule takes these.
_USUAL_PERIOD = _USUAL_WINDOW = 1000
_OURS = ("evaluators.", "stream.")


def own_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is the user's."""
    if isinstance(error, InputError):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OURS):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


@dataclass(frozen=True, eq=False, kw_only=True)
class Traits:
    """All that the planning of a trial needs to know of its head."""

    form: Form
    seed: int | None = None  # The first, or None for a head that is not random.
    k: int = 0  # The neighbours that it needs.
    choice: Choice | None = None
    gradient: bool = False  # It counts its updates.
    replays: bool = False
    mergeable: bool = False
    block_rows: int = 0
    offline: bool = False  # It is asked about the final test alone.
    sized: bool = False  # It takes --capacity as an argument, and keeps within that itself.


def _integer(owner: object, name: str) -> int | None:
    """An attribute, if there is one and it is an integer."""
    value = getattr(owner, name, None)
    return value if isinstance(value, int) else None


def _form(head: object, name: str) -> Form:
    if isinstance(head, Learner):
        return "learner"
    check_needs_no_adapter(head, name)
    if callable(head):
        return "rule"
    if not isinstance(head, Vote | LabelRule):
        raise InputError(
            f"'{name}' is not a head. A learner has learn(x, y) and predict(x); a neighbour rule "
            "is a function of (labels, similarities, ages)."
        )
    return "vote" if isinstance(head, Vote) else "labels"


def traits_of(head: Any, name: str) -> Traits:
    """By its members. A rule's or a hybrid's k is left at -1 where it states none."""
    form, seed, k = _form(head, name), _integer(head, "seed"), _integer(head, "k") or -1
    if form == "vote":
        choice = getattr(head, "choice", None)
        return Traits(form=form, seed=seed, k=k, choice=choice and Choice(*choice))
    if form != "learner":
        return Traits(form=form, seed=seed, k=k if form == "rule" else 0)
    hybrid = takes_neighbours(head.predict)
    return Traits(
        form=form,
        seed=seed,
        k=k if hybrid else 0,
        gradient=_integer(head, "updates") is not None,
        replays=hasattr(head, "use_past"),
        mergeable=getattr(head, "mergeable", False) is True,
        block_rows=head.block_rows if isinstance(head, BlockLearner) and not hybrid else 0,
        offline=getattr(head, "offline", False) is True and not hybrid,
    )


def grid_of(head: object, name: str, size: float) -> Grid:
    """The values that a head lists for --tune, given rows of that mean squared length."""
    grid = getattr(getattr(head, "func", head), "grid", {})
    try:
        grid = grid(size) if callable(grid) else grid
    except Exception as error:
        raise InputError(f"The grid of '{name}' failed:\n{own_traceback(error)}") from None
    if not isinstance(grid, Mapping) or not all(
        isinstance(values, list | tuple | range | np.ndarray) for values in grid.values()
    ):
        raise InputError(f"The grid of '{name}' must be a dict from each option to a list.")
    return {key: list(values) for key, values in grid.items()}


class InFile(NamedTuple):
    """FILE.py:NAME. Each trial runs the text that the file held when the replay began."""

    path: Path
    name: str
    text: bytes
    code: str | None = None  # Its digest then, with the user's modules that it imports.

    def load(self) -> tuple[object, str]:
        """What it names, and that digest now."""
        try:
            module, code = run_file(self.path, self.text)
        except (Exception, SystemExit) as error:
            cause = own_traceback(error)
            raise InputError(f"{self.path} failed while it was loaded:\n{cause}") from None
        if self.code not in (None, code):
            raise InputError(f"A module that {self.path} imports has changed. Run it again.")
        return defined_in(module, self.name), code


def _is_factory(target: Any) -> bool:
    """A class makes heads, and so does a function, unless it needs a rule's three arguments."""
    if not (inspect.isfunction(target) or isinstance(target, partial)):
        return inspect.isclass(target)
    parameters = inspect.signature(target).parameters.values()
    positional = [p for p in parameters if p.kind <= p.VAR_POSITIONAL and p.default is p.empty]
    return len(positional) < 3 and not any(p.kind == p.VAR_POSITIONAL for p in positional)


def _parameters(target: Any) -> dict[str, inspect.Parameter]:
    """Those that a factory, or a rule after its arrays, takes by name."""
    if _is_factory(target):
        return dict(inspect.signature(target).parameters)
    is_rule = callable(target) and not isinstance(target, Learner)
    return dict(list(inspect.signature(target).parameters.items())[3:]) if is_rule else {}


def _own_options(target: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """A user's head gets the options that it names, and those that mean nothing else."""
    named, reserved = _parameters(target), (*SHARED_OPTIONS, *_RULE_OPTIONS, "seed")
    return {key: value for key, value in options.items() if key in named or key not in reserved}


def make_own(
    target: Any, options: Mapping[str, Any], seed: int | None, capacity: int | None = None
) -> Any:
    """A fresh head from a user's class, factory, object, rule or file."""
    target = target.load()[0] if isinstance(target, InFile) else target
    takes_seed, factory = "seed" in _parameters(target), _is_factory(target)
    values = _own_options(target, options) | ({"seed": seed} if takes_seed else {})
    if capacity and "capacity" in _parameters(target):
        values = {"capacity": capacity} | values
    with seeding_torch(seed if takes_seed else None):
        head = target(**values) if factory else copy.deepcopy(target)
    # A factory that takes the seed may still leave an adapter's own at its default of 0.
    held = _integer(head, "seed")
    if seed is not None and held not in (None, seed) and (held == 0 or not takes_seed):
        head.seed = seed
    return partial(head, **values) if values and not factory else head


def own_grid(
    target: Any, options: Mapping[str, Any], name: str, capacity: int | None, size: float
) -> Grid:
    """A dict may stand on a class or a function. A method needs a head to be made."""
    if not isinstance(getattr(target, "grid", None), Mapping):
        try:
            target = make_own(target, options, 0, capacity)
        except (Exception, SystemExit):  # It fails again in its trial, which reports it.
            return {}
    return grid_of(target, name, size)


def _has_candidates(rule: Any, k: int) -> bool:
    """It is asked about one made-up row. If it fails on real rows too, its trial reports that."""
    arrays = np.zeros((1, k), np.int64), np.zeros((1, k)), 1 + np.arange(k)[None]
    with suppress(Exception, SystemExit), np.errstate(all="ignore"):
        return np.size(rule(*arrays)) > 1
    return True


def own_traits(
    target: Any,
    options: Mapping[str, Any],
    name: str,
    usual_k: int,
    capacity: int | None,
    *,
    sampled: bool,
) -> Traits:
    """Check a user's options. Under --sample it matters whether a rule has candidates."""
    is_rule = not _is_factory(target) and _form(target, name) == "rule"
    named, own = _parameters(target), _own_options(target, options)

    def refuse(key: str) -> None:
        one_of(f"option of '{name}':", key, dict.fromkeys([*named, *SHARED_OPTIONS]))

    for key in own if all(p.kind != p.VAR_KEYWORD for p in named.values()) else ():
        refuse(key)
    seed = (_integer(named["seed"], "default") or 0) if "seed" in named else None
    sized = "capacity" in named and "capacity" not in options
    try:
        head = make_own(target, options, seed, capacity)
    except (Exception, SystemExit):  # It fails again in its trial, which reports it.
        return Traits(
            form="rule" if is_rule else "learner", seed=seed, k=usual_k * is_rule, sized=sized
        )
    traits = traits_of(head, name)
    traits = replace(traits, seed=traits.seed if seed is None else seed, sized=sized)
    usable = {"rule": _RULE_OPTIONS, "learner": ("k",) if traits.k else ()}.get(traits.form, ())
    for key in options:
        if key not in (*own, *SHARED_OPTIONS, *usable) and (key != "seed" or traits.seed is None):
            refuse(key)
    if not usable:
        return traits
    stated = _integer(named.get("k"), "default") if inspect.isfunction(target) else None
    defaults = traits.k if traits.k > 0 else stated or usual_k, _USUAL_PERIOD, _USUAL_WINDOW
    k, *timing = (
        whole_number(f"The {key} of '{name}'", options.get(key, default), 1)
        for key, default in zip(usable, defaults, strict=False)
    )
    chooses = timing and (not sampled or _has_candidates(head, k))
    return replace(traits, k=k, choice=Choice(0, *timing) if chooses else None)


def _unseeded(target: Any) -> Any:
    """An object as it is at any seed, so that its seeds count as one head."""
    if not _is_factory(target) and _integer(target, "seed"):
        with suppress(Exception):
            (target := copy.copy(target)).seed = 0
    return target


def identified(target: Any, code: str | None, options: object) -> Source:
    """A file gives `code`, which then stands for the target in the digest."""
    source = source_of(_unseeded(target), options)
    return source._replace(digest=source_of(code, options).digest) if code else source
