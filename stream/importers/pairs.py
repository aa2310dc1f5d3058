"""LFW's pairs.txt, and the groups by which a store's rows say which pair they belong to."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from stream.errors import InputError
from stream.importers.text import WHITESPACE, Record, records, text_lines

USUAL_FOLDS = 10
_TITLE_LINES = 8
PAIR_GROUP = re.compile(r"fold([0-9]{1,9})-pair([0-9]{1,9})")
_NUMBER = re.compile(r"([0-9]{1,9})(\.0*)?")


class Photo(NamedTuple):
    name: str
    number: int

    @property
    def stem(self) -> str:
        return f"{self.name}_{self.number:04d}"


class Pair(NamedTuple):
    first: Photo
    second: Photo
    fold: int


def pair_group(fold: int, pair: int) -> str:
    return f"fold{fold}-pair{pair}"


def unshuffled_folds(pairs: int, folds: int) -> list[int]:
    """Each pair's fold. The first folds take what does not divide."""
    size, more = divmod(pairs, folds)
    return [fold for fold in range(folds) for _ in range(size + (fold < more))]


def _rows(path: Path) -> Iterator[Record]:
    """The filled fields of each line that has any. Lines differ in length."""
    for number, line in text_lines(path):
        separator = next((mark for mark in "\t;,|" if mark in line.strip()), WHITESPACE)
        for _, fields in records([(number, line.strip())], separator):
            yield number, list(filter(None, fields))


def _numbers(fields: list[str]) -> list[int] | None:
    matches = [match for field in fields if (match := _NUMBER.fullmatch(field))]
    return [int(match[1]) for match in matches] if len(matches) == len(fields) else None


def _photos(fields: list[str]) -> tuple[Photo, Photo] | None:
    if len(fields) == 3:
        fields = [*fields[:2], fields[0], fields[2]]
    if len(fields) != 4 or not (numbers := _numbers(fields[1::2])):
        return None
    return Photo(fields[0], numbers[0]), Photo(fields[2], numbers[1])


def _opening(rows: list[Record]) -> tuple[list[int] | None, int]:
    """The counts, if a line gives them; and where the pairs start, below any title."""
    counts = None
    for at, (_, fields) in enumerate(rows[:_TITLE_LINES]):
        if not counts and len(fields) <= 2:
            counts = _numbers(fields)
            if counts:
                continue
        if any(map(_NUMBER.fullmatch, fields)):  # A pair, if only a damaged one.
            return counts, at
    return None, 0


def looks_like_pairs(path: Path) -> bool:
    """Whether it opens as pairs.txt does: with its counts, and then a pair."""
    rows = list(islice(_rows(path), _TITLE_LINES + 1))
    counts, start = _opening(rows)
    is_named = bool(counts) or "pairs" in path.name.lower()
    return is_named and any(_photos(fields) for _, fields in rows[start : start + 2])


def read_pairs(path: Path) -> list[Pair]:
    """The pairs that the file lists, each with its fold.

    The header is 'folds n' or 'n', for n pairs of each kind a fold. With none there are ten folds.
    """
    rows = list(_rows(path))
    header, start = _opening(rows)
    found = []
    for number, fields in rows[start:]:
        if not (photos := _photos(fields)):
            raise InputError(
                f"{path}, line {number}: '{' '.join(fields)[:80]}' is not a pair. Write "
                "'name i j' for one person, or 'name1 i name2 j' for two."
            )
        found.append(photos)
    if not found:
        raise InputError(f"{path} lists no pairs. Check that it was saved whole.")
    folds = min(USUAL_FOLDS, len(found))
    if header:
        folds, each = [1, *header][-2:]
        if 2 * folds * each != len(found):
            raise InputError(
                f"{path} lists {len(found):,} pairs, but its first line promises {folds} folds of "
                f"2 x {each}. Fetch it again, or correct that line."
            )
    numbers = unshuffled_folds(len(found), folds)
    return [Pair(*photos, fold) for photos, fold in zip(found, numbers, strict=True)]
