"""Which named column, or which key of a sample's JSON, plays each role."""

from collections.abc import Iterable, Mapping

from stream.importers.interface import USUAL_NAMES

ROLE_NAMES = {
    "path": (
        *("path", "paths", "filepath", "imagepath", "imgpath", "filename", "imagename", "fname"),
        *("file", "image", "img"),
    ),
    "label": (*USUAL_NAMES["labels"], "cls", "classid", "classname", "labelid", "identity"),
    "time": (*USUAL_NAMES["times"], "datetime", "datetaken", "timetaken"),
    "group": (*USUAL_NAMES["groups"], "user", "userid", "uid", "album", "camera"),
    "split": ("split", "subset", "partition"),
}


def column_for(role: str, names: Iterable[str], chosen: Mapping[str, str]) -> str | None:
    """The user's choice, or else the usual name. An empty choice means that there is none."""
    if role in chosen:
        return chosen[role] or None
    free = [name for name in names if name not in chosen.values()]
    spellings = {"".join(filter(str.isalnum, name.lower())): name for name in reversed(free)}
    return next((spellings[name] for name in ROLE_NAMES[role] if name in spellings), None)
