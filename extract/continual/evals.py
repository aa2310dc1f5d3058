"""The sets that are embedded after each step, checked before any training."""

from pathlib import Path

from extract.continual.inputs import Decoding, Images
from extract.continual.request import Request
from extract.continual.sets import (
    Part,
    Set,
    open_set,
    scored_parts,
    training_part,
    with_distractors,
)
from extract.sources.source import Location
from stream.errors import InputError
from stream.importers.identities import check_unseen
from stream.runtime.progress import log


def _files(part: Part) -> dict[tuple[Path, int], str]:
    """Each image's name, by the file and the offset where it lies."""
    if not isinstance(images := part.inputs, Images):
        return {}
    root = images.root.resolve()
    places = ((row.location or Location(row.id), row.id) for row in images.rows)
    return {(root / place.file, place.offset): name for place, name in places}


def _check(name: str, parts: dict[str, Part], source: Set, separate: bool) -> None:
    trained = training_part(source)
    labels = [label for part in parts.values() for label in set(part.columns["labels"].tolist())]
    if not separate:
        known = trained.columns["labels"].tolist()
        check_unseen(known, labels, f"'{name}'", f"--separate-ids {name}")
        return
    files = _files(trained)
    for part in parts.values():
        if shared := [image for place, image in _files(part).items() if place in files]:
            raise InputError(
                f"{len(shared):,} images of '{name}' are trained on, such as '{shared[0]}', so "
                "its identities are not separate. Score another set."
            )


def open_evals(
    request: Request, source: Set, decoding: Decoding
) -> tuple[dict[str, dict[str, Part]], dict[str, str]]:
    """Each set's splits, and its fingerprint. With none named: the source's own test splits."""

    def opened(name: str, path: Path, labelled: bool = True) -> Set:
        places = request.images.get(name), request.landmarks.get(name)
        same = path == source.path and places == (None, None)
        found = source if same else open_set(path, decoding, *places, labelled=labelled)
        if found.width != source.width:
            kinds = [f"{s.width}-d features" if s.width else "images" for s in (found, source)]
            raise InputError(
                f"{path} holds {kinds[0]}, but {source.path} holds {kinds[1]}. Give both as "
                "images, or extract both with the same backbone."
            )
        return found

    evals, fingerprints = {}, {}
    for name, path in request.evals.items():
        found = opened(name, path)
        evals[name], fingerprints[name] = scored_parts(found, held_out=False), found.fingerprint
        if not evals[name]:
            raise InputError(
                f"{path} has no split to score. Give it 'test', or 'query' and 'gallery'."
            )
        if name in request.distractors:
            others = opened(f"{name}.distractors", request.distractors[name], labelled=False)
            evals[name] = with_distractors(evals[name], others)
            fingerprints[name] += f" {others.fingerprint}"
    if not evals and (own := scored_parts(source, held_out=True)):
        log.info("No --eval was given, so the source's own %s become 'test'.", " and ".join(own))
        evals["test"], fingerprints["test"] = own, source.fingerprint
    if not evals:
        log.warning("Only weights are saved. To score them, run again with --eval NAME=SOURCE.")
    for name, parts in evals.items():
        _check(name, parts, source, name in request.separate_ids)
    return evals, fingerprints
