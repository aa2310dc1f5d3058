"""From `name:key=value,...` to a head."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, get_args

from evaluators.heads.acm import Acm
from evaluators.heads.blind import Blind
from evaluators.heads.interface import LabelRule, NeighbourRule
from evaluators.heads.knn import Knn
from stream.errors import InputError, one_of, whole_number

BUILT_IN: dict[str, Any] = {"knn": Knn, "acm": Acm, "blind": Blind}


@dataclass(frozen=True)
class Head:
    spec: str  # As the user wrote it.
    name: str
    options: dict[str, Any]  # With the defaults filled in.
    rule: NeighbourRule | LabelRule


def _value(option: str, text: str, kind: Any) -> object:
    if kind is int:
        return whole_number(option, int(text) if text.isdecimal() and len(text) < 99 else text, 1)
    return one_of(option, text, get_args(kind))


def parse_head(spec: str, defaults: Mapping[str, Mapping[str, object]]) -> Head:
    """`defaults` gives, by head, the options that a protocol sets."""
    if not isinstance(spec, str):
        raise InputError(f"A head is text such as 'knn:k=5', not {spec!r}.")
    name, _, written = (part.strip() for part in spec.partition(":"))
    build = BUILT_IN[one_of("head", name, BUILT_IN)]
    kinds = {field.name: field.type for field in fields(build)}
    options: dict[str, object] = {}
    for item in filter(str.strip, written.split(",")):
        key, equals, text = (part.strip() for part in item.partition("="))
        if not equals:
            raise InputError(
                f"In the head '{spec}', '{key}' is not key=value. Write options as in "
                f"'knn:k=5,ties=smallest', and give each head its own --head."
            )
        key = one_of(f"{name} option", key.replace("-", "_"), kinds)
        if key in options:
            raise InputError(f"The head '{spec}' sets {key} twice. Keep one.")
        options[key] = _value(f"{name}'s {key}", text, kinds[key])
    rule = build(**{**defaults.get(name, {}), **options})
    return Head(spec, name, asdict(rule), rule)
