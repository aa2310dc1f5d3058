"""Checks on whose identities are scored, made before any score is."""

from collections.abc import Sequence
from dataclasses import dataclass

from evaluators.identity.embeddings import Embeddings
from evaluators.identity.files import Sides, column_from
from stream.errors import InputError
from stream.importers.identities import JUNK, check_unseen, identity_key
from stream.runtime.progress import log
from stream.store.checks import warn_of_spellings


@dataclass(frozen=True, kw_only=True)
class Guard:
    """Refuses identities that were trained on, by the user's word and by their files'."""

    trained: str | None  # A file that lists them.
    separate_ids: bool  # Training used the scored ids for other people.

    def check(self, sides: Sides, people: Sequence[str] = ()) -> None:
        """Check both sides' labels, or in their place the `people` whom pairs.txt names."""
        named = [side.labels for side in sides.sets if side.labels is not None]
        texts = {text for labels in named if labels.dtype == object for text in labels}
        warn_of_spellings(sorted(texts))
        lists = list(sides.trained)
        if self.trained:
            lists.append(column_from(self.trained, "labels"))
        if self.separate_ids:
            return
        if sides.fitted_elsewhere and not self.trained:
            log.warning(
                "These features have been through a projector that was fitted on another store, so "
                "it is not checked that they are unseen. List its identities with --trained FILE."
            )
        known = set().union(*(labels.tolist() for labels in lists))
        if known:
            for side in sides.sets:
                labels = people or ([] if side.labels is None else side.labels.tolist())
                check_unseen(known, labels, side.name, "--separate-ids")


def check_strangers(probes: Embeddings, gallery: Embeddings) -> None:
    """A file's own gallery serves as distractors only if it holds none of the probes' people."""
    if probes.labels is None or gallery.labels is None:
        return
    ours = set(map(identity_key, set(probes.labels.tolist())))
    theirs = set(map(identity_key, set(gallery.labels.tolist())))
    if shared := sorted((ours & theirs) - {str(JUNK)}):
        raise InputError(
            f"'{shared[0]}' is both a probe and in {gallery.name}, so those rows are no "
            "distractors. Use score-identities retrieval, or give them the label -1."
        )
