"""The sizes past which input is refused, all well above real use. See docs/reference.md."""

from stream.errors import InputError

MAX_DIM = 65_536
MAX_ROWS = 2**31 - 1  # A neighbour is an int32.
MAX_MAGNITUDE = 1e30  # Keeps every distance finite in float32.
MAX_K = 4096
MAX_CLASSES = 1_000_000  # In a replay, where heads and results hold a row for each.
MAX_SYNTHETIC_DIM = 8192  # Its rotation takes memory by the square, and time by the cube.
MAX_SHARDS = 100_000  # In a split.
MAX_JSON_BYTES = 200 * 10**6  # Holds a manifest of five full splits.


def check_limit(what: str, count: int, unit: str, limit: int, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{what} has {count:,} {unit}, and the limit is {limit:,}. {remedy}")
