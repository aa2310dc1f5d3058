"""Phrases about a run that the terminal, the page and the notebook share."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any


def slug(name: str) -> str:
    """A setting's name, as its folder and its figures have it."""
    return re.sub(r"[\W_]+", "-", name.lower())[:60].strip("-")


def sample_phrase(rules: Mapping[str, Any]) -> str:
    """From the `protocol` of `summary.json`. It is empty for a run that scored every row."""
    return f"a sample of {rules['sample']:,} rows" if "sample" in rules else ""


def settings_line(data: dict[str, Any], rules: dict[str, Any]) -> str:
    """From the `data` and `protocol` of `summary.json`."""
    rows = f"{rules['rows']:,} rows"
    if rules["partial"]:
        rows = f"PARTIAL, the first {rules['rows']:,} of {data['rows']['train']:,} rows"
    departed = " with departures" if rules["departures"] else ""
    facts = [
        (True, rows),
        ("sample" in rules, f"SAMPLED, scored on {sample_phrase(rules)}"),
        (data["synthetic"], "synthetic"),
        (rules["name"], f"protocol {rules['name']}{departed}"),
        (True, rules["metric"]),
        ("order" in rules, f"order {rules.get('order')}"),
        ("tasks" in rules, f"{rules.get('tasks')} tasks"),
        ("labelled" in rules, f"a share of {rules.get('labelled')} labelled"),
        (rules["scale"] == "online", "scaled online"),
        (rules["restore_norms"], "norms restored"),
        (rules["warm_start"], "warm start"),
        (rules["unscored"], f"first {rules['unscored']:,} unscored"),
        (rules["score"] == "other-group", "scored only on another group than was just learned"),
    ]
    return f"{data['store'] or 'Arrays'}: {', '.join(text for holds, text in facts if holds)}."


def seeds_and_orders(repeats: Iterable[tuple[Hashable, int]]) -> list[str]:
    """Notes such as "3 orders", from the order and the seed of each result in a mean."""
    orders, seeds = (len(set(values)) for values in zip(*repeats, strict=True))
    return [
        f"{count} {what}" for count, what in ((orders, "orders"), (seeds, "seeds")) if count > 1
    ]


def _within(value: float, interval: list[float], sign: str = "") -> str:
    return f"{value:{sign}.4f} ({interval[0]:{sign}.4f} to {interval[1]:{sign}.4f})"


def search_lines(search: dict[str, Any], *, effects: bool = True) -> list[str]:
    """From the `search` of `summary.json`. There are none where no head needed a graph."""
    if "k" not in search:
        return []
    kind = "Exact" if search["mode"] == "exact" else "Approximate"
    how = "read from the cache" if search["cached"] else f"computed ({search['kernel']})"
    lines = [f"{kind} {search['k']}-neighbour graph {how} in {search['seconds']:.2f} s."]
    if not (audit := search.get("audit")):
        return lines
    recall = f"Recall@{search['k']} is {_within(audit['recall'], audit['interval'])}"
    recall += f" on {audit['rows']:,} sampled rows"
    if test := audit["test"]:
        recall += f", and {_within(test['recall'], test['interval'])} on {test['rows']:,} test rows"
    return [*lines, f"{recall}; {audit['wanted']:g} was asked for."] + [
        f"Accuracy of {head['head']} at delay {head['delay']}, minus that with exact search: "
        f"{_within(head['change'], head['interval'], '+')}."
        for head in (audit["heads"] if effects else ())
    ]


def options_text(options: Mapping[str, Any]) -> str:
    """As a spec has them."""
    return ",".join(f"{key}={value}" for key, value in options.items())


def tuning_place(tuned: Mapping[str, Any]) -> str:
    """From a result's `tuned`: pretrain, a share of train, or another store by its name."""
    return "a share of train" if tuned["on"] == "train" else PurePath(tuned["on"]).name


def tuning_note(tuned: Mapping[str, Any]) -> str:
    """From a result's `tuned`: the values chosen, and whether all others did as well."""
    how = "tied" if 1 < tuned.get("tied", 1) == len(tuned["tried"]) else "tuned"
    return f"{options_text(tuned['chosen'])} {how} on {tuning_place(tuned)}"


def differing_options(heads: Sequence[Mapping[str, Any]]) -> list[str]:
    """For the options of each of some heads that share a name, those that tell it apart."""
    keys = {key for options in heads for key in options}
    varying = {key for key in keys if len({repr(options.get(key)) for options in heads}) > 1}
    return [options_text({k: v for k, v in options.items() if k in varying}) for options in heads]
