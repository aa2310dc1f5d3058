"""Face benchmarks that list their images: LFW's pairs.txt, and MegaFace's JSON lists."""

import os
from collections.abc import Iterator
from pathlib import Path

from extract.sources.listed import below, listed_source, zips_at
from extract.sources.source import Row, Source
from stream.errors import InputError
from stream.importers.identities import JUNK
from stream.importers.megaface import read_listing
from stream.importers.pairs import looks_like_pairs, pair_group, read_pairs
from stream.store.checks import rows_of


def _root(listing: Path, first: str) -> Path:
    """The one folder, at or beside the list, that holds its first image."""
    # Path.exists would raise for a name that is too long.
    homes = [listing.parent, *sorted(listing.parent.glob("[!.]*"))]
    found = [home for home in homes if os.path.exists(home / first)]  # noqa: PTH110
    if len(found) != 1:
        cause = f"is in both {found[0]} and {found[1]}" if found else "is not near it"
        raise InputError(
            f"{listing} lists '{first}', which {cause}. Name the folder of the images with "
            "--images, or move the list into it."
        )
    return found[0]


def open_lfw(listing: Path, images: Path | None) -> Source | None:
    """Two rows for each pair, in `test`. Their group names the fold and the pair."""
    if not listing.is_file() or not looks_like_pairs(listing):
        return None
    pairs = read_pairs(listing)
    first = pairs[0].first
    root = images or _root(listing, first.name)
    is_png = os.path.isfile(root / first.name / f"{first.stem}.png")  # noqa: PTH113
    suffix = ".png" if is_png else ".jpg"

    def rows() -> Iterator[Row]:
        for n, pair in enumerate(pairs):
            for photo in (pair.first, pair.second):
                path = below(root, f"{photo.name}/{photo.stem}{suffix}", rows_of(str(listing)), n)
                yield Row(path, photo.name, None, "test", group=pair_group(pair.fold, n))

    kind = f"{len(pairs):,} pairs of the faces in {root}"
    return listed_source(kind, [listing], rows, root, zips_at(root) if images else [])


def open_megaface(listing: Path, images: Path | None) -> Source:
    """Probes go to `query`. Distractors go to `gallery`, with the label -1."""
    paths, identities = read_listing(listing)
    place = rows_of(str(listing))
    root = images or _root(listing, below(listing.parent, paths[0], place, 0))

    def rows() -> Iterator[Row]:
        for n, path in enumerate(paths):
            label, split = (identities[n], "query") if identities else (str(JUNK), "gallery")
            yield Row(below(root, path, place, n), label, None, split)

    kind = f"MegaFace's list of the {'probes' if identities else 'distractors'} in {root}"
    return listed_source(kind, [listing], rows, root, zips_at(root) if images else [])
