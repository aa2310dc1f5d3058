"""How identities are compared between sets, so that none is both trained on and scored."""

import re
import unicodedata
from collections.abc import Iterable

from stream.errors import InputError

JUNK = -1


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
