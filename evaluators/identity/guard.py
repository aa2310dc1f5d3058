"""From the command's arguments to queries and a gallery that were not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

from evaluators.identity.embeddings import Embeddings
from evaluators.identity.files import (
    NO_FILES,
    TRAINED,
    ColumnFiles,
    column_from,
    main_split,
    open_sets,
    query_and_gallery,
)
from stream.errors import InputError
from stream.importers.identities import check_unseen
from stream.store.checks import warn_of_spellings


@dataclass(frozen=True, kw_only=True)
class Guard:
    """What the user says of the training."""

    trained: str | None  # A file that lists its identities.
    separate_ids: bool  # It used the scored ids for other people.


def open_unseen(
    first: str,
    second: str | None,
    guard: Guard,
    columns: ColumnFiles,
    gallery_columns: ColumnFiles = NO_FILES,
    people: Sequence[str] = (),
) -> tuple[Embeddings, Embeddings | None]:
    """The queries and the gallery. `people` stand for their labels, where pairs.txt names them."""
    sets = open_sets(first, columns)
    if second is None:
        if gallery_columns.by_role():
            raise InputError(
                "--gallery-labels and --gallery-cameras go with a second file, GALLERY."
            )
        query, gallery = query_and_gallery(sets)
    else:
        others = open_sets(second, gallery_columns, "gallery")
        query, gallery = sets[main_split(sets, "query")], others[main_split(others, "gallery")]
    sides = [query] if gallery is None else [query, gallery]
    named = [side.labels for side in sides if side.labels is not None]
    warn_of_spellings(
        sorted({text for labels in named if labels.dtype == object for text in labels})
    )
    trained = [sets[name].identities for name in TRAINED if sets.get(name, query) is not query]
    if guard.trained:
        trained.append(column_from(guard.trained, "labels"))
    known = set().union(*(labels.tolist() for labels in trained))
    if known and not guard.separate_ids:
        for side in sides:
            labels = people or ([] if side.labels is None else side.labels.tolist())
            check_unseen(known, labels, side.name, "--separate-ids")
    return query, gallery
