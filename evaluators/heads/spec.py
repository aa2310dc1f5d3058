"""From a head as the user gave it to a recipe, from which each of its trials makes its own.

A `Head` is a spec or an object, with options. `resolve` checks it, and gives a `Recipe` for each
combination of the values to tune. A user's code runs in a process of its own even for that.
"""

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from evaluators.heads.apart import seeded
from evaluators.heads.interface import Grid
from evaluators.heads.making import (
    SHARED_OPTIONS,
    InFile,
    Traits,
    grid_of,
    identified,
    make_own,
    own_grid,
    own_traits,
    traits_of,
)
from evaluators.heads.source import Source, source_of
from evaluators.options import USUAL_TRIES, Options
from evaluators.protocol import PRESETS
from stream.errors import InputError, one_of, real_number, whole_number
from stream.runtime.processes import Died, each_alone
from stream.runtime.specs import split_spec, value_of, written_options
from stream.runtime.user_code import file_and_name

USUAL_K = 16
_FILE_AND_MORE = re.compile(r"\.py[:,]")


def _is_spec(text: str) -> bool:
    """Whether `text` starts with a built-in head, or with a file that exists."""
    from evaluators.heads.catalogue import BUILT_IN  # It imports numba.

    target, _ = split_spec(text)
    file = target if target.endswith(".py") else target.rpartition(":")[0]
    return target in BUILT_IN or os.path.isfile(os.path.expanduser(file))  # noqa: PTH111, PTH113


def name_and_spec(text: str) -> tuple[str | None, str]:
    """The name is None if `text` is a spec as it stands, as "knn:k=5" and "lr=1/head.py:Net" are.

    Otherwise the name ends at the first equals sign that a spec follows.
    """
    if "=" not in text or _is_spec(text):
        return None, text
    for sign in re.finditer("=", text):
        name, spec = text[: sign.start()], text[sign.end() :]
        if _FILE_AND_MORE.search(name):  # The rest are the options of a file that is missing.
            break
        if _is_spec(spec):
            return name.strip(), spec.strip()
    # Nothing here is a head. Cut where the user most likely meant to, for a message on the spec.
    mistyped = re.fullmatch(r"([^:,=/]+)=(\s*[^\d\s].*)", text, re.DOTALL)
    return (mistyped[1].strip(), mistyped[2].strip()) if mistyped else (None, text)


def with_name(name: str, spec: str) -> str:
    """NAME=SPEC, or the spec alone for a name that would be read as part of one."""
    text = f"{name}={spec}"
    return text if name_and_spec(text) == (name.strip(), spec.strip()) else spec


class Head:
    """A head with options, for `replay`: `Head(MyLearner, name="mine", batch=64, lr=0.1)`.

    `head` is a spec such as "knn:k=5" or "file.py:Name", a learner, its class, a function that
    makes one, or a neighbour rule. `tune` gives options whose best value is to be sought.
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
        self._check_values(self._tune)

    def _check_values(self, tuned: Grid) -> None:
        if empty := [key for key, values in tuned.items() if not values]:
            raise InputError(f"The head '{self._name}' gives no values to try for {empty[0]}.")
        if tuned.keys() & {*SHARED_OPTIONS, "seed"}:
            raise InputError(
                f"'{self._name}' tunes its batch, cost or seed, which are not its to choose."
            )

    def __repr__(self) -> str:
        return f"Head({self._name!r})"

    def _called(self, name: str) -> "Head":
        renamed = copy.copy(self)
        renamed._name, renamed._named = name, True
        return renamed

    @property
    def _in_command(self) -> str:
        """The value of --head that gives this head. An object has none, and stands by its name."""
        if self._named and isinstance(self._target, str):
            return with_name(self._name, self._spec)
        return self._name

    @property
    def _first_try(self) -> dict[str, Any]:
        return self._options | {key: values[0] for key, values in self._tune.items()}

    def _combinations(self, grid: Grid, rules: Options) -> list[dict[str, Any]]:
        """Of the values to tune. With none, there is one.

        The user's own values replace the grid's. Past the budget, the first is tried with a draw.
        """
        tuned = {key: own for key, own in grid.items() if key not in self._options} | self._tune
        self._check_values(tuned)
        every = [dict(zip(tuned, values, strict=True)) for values in product(*tuned.values())]
        if len(every) <= (budget := rules.tries or (USUAL_TRIES if rules.tune else len(every))):
            return every
        drawn = 1 + np.random.default_rng(0).permutation(len(every) - 1)[: budget - 1]
        return [every[at] for at in (0, *np.sort(drawn))]

    def _read(self, spec: str) -> None:
        for key, text in written_options(spec, "head", "knn:k=5,ties=smallest").items():
            if key in self._options or key in self._tune:
                raise InputError(f"The head '{spec}' sets {key} twice. Keep one.")
            if "|" in text:
                self._tune[key] = [value_of(part.strip()) for part in text.split("|")]
            else:
                self._options[key] = value_of(text)


@dataclass(frozen=True, eq=False, kw_only=True)
class Recipe(Traits):
    """A checked head with one value for each option."""

    name: str  # In results.
    batch: int
    make: Callable[[int, int | None], Any] = lambda *_: None  # For a seed and a capacity.
    cost: float = 1.0
    # A built-in head's name, or a digest of a user's. None for one that cannot be identified.
    source: str | None = None
    target: Any = None  # A user's class, object, function or place in a file.
    packages: frozenset[str] = frozenset()  # The installed ones that a user's head names.
    files: frozenset[str] = frozenset()  # And the files.
    named: bool = False  # Whether the user gave that name.
    in_command: str = ""  # As the command that repeats the run gives it.
    options: dict[str, Any] = field(default_factory=dict)  # With a built-in's defaults filled in.
    given: tuple[str, ...] = ()  # The options that the user set, or listed values for.
    tuned: dict[str, Any] = field(default_factory=dict)  # The values that this is a try of.
    attempt: str | None = ""  # For a user's head, a digest of those, if they can have one.

    @property
    def own(self) -> bool:
        """Whether it is a user's, which runs alone and is checked as it runs."""
        return self.target is not None

    @property
    def holds_rows(self) -> bool:
        """Whether we keep rows for it."""
        return bool(self.k or self.replays)

    @property
    def bounded(self) -> bool:
        """Whether --capacity applies. An offline head stands for what all rows would give."""
        return self.sized or (self.holds_rows and not self.offline)

    @property
    def kind(self) -> str:
        """As results have it."""
        if self.form == "learner" and self.k:
            return "hybrid"
        if self.form == "learner" and self.offline:
            return "offline"
        return {"rule": "neighbours", "vote": "neighbours", "labels": "blind"}.get(
            self.form, self.form
        )


class _Seen(NamedTuple):
    """What a user's head has shown in the process that looked at it."""

    grid: Grid
    tries: list[tuple[Traits, Source]]  # For each combination, with the source of its values.
    code: str | None
    source: Source


def _recipe(
    head: Head, tuned: dict[str, Any], traits: Traits, rules: Options, **rest: Any
) -> Recipe:
    name, options = head._name, head._options | tuned
    usual = PRESETS[rules.protocol].gradient_batch if traits.gradient and rules.protocol else None
    cost = real_number(f"The cost of '{name}'", options.get("cost", 1), 1)
    if cost != 1 and (traits.form != "learner" or traits.k):
        why = (
            "sees all learned rows as neighbours" if traits.form == "learner" else "does not train"
        )
        raise InputError(f"'{name}' {why}, so it has no cost. Leave that option out.")
    seed = (
        None if traits.seed is None else whole_number("seed", options.get("seed", traits.seed), 0)
    )
    shown = rest.pop("options", options)
    return Recipe(
        **vars(replace(traits, seed=seed)),
        name=name,
        named=head._named,
        in_command=head._in_command,
        batch=whole_number(f"The batch of '{name}'", options.get("batch", usual or rules.batch), 1),
        cost=cost,
        options={key: v for key, v in shown.items() if key not in (*SHARED_OPTIONS, "seed")},
        given=tuple(head._first_try),
        tuned=tuned,
        **rest,
    )


def _make_built_in(kind: Any, values: dict[str, Any], seed: int, _capacity: object) -> Any:
    return kind(**values | ({"seed": seed} if hasattr(kind, "seed") else {}))


def _built_in(head: Head, rules: Options, size: float | None) -> list[Recipe]:
    from evaluators.heads.catalogue import BUILT_IN, checked_option  # It imports numba.

    kind = BUILT_IN[name := one_of("head", head._target, BUILT_IN)]
    known, recipes = [option.name for option in fields(kind)], []

    def checked(options: dict[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if name == "blind" and rules.protocol:
            values["window"] = PRESETS[rules.protocol].blind_window
        for key, value in options.items():
            if one_of(f"{name} option", key, [*known, *SHARED_OPTIONS]) in known:
                values[key] = checked_option(name, key, value)
        return values

    grid = grid_of(kind(**checked(head._first_try)), name, size) if size else {}
    for tuned in head._combinations(grid, rules):
        first = kind(**(values := checked(head._options | tuned)))
        made = {"make": partial(_make_built_in, kind, values), "options": asdict(first)}
        recipes.append(_recipe(head, tuned, traits_of(first, name), rules, source=name, **made))
    return recipes


def _look_at(
    heads: list[tuple[Head, Any]], rules: Options, size: float | None, _tell: object = None
) -> list[_Seen]:
    """Each head comes with its object or its place in a file."""
    seen, k, sampled = [], rules.graph_k or USUAL_K, bool(rules.sample)
    capacity = next((own for own in rules.capacity if isinstance(own, int)), None)
    for head, target in heads:
        with seeded(0):
            loaded, code = target.load() if isinstance(target, InFile) else (target, None)
            fixed = {k: v for k, v in head._options.items() if k not in (*SHARED_OPTIONS, "seed")}
            source = identified(loaded, code and f"{code}:{target.name}", fixed)
            grid = own_grid(loaded, head._first_try, head._name, capacity, size) if size else {}
            tries = [
                (
                    own_traits(
                        loaded, head._options | own, head._name, k, capacity, sampled=sampled
                    ),
                    source_of(own),
                )
                for own in head._combinations(grid, rules)
            ]
        seen.append(_Seen(grid, tries, code, source))
    return seen


def _own_target(head: Head) -> Any:
    if not isinstance(head._target, str):
        return head._target
    path, name = file_and_name(head._target)
    return InFile(path, name, path.read_bytes())


def resolve(
    given: Sequence[object], rules: Options, threads: int = 1, size: float | None = None
) -> list[list[Recipe]]:
    """For each head, a recipe for each combination of its values to tune.

    Given the `size` of the rows, their mean squared length, those include the heads' own grids.
    """
    heads = [head if isinstance(head, Head) else Head(head) for head in given]
    recipes: dict[Head, list[Recipe]] = {}
    together: dict[object, list[tuple[Head, Any]]] = {}  # The heads of a file share its imports.
    for head in dict.fromkeys(heads):
        if isinstance(head._target, str) and ".py" not in head._target:
            recipes[head] = _built_in(head, rules, size)
        else:
            target = _own_target(head)
            key = target.path if isinstance(target, InFile) else head
            together.setdefault(key, []).append((head, target))
    groups = list(together.values())
    works = [partial(_look_at, group, rules, size) for group in groups]
    here = ((index, work()) for index, work in enumerate(works))
    with closing(here if rules.debug else each_alone(works, threads)) as looks:
        for index, found in looks:
            if isinstance(found, Died):
                raise InputError(f"'{groups[index][0][0]._name}' could not be made. {found}")
            for (head, target), seen in zip(groups[index], found, strict=True):
                recipes[head] = _own(head, target, seen, rules)
    return [recipes[head] for head in heads]


def _own(head: Head, target: Any, seen: _Seen, rules: Options) -> list[Recipe]:
    target = target._replace(code=seen.code) if isinstance(target, InFile) else target
    return [
        _recipe(
            *(head, tuned, traits, rules),
            make=partial(make_own, target, head._options | tuned),
            target=target,
            source=seen.source.digest,
            attempt=values.digest,
            packages=seen.source.packages | values.packages,
            files=seen.source.files | values.files,
        )
        for tuned, (traits, values) in zip(
            head._combinations(seen.grid, rules), seen.tries, strict=True
        )
    ]


def head_departures(recipes: Iterable[Recipe], rules: Options) -> list[str]:
    """How the heads' options differ from those of the protocol's preset."""
    assert rules.protocol
    found = []
    for head in recipes:
        usual = {"batch": PRESETS[rules.protocol].gradient_batch if head.gradient else rules.batch}
        if head.source in ("acm", "blind"):
            usual |= _built_in(Head(head.source), rules, None)[0].options
        ours, name = head.options | {"batch": head.batch}, head.name if head.own else head.source
        ours |= dict.fromkeys(head.tuned, "tuned")
        found += [f"{name}'s {k} is {ours[k]}, not {v}" for k, v in usual.items() if ours[k] != v]
    return list(dict.fromkeys(found))
