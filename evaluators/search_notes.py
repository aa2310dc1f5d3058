"""What the terminal says of a run's neighbour search."""

from typing import Any


def search_lines(search: dict[str, Any]) -> list[str]:
    """From the `search` of `summary.json`. None where no head needed a graph."""
    if "kernel" not in search:
        return []
    how = "read from the cache" if search["cached"] else f"computed ({search['kernel']})"
    return [f"Exact {search['k']}-neighbour graph {how} in {search['seconds']:.2f} s."]
