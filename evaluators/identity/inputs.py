"""From the command's arguments to queries and a gallery that were not trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

from evaluators.identity.embeddings import Embeddings
from evaluators.identity.loading import (
    TRAINED,
    column_from,
    main_split,
    open_sets,
    query_and_gallery,
)
from stream.errors import InputError
from stream.importers.identities import check_unseen
from stream.store.checks import warn_of_spellings

_ROLES = {"labels": "labels", "cameras": "groups", "ids": "ids", "same": "same"}


def _given(options: Mapping[str, Any], prefix: str) -> dict[str, str]:
    return {role: text for name, role in _ROLES.items() if (text := options.get(prefix + name))}


def opened(
    first: str, second: str | None, options: Mapping[str, Any], people: Sequence[str] = ()
) -> tuple[Embeddings, Embeddings | None]:
    """`people` are scored too, where a list of pairs names them."""
    sets = open_sets(first, _given(options, ""))
    if second is None:
        if _given(options, "gallery_"):
            raise InputError(
                "--gallery-labels and --gallery-cameras go with a second file, GALLERY."
            )
        query, gallery = query_and_gallery(sets)
    else:
        others = open_sets(second, _given(options, "gallery_"), "gallery")
        query, gallery = sets[main_split(sets, "query")], others[main_split(others, "gallery")]
    named = [side.labels for side in (query, gallery) if side and side.labels is not None]
    warn_of_spellings(
        sorted({text for labels in named if labels.dtype == object for text in labels})
    )
    trained = [sets[name].identities for name in TRAINED if sets.get(name, query) is not query]
    trained += [column_from(options["trained"], "labels")] if options["trained"] else []
    known = set().union(*(labels.tolist() for labels in trained))
    for side in () if options["separate_ids"] or not known else (query, gallery):
        if side is not None:
            labels = people or ([] if side.labels is None else side.labels.tolist())
            check_unseen(known, labels, side.name, "--separate-ids")
    return query, gallery
