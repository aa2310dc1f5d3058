"""How identities are compared between sets, so that none is both trained on and scored."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stream.errors import InputError
from stream.store.manifest import MANIFEST, read_manifest

JUNK = -1
TRAINING_SPLITS = ("pretrain", "train")
_EXTRACTOR = "extract-features"


def identity_key(label: object) -> str:
    """A key that is the same for 7, '7' and '0007', and for 'Ann Lee' and 'ann_lee'."""
    text = unicodedata.normalize("NFC", str(label)).strip()
    if number := re.fullmatch(r"([+-]?[0-9]{1,30})(\.0*)?", text):
        return str(int(number[1]))
    return re.sub(r"[\s_]+", " ", text.casefold())


def is_junk(label: object) -> bool:
    """Whether the label is -1, which marks a row of no identity."""
    return identity_key(label) == str(JUNK)


def check_unseen(trained: Iterable[object], tested: Iterable[object], name: str, flag: str) -> None:
    """Refuse the set `name` if an identity that is `tested` was `trained` on.

    `flag` is how the user says that the two sets number their identities separately.
    """
    known = {identity_key(label) for label in set(trained)} - {str(JUNK)}
    if seen := sorted(str(label) for label in set(tested) if identity_key(label) in known):
        raise InputError(
            f"{len(seen):,} identities of {name} were trained on, such as '{seen[0]}'. Scores must "
            "be on unseen identities: remove these from one side. If the two sets only number "
            f"their identities separately, pass {flag}."
        )


@dataclass(frozen=True)
class StoreTraining:
    """What a store's manifest says of the training behind its features."""

    fitted: tuple[str, ...] = ()  # The splits that its projector was fitted on.
    presumed: tuple[str, ...] = ()  # Imported training splits, of which only the name tells.
    fitted_elsewhere: bool = False  # It took its projector from a file.


def _projector_settings(origins: Iterable[Any]) -> Iterator[object]:
    """The --projector of each extraction that a split's rows have been through."""
    for origin in origins:
        if isinstance(origin, dict) and origin.get("by") == _EXTRACTOR:
            if isinstance(origin.get("settings"), dict):
                yield origin["settings"].get("projector")
            if isinstance(origin.get("earlier"), list):
                yield from _projector_settings(origin["earlier"])


def store_training(folder: Path) -> StoreTraining:
    """Read it from the manifest. A folder of .npy files has none, and counts as imported."""
    if not (folder / MANIFEST).is_file():
        return StoreTraining(presumed=TRAINING_SPLITS)
    fitted, presumed, elsewhere = [], [], False
    for name, split in read_manifest(folder).splits.items():
        projectors = list(_projector_settings(split.origins))
        makers = [origin.get("by") for origin in split.origins]
        if name == "pretrain" and "train" in projectors:
            fitted.append(name)
        elif name in TRAINING_SPLITS and makers != [_EXTRACTOR]:
            presumed.append(name)
        elsewhere |= any(projector not in ("train", "none") for projector in projectors)
    return StoreTraining(tuple(fitted), tuple(presumed), fitted_elsewhere=elsewhere)
