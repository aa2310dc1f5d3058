"""Putting a source's rows in order and into splits, in memory that does not grow with them.

The rows pass through a temporary SQLite file, which sorts them, joins them to the files that they
name, and finds the files that no row names.
"""

import hashlib
import json
import random
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import islice
from logging import INFO, WARNING

from extract.sources.source import VALIDATION, ImageSource, Location, Row, is_image_name
from stream.errors import InputError
from stream.runtime.progress import log
from stream.store.checks import warn_of_spellings
from stream.store.columns import as_integer
from stream.store.model import SPLITS

PRETRAIN_SHARE, TEST_SHARE = 0.2, 0.1  # CGLM's.
_CHUNK = 2**14
_MOST_NAMED = 12
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA temp_store = FILE;
    CREATE TABLE listed (split, position, draw, id, label, time, grouping, location);
    CREATE TABLE members (path PRIMARY KEY, location) WITHOUT ROWID;
"""
_IN_ORDER = """
    SELECT id, label, coalesce(listed.location, members.location), time, grouping
    FROM listed LEFT JOIN members ON path = composed(id)
    WHERE split = ? ORDER BY {} listed.rowid
"""
_PASSED_OVER = """
    SELECT min(path) FROM members GROUP BY location
    HAVING NOT max(path IN (SELECT composed(id) FROM listed))
"""


def _composed(path: str) -> str:
    return unicodedata.normalize("NFC", path)


@lru_cache(2**14)
def _is_whole(text: str) -> bool:
    return as_integer(text) is not None


def _say_passed_over(names: Iterable[str], read: Sequence[str]) -> None:
    """One line for the images and one for the other files, with an example from each top folder."""
    counts, examples = Counter[tuple[bool, str]](), dict[tuple[bool, str], str]()
    endings = tuple(name[1:] if name.startswith("*") else f"/{name}" for name in read)
    for name in names:
        if not f"/{name}".endswith(endings):
            top = name.partition("/")[0] if name[0] != "/" else name.rpartition("/")[0]
            is_image = is_image_name(name)
            kind = is_image, top if "/" in name or not is_image else ""
            counts[kind] += 1
            examples[kind] = min(examples.get(kind, name), name)
    for is_image, level, what in ((True, WARNING, "images"), (False, INFO, "other files")):
        if own := sorted((examples[kind], n) for kind, n in counts.items() if kind[0] == is_image):
            shown = [f"'{name}'" + (f" and {n - 1:,} more" if n > 1 else "") for name, n in own]
            shown[_MOST_NAMED:] = ["..."] * (len(shown) > _MOST_NAMED)
            total = f"{sum(n for _, n in own):,}"
            log.log(level, "Passed over %s %s: %s.", total, what, "; ".join(shown))


class Catalogue:
    def __init__(self, database: sqlite3.Connection, source: ImageSource, shuffle: bool, seed: int):
        self._database, self._seed = database, seed
        self._shuffle, self._ordered = shuffle, source.ordered
        self._counts: Counter[str] = Counter()  # The split "" holds rows that were given none.
        self._first: Row | None = None
        self._labels: set[str] = set()
        self._runs, self._latest = 0, ""
        self.text_columns: set[str] = set()  # Of "labels" and "groups", those not all integers.
        database.executescript(_SCHEMA)
        database.create_function("composed", 1, _composed, deterministic=True)
        rows = map(self._entry, source.rows())
        database.executemany("INSERT INTO listed VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        members = ((_composed(path), json.dumps(place)) for path, place in source.members())
        database.executemany("INSERT OR IGNORE INTO members VALUES (?, ?)", members)
        if self._first is None:
            raise InputError(f"{source.root} lists no images. Check that it was fetched whole.")
        if "labels" in self.text_columns:
            distinct = database.execute("SELECT DISTINCT label FROM listed LIMIT ?", [4 * _CHUNK])
            warn_of_spellings(label for (label,) in distinct.fetchall())
        _say_passed_over((name for (name,) in database.execute(_PASSED_OVER)), source.read)
        self.order: str = "source" if source.ordered and not shuffle else "shuffled"
        if self._first.time is not None and not shuffle:
            self.order = "time"

    def _say_order(self) -> None:
        most = min(_CHUNK, len(self) / 4)
        if self.order == "time":
            ties = "keep their order" if self._ordered else f"are shuffled with --seed {self._seed}"
            log.info("Rows are sorted by time. Those of the same time %s.", ties)
        elif not self._ordered:
            log.info(
                "This source has no order, so its rows are shuffled with --seed %d.", self._seed
            )
        elif self.order == "source" and 1 < self._runs == len(self._labels) < most:
            log.warning("The rows come one class after another. If that is not meant, --shuffle.")

    def __len__(self) -> int:
        return self._counts.total()

    def _entry(self, row: Row) -> tuple[object, ...]:
        first = self._first = self._first or row
        if (row.split is None, row.time is None, row.group is None) != (
            first.split is None,
            first.time is None,
            first.group is None,
        ):
            raise InputError(
                f"Of '{first.id}' and '{row.id}', only one has a split, a time or a group. Give "
                "each of these to all rows or to none, or drop one as in --column time=."
            )
        self._counts[row.split or ""] += 1
        if not _is_whole(row.label):
            self.text_columns.add("labels")
        if row.group is not None and not _is_whole(row.group):
            self.text_columns.add("groups")
        if row.label != self._latest and self._runs == len(self._labels) < _CHUNK:
            self._runs, self._latest = self._runs + 1, row.label
            self._labels.add(row.label)
        position, draw = None if self._shuffle else row.time, None
        if self._shuffle or not self._ordered:  # By the id alone: no label or other row moves it.
            text = f"{self._seed} {_composed(row.id)}"
            draw = hashlib.blake2b(text.encode(), digest_size=8).digest()
        location = row.location and json.dumps(row.location)
        return row.split or "", position, draw, row.id, row.label, row.time, row.group, location

    def as_listed(self) -> dict[str, list[Row]]:
        """The rows in the source's own order, by the split that it gives them, or else under ""."""
        return {split: list(self._rows(split, split, "")) for split in self._counts}

    def _rows(self, given: str, split: str, order: str = "position, draw,") -> Iterator[Row]:
        query = _IN_ORDER.format(order)
        for name, label, place, time, group in self._database.execute(query, [given]):
            location = Location(*json.loads(place)) if place else Location(name)
            yield Row(name, label, location, split, time, group)

    def _sizes(self, stream: str, shares: dict[str, float | None]) -> dict[str, int]:
        """Rows to take from the split `stream` for each split that the source lacks."""
        only_test = shares["test"] == 1  # A set to score, with no stream to learn from.
        is_cut = stream == "" and not only_test
        usual = {"pretrain": PRETRAIN_SHARE, "test": TEST_SHARE} if is_cut else {}
        sizes = {}
        for split, share in shares.items():
            if share is not None and self._counts[split]:
                raise InputError(f"The source has a '{split}' split. Leave out --{split}-share.")
            share = usual.get(split, 0) if share is None else share
            sizes[split] = round(share * self._counts[stream])
        if only_test and sizes["pretrain"] < self._counts[stream]:
            sizes["test"] -= sizes["pretrain"]
        elif 0 < self._counts[stream] <= sum(sizes.values()):
            raise InputError(
                "No rows are left for 'train'. Lower --pretrain-share or --test-share."
            )
        if any(sizes.values()):
            log.info(
                "Of %s rows, the first %s become 'pretrain' (--pretrain-share) and %s drawn from "
                "the rest become 'test' (--test-share).",
                *(f"{n:,}" for n in (self._counts[stream], sizes["pretrain"], sizes["test"])),
            )
        return sizes

    def _divided(self, stream: str, sizes: dict[str, int]) -> Iterator[Row]:
        rows, draws = self._rows(stream, "train"), random.Random(self._seed)
        yield from (row._replace(split="pretrain") for row in islice(rows, sizes["pretrain"]))
        wanted = sizes["test"]
        for left, row in zip(
            range(self._counts[stream] - sizes["pretrain"], 0, -1), rows, strict=True
        ):
            if draws.random() * left < wanted:  # Knuth's selection sampling.
                row, wanted = row._replace(split="test"), wanted - 1
            yield row

    def rows(self, pretrain_share: float | None, test_share: float | None) -> Iterator[Row]:
        """Every row with its split and location, each split's rows in order."""
        self._say_order()
        stream = "" if self._counts[""] else "train"
        sizes = self._sizes(stream, {"pretrain": pretrain_share, "test": test_share})
        given = {split: split for split in SPLITS if split != "train" and self._counts[split]}
        if self._counts[VALIDATION] and ("test" in given or sizes["test"]):
            log.warning("The validation rows are left out, as there is a 'test' split too.")
        elif self._counts[VALIDATION]:
            log.info("The validation rows become 'test'.")
            given["test"] = VALIDATION
        yield from self._divided(stream, sizes)
        for split, name in given.items():
            yield from self._rows(name, split)


@contextmanager
def catalogued(source: ImageSource, shuffle: bool, seed: int) -> Iterator[Catalogue]:
    try:
        with closing(sqlite3.connect("")) as database:  # A file that goes with the process.
            yield Catalogue(database, source, shuffle=shuffle, seed=seed)
    except sqlite3.OperationalError as error:
        raise InputError(
            f"The list of images could not be sorted ({error}). Set TMPDIR to a folder with room "
            "for about 400 bytes an image."
        ) from None
