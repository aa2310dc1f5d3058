"""NAME=SPEC: telling a head's name from its spec, when either may hold an equals sign."""

import os
import re

from stream.runtime.specs import split_spec

_FILE_AND_MORE = re.compile(r"\.py[:,]")


def _is_spec(text: str) -> bool:
    """Whether `text` starts with a built-in head, or with a file that exists."""
    from evaluators.heads.catalogue import BUILT_IN  # It imports numba.

    target, _ = split_spec(text)
    file = target if target.endswith(".py") else target.rpartition(":")[0]
    return target in BUILT_IN or os.path.isfile(os.path.expanduser(file))  # noqa: PTH111, PTH113


def name_and_spec(text: str) -> tuple[str | None, str]:
    """The name is None if `text` is a spec as it stands, as "knn:k=5" and "lr=1/head.py:Net" are.

    Otherwise the name ends at the first equals sign that a spec follows.
    """
    if "=" not in text or _is_spec(text):
        return None, text
    for sign in re.finditer("=", text):
        name, spec = text[: sign.start()], text[sign.end() :]
        if _FILE_AND_MORE.search(name):  # The rest are the options of a file that is missing.
            break
        if _is_spec(spec):
            return name.strip(), spec.strip()
    # Nothing here is a head. Cut where the user most likely meant to, for a message on the spec.
    mistyped = re.fullmatch(r"([^:,=/]+)=(\s*[^\d\s].*)", text, re.DOTALL)
    return (mistyped[1].strip(), mistyped[2].strip()) if mistyped else (None, text)


def with_name(name: str, spec: str) -> str:
    """NAME=SPEC, or the spec alone for a name that would be read as part of one."""
    text = f"{name}={spec}"
    return text if name_and_spec(text) == (name.strip(), spec.strip()) else spec
