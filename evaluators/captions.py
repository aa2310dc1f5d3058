"""Phrases about a run that the terminal and the page share."""

from collections.abc import Hashable
from typing import Any


def settings_line(data: dict[str, Any], rules: dict[str, Any]) -> str:
    """From the `data` and `protocol` of `summary.json`."""
    rows = f"{rules['rows']:,} rows"
    if rules["partial"]:
        rows = f"PARTIAL, the first {rules['rows']:,} of {data['rows']['train']:,} rows"
    departed = " with departures" if rules["departures"] else ""
    facts = [
        (True, rows),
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


def seeds_and_orders(repeats: list[tuple[int, Hashable]]) -> list[str]:
    """Notes such as "3 orders", from the seed and the order of each result in a mean."""
    seeds, orders = (len(set(values)) for values in zip(*repeats, strict=True))
    return [
        f"{count} {what}" for count, what in ((orders, "orders"), (seeds, "seeds")) if count > 1
    ]
