"""What a user may choose about a report. Each is a keyword of `make_report` and a flag."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from evaluators.options import as_tuple
from stream.errors import InputError

Limits = tuple[float | None, float | None]  # An end that is None follows the data.
EVERY_FIGURE = ""
_HIGHEST_ACCURACY = 1.1  # With a little room above 1.


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    heads: tuple[str, ...] = ()  # Of the figures and the paper's table; with none, all.
    percent: bool = False
    columns: tuple[str, ...] = ()  # Of the paper's table; with none, two that suit each setting.
    xlim: Mapping[str, Limits] = field(default_factory=dict)  # By figure.
    ylim: Mapping[str, Limits] = field(default_factory=dict)

    @classmethod
    def checked(
        cls, heads: object, percent: bool, xlim: object, ylim: object, columns: object
    ) -> "ReportOptions":
        across, up = _by_figure("xlim", xlim), _by_figure("ylim", ylim)
        if EVERY_FIGURE in across:
            raise InputError(
                "Figures differ in their x axes, so xlim must name one: --xlim a_t=0:1000, "
                "or in Python {'a_t': (0, 1000)}."
            )
        if any(end and end > _HIGHEST_ACCURACY for limits in up.values() for end in limits):
            raise InputError("ylim is above 1. Figures show shares, so give 0.5 for 50%.")
        names, scores = (tuple(dict.fromkeys(map(str, as_tuple(own)))) for own in (heads, columns))
        return cls(heads=names, percent=bool(percent), columns=scores, xlim=across, ylim=up)


def _is_end(end: Any) -> bool:
    return end is None or (isinstance(end, Real) and math.isfinite(end))


def _limits(axis: str, given: object) -> Limits:
    ends = as_tuple(given)
    if len(ends) != 2 or not all(map(_is_end, ends)):
        raise InputError(f"{axis} takes a low and a high end, each a number or None, not {given}.")
    low, high = (None if end is None else float(end) for end in ends)
    if low is not None and high is not None and low >= high:
        raise InputError(f"{axis} runs from {low:g} to {high:g}. Give the lower end first.")
    return low, high


def _by_figure(axis: str, given: object) -> dict[str, Limits]:
    if given is None:
        return {}
    named = given if isinstance(given, Mapping) else {EVERY_FIGURE: given}
    return {str(figure): _limits(axis, limits) for figure, limits in named.items()}
