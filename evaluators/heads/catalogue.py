"""The built-in heads. Each is a dataclass whose fields are its options."""

import inspect
from dataclasses import fields
from typing import Any, get_args

from evaluators.heads.acm import Acm
from evaluators.heads.blind import Blind
from evaluators.heads.er import Er
from evaluators.heads.fecam import Fecam
from evaluators.heads.joint import Joint
from evaluators.heads.knn import Knn
from evaluators.heads.lifts import RanDumb, RanPac
from evaluators.heads.linear import Rate
from evaluators.heads.ncm import Ncm
from evaluators.heads.ridge import Ridge
from evaluators.heads.sgd import Sgd
from evaluators.heads.slda import Slda
from stream.errors import one_of, real_number, whole_number

BUILT_IN: dict[str, Any] = {
    "knn": Knn,
    "acm": Acm,
    "blind": Blind,
    "ncm": Ncm,
    "slda": Slda,
    "ridge": Ridge,
    "ranpac": RanPac,
    "randumb": RanDumb,
    "fecam": Fecam,
    "sgd": Sgd,
    "er": Er,
    "joint": Joint,
}


def checked_option(name: str, key: str, value: object) -> object:
    """`value`, if it suits the option `key` of the built-in head `name`."""
    kind, label = {f.name: f.type for f in fields(BUILT_IN[name])}[key], f"{name}'s {key}"
    if kind is int:
        return whole_number(label, value, 0 if key == "seed" else 1)
    if kind is Rate and value == "auto":
        return value
    if kind in (float, Rate):
        return real_number(label, value, 0)
    return one_of(label, value, get_args(kind))


def listing() -> str:
    """Each head with what it does, its options with their defaults first, and its grid."""
    entries = []
    for name, head in BUILT_IN.items():
        options = []
        for field in fields(head):
            choices = ["a number"] if field.type is Rate else get_args(field.type)
            others = [choice for choice in choices if choice != field.default]
            options.append(f"{field.name}=" + " or ".join(map(str, [field.default, *others])))
        about = (inspect.getdoc(head) or "").replace("\n\n", "\n").replace("\n", "\n    ")
        grid = [f"{key}={'|'.join(map(str, own))}" for key, own in head().grid(1.0).items()]
        entries.append(f"{name}: {', '.join(options)}\n    {about}\n    --tune: {', '.join(grid)}")
    return "\n\n".join(entries)
