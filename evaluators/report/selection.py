"""Which heads go into the figures and the paper's table. The other tables hold them all."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from evaluators.boards import Board, Entry
from evaluators.report.sweeps import sweeps_at
from stream.errors import one_of

_FEW_HEADS, MOST_HEADS = 8, 20
_BASELINES = "blind"  # The name that chooses those that the audit added.


def _names(entry: Entry) -> list[str]:
    """As it is shown, as it was typed, and without its capacity or what tells it apart."""
    names = [entry.name, entry.head, entry.given, *(r.head for r in entry.results)]
    return [*names, _BASELINES] if entry.baseline else names


def _in_order(entries: Iterable[Entry], heads: Sequence[str]) -> list[Entry]:
    """Those that `heads` names, in its order."""
    places = {head: place for place, head in enumerate(heads)}
    found = {entry: [places[name] for name in _names(entry) if name in places] for entry in entries}
    return sorted((entry for entry in found if found[entry]), key=lambda entry: min(found[entry]))


def chosen_heads(boards: list[Board], heads: Sequence[str]) -> list[Board]:
    """The boards with only these heads. With none given, all are chosen."""
    if not heads:
        return boards
    known = dict.fromkeys(n for board in boards for entry in board.entries for n in _names(entry))
    for head in heads:
        one_of("head", head, known)
    return [replace(board, entries=_in_order(board.entries, heads)) for board in boards]


def row_order(boards: list[Board], heads: Sequence[str]) -> list[str]:
    """The heads' names over all boards: as the user chose them, or else as they were run."""
    entries = [entry for board in boards for entry in board.entries]
    return [entry.name for entry in (_in_order(entries, heads) if heads else entries)]


def leading_heads(board: Board) -> Board:
    """As many heads as a figure can show. A sweep is left to its best at each delay drawn."""
    ranked = [entry for entry in board.in_order if not entry.baseline]
    heads = list(dict.fromkeys(entry.head for entry in ranked))
    if len(heads) <= _FEW_HEADS:
        return board
    swept: set[str] = set()
    best: dict[tuple[str, int], str] = {}
    for delay in board.drawn_delays:
        family = {entry: s.family for s in sweeps_at(board, delay) for entry in s.entries}
        for entry in filter(family.__contains__, board.ranked(delay)):
            swept.add(entry.head)
            best.setdefault((family[entry], delay), entry.head)
    beaten = swept - set(best.values())
    kept = [head for head in heads if head not in beaten][:MOST_HEADS]
    entries = [e for e in board.entries if e.head in kept or e.baseline]
    return replace(board, entries=entries)
