"""What the terminal says of a run's neighbour search."""

from typing import Any


def _within(value: float, interval: list[float], sign: str = "") -> str:
    return f"{value:{sign}.4f} ({interval[0]:{sign}.4f} to {interval[1]:{sign}.4f})"


def _audit_lines(audit: dict[str, Any], k: int) -> list[str]:
    recall = f"Recall@{k} is {_within(audit['recall'], audit['interval'])}"
    recall += f" on {audit['rows']:,} sampled rows"
    if test := audit["test"]:
        recall += f", and {test['recall']:.4f} on {test['rows']:,} test rows"
    return [f"{recall}; {audit['wanted']:g} was asked for."] + [
        f"Accuracy of {head['head']} at delay {head['delay']}, minus that with exact search: "
        f"{_within(head['change'], head['interval'], '+')}."
        for head in audit["heads"]
    ]


def search_lines(search: dict[str, Any]) -> list[str]:
    """From the `search` of `summary.json`. None where no head needed a graph."""
    if "k" not in search:
        return []
    kind = "Exact" if search["mode"] == "exact" else "Approximate"
    how = "read from the cache" if search["cached"] else f"computed ({search['kernel']})"
    lines = [f"{kind} {search['k']}-neighbour graph {how} in {search['seconds']:.2f} s."]
    return lines + (_audit_lines(search["audit"], search["k"]) if search.get("audit") else [])
