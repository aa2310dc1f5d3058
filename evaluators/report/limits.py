"""The user's axis limits, matched to the plots that they name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from evaluators.report.figures import Plot
from evaluators.report.options import EVERY_FIGURE, Limits, ReportOptions
from evaluators.report.page import Section
from stream.errors import InputError, suggest


def _is_meant(plot: Plot, figure: str) -> bool:
    """`a_t` also means `a_t-delay0`. With no name, every plot of accuracy is meant."""
    if figure == EVERY_FIGURE:
        return not plot.name.startswith("recall")
    return f"{plot.name}-".startswith(f"{figure}-")


def _extent(plot: Plot, axis: str) -> tuple[float, float]:
    values = np.concatenate([np.asarray(getattr(line, axis), float) for line in plot.lines])
    return float(np.nanmin(values)), float(np.nanmax(values))


def _shows_something(plot: Plot, axis: str, limits: Limits) -> bool:
    (low, high), (least, most) = limits, _extent(plot, axis)
    return (low is None or low <= most) and (high is None or least <= high)


def _matched(plots: list[Plot], axis: str, asked: Mapping[str, Limits]) -> dict[str, Limits]:
    """By the plots' names. A longer name overrides a shorter, and no plot is left empty."""
    found: dict[str, Limits] = {}
    for figure in sorted(asked, key=len):
        if not (meant := [plot for plot in plots if _is_meant(plot, figure)]):
            known = suggest(figure, (plot.name for plot in plots))
            raise InputError(f"{axis}lim names '{figure}', which is no plot here. {known}")
        limits = asked[figure]
        if not (shown := [plot for plot in meant if _shows_something(plot, axis, limits)]):
            least, most = _extent(meant[0], axis)
            raise InputError(
                f"{axis}lim would leave '{meant[0].name}' empty. "
                f"Its values run from {least:g} to {most:g}."
            )
        logarithmic = axis == "x" and any(plot.x_scale == "log" for plot in shown)
        if logarithmic and limits[0] is not None and limits[0] <= 0:
            raise InputError(f"The x axis of '{figure}' is logarithmic. Start xlim above 0.")
        found |= {plot.name: limits for plot in shown}
    return found


def with_limits(sections: Sequence[Section], options: ReportOptions) -> list[Section]:
    plots = [p for section in sections for p in section.parts if isinstance(p, Plot) and p.lines]
    across, up = _matched(plots, "x", options.xlim), _matched(plots, "y", options.ylim)

    def limited(plot: Plot) -> Plot:
        return replace(plot, x_limits=across.get(plot.name), y_limits=up.get(plot.name))

    return [
        replace(section, parts=[limited(p) if isinstance(p, Plot) else p for p in section.parts])
        for section in sections
    ]
