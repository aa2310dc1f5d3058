"""Times. Dates and epoch times become seconds since 1970 in UTC. Other numbers stay as they are.

How a column is spelled is settled once, as a `Clock`, and then holds for all its rows.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.runtime.progress import log
from stream.store.columns import Place

Floats = NDArray[np.float64]
_Reader = Callable[[Floats], Floats]  # From numbers to seconds, or to NaN.
_ORDERS = {"day-first": "%d %m %y", "month-first": "%m %d %y", "year-first": "%y %m %d"}
TIME_FORMATS = (*_ORDERS, "excel", "number")
_EPOCH_TIMES = 631_152_000, 4_102_444_800  # 1990 and 2100.
_SERIAL_DATES, _SERIAL_1970 = (32_874, 73_051), 25_569  # The same years, in a spreadsheet.
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ][-+:.\dZ]+")
_SHORT_DATE = re.compile(r"(?<![\w:/.-])(\d{1,2})([-/.]) ?(\d{1,2})\2 ?(\d{4}|\d{2})(?![\d:])")
_LONG_DATE = re.compile(r"(?<![\w:/.-])(\d{4})[-/.:年] ?(\d{1,2})[-/.:月] ?(\d{1,2})日?(?!\d)")
_OTHER_DATE = re.compile(r"(?i)jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|^\d{8}[T ]")
_ZONE_NAME = re.compile(r"\b(?!GMT|SAT|OCT|SEPT)[A-Z]{2,3}T$")  # CST and IST each name several.
_YEAR_100 = -59e9


def _parts(values: NDArray[Any]) -> tuple[Floats, dict[int, str]]:
    """The numbers, with NaN for each text that is none; and those texts, by row."""
    if values.dtype.kind in "fiu":
        return values.astype(np.float64), {}
    numbers, texts = np.full(len(values), np.nan), {}
    for row, value in enumerate(values.tolist()):
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        try:
            numbers[row] = float(text)
        except ValueError:
            texts[row] = text.strip()
    return numbers, texts


def _units(numbers: Floats, otherwise: float = np.nan) -> Floats:
    """For each epoch time, how many of its units make a second."""
    units, (first, last) = np.full(len(numbers), otherwise), _EPOCH_TIMES
    for unit in (1, 1e3, 1e6, 1e9):
        units[(numbers >= first * unit) & (numbers < last * unit)] = unit
    return units


def _from_epoch(numbers: Floats, usual_unit: float = np.nan) -> Floats:
    return numbers / _units(numbers, usual_unit)


def _from_serials(numbers: Floats) -> Floats:
    seconds: Floats = (numbers.clip(-1e15, 1e15) - _SERIAL_1970) * 86_400
    return seconds.round(3)


def _seconds(texts: Any, pattern: str) -> Floats:
    """Since 1970, or NaN for a text that is no time."""
    import pandas

    moments = pandas.to_datetime(texts, format=pattern, utc=True, errors="coerce")
    return _since_1970(moments.tz_localize(None).to_numpy())


def _since_1970(moments: NDArray[np.datetime64]) -> Floats:
    return np.asarray((moments - np.datetime64(0, "s")) / np.timedelta64(1, "s"))


def _from_digits(numbers: Floats) -> Floats:
    """Seconds from numbers such as 20120331 or 20120331140500, and NaN from any other."""
    digits = np.where(numbers < 1e8, numbers.clip(0, 1e8) * 1e6, numbers)
    fits = (digits >= 19e12) & (digits < 21e12) & (numbers == np.rint(numbers))
    if not fits.any():
        return np.full(len(numbers), np.nan)
    return _seconds(np.where(fits, digits, 0).astype(np.int64).astype(str), "%Y%m%d%H%M%S")


def _day(short: re.Match[str], order: str) -> date | None:
    """The date that a match of _SHORT_DATE means in that order, if any."""
    pattern = _ORDERS[order].replace("%y", "%Y") if len(short[4]) == 4 else _ORDERS[order]
    return _strict_day(" ".join(short.group(1, 3, 4)), pattern)


@lru_cache(maxsize=1024)  # Rows in a run share their day.
def _strict_day(text: str, pattern: str) -> date | None:
    with suppress(ValueError):
        return datetime.strptime(text, pattern).date()
    return None


@dataclass(frozen=True)
class Clock:
    """How one column spells its times."""

    orders: tuple[str, ...]  # Those that 01/02/2012 may be in.
    from_numbers: _Reader | None  # None leaves them as they are.

    @property
    def dated(self) -> bool:
        return self.from_numbers is not None

    def _plain(self, text: str) -> str:
        """The text as pandas cannot mistake it. It is empty where pandas would guess a part."""
        if _ISO_TIME.fullmatch(text):
            return text
        if short := _SHORT_DATE.search(text):
            days = {order: day for order in self.orders if (day := _day(short, order))}
            if len(set(days.values())) > 1:
                readings = " or ".join(f"--time-format {o} for {day}" for o, day in days.items())
                raise InputError(f"could be several dates. Pass {readings}.")
            if not days:
                raise InputError(f"is no {' or '.join(self.orders)} date. Correct it.")
            text = text.replace(short[0], str(days.popitem()[1]), 1)
        text, numeric = _LONG_DATE.subn(lambda m: f"{m[1]}-{m[2]:0>2}-{m[3]:0>2}", text, 1)
        if not (numeric or _OTHER_DATE.search(text)) or _ZONE_NAME.search(text) or len(text) > 100:
            return ""
        return re.sub(r"(GMT|UTC)(?=[+-])", "", text)  # pandas would reverse the sign.

    def read(self, values: NDArray[Any], place: Place) -> Floats:
        """The times of (n,) numbers, texts or datetime64. What is missing comes back as NaN."""
        if values.dtype.kind == "M":
            return _since_1970(values)
        numbers, texts = _parts(values)
        times = numbers.copy()
        if self.from_numbers:
            finite = np.isfinite(numbers)
            times[finite] = self.from_numbers(numbers[finite])
            if (unread := finite & np.isnan(times)).any():
                row = int(unread.argmax())
                raise InputError(
                    f"{place(row)}: {numbers[row]:.15g} is a plain number among dates. Write it as "
                    "a date, or pass --time-format excel or --time-format number."
                )
        plain = []
        for row, text in texts.items():
            try:
                plain.append(self._plain(text))
                if plain[-1] and not self.dated:
                    raise InputError("is a date among plain numbers. Write all times in one way.")
            except InputError as error:
                raise InputError(f"{place(row)}: '{text[:80]}' {error}") from None
        for row, seconds in zip(texts, _seconds(plain, "mixed") if plain else (), strict=True):
            if not seconds > _YEAR_100:  # A date that has no year is given the year 1.
                raise InputError(
                    f"{place(row)}: '{texts[row][:80]}' is not a time. Give a number, or a date as "
                    "in 2012-03-31 14:05:00+02:00."
                )
            times[row] = seconds
        return times


def _number_reader(values: NDArray[Any], place: Place, name: str) -> _Reader | None:
    if values.dtype.kind == "M":
        return _from_epoch
    numbers, texts = _parts(values)
    if not len(numbers := numbers[np.isfinite(numbers)]):
        return _from_epoch
    if np.isfinite(_from_digits(numbers)).all():
        return _from_digits
    if texts:
        return _from_epoch
    if np.isfinite(units := _units(numbers)).all():
        return partial(_from_epoch, usual_unit=units[0])
    if (
        values.dtype == object
        and _SERIAL_DATES[0] <= min(numbers) <= max(numbers) < _SERIAL_DATES[1]
    ):
        if re.search(r"(\b|_)date", name, re.IGNORECASE):
            log.info("Reading the numbers in '%s' as a spreadsheet's serial dates.", name)
            return _from_serials
        log.warning(
            "%s: %.15g is taken as a plain number. Pass --time-format excel if it is a "
            "spreadsheet's date, or else --time-format number.",
            place(0),
            numbers[0],
        )
    return None


def settled_clock(
    chunks: Iterable[tuple[NDArray[Any], Place]], time_format: str | None = None, name: str = ""
) -> Clock:
    """The clock of the column called `name`.

    Its first chunk says what numbers mean. More are read only until one order fits the dates.
    """
    orders = (time_format,) if time_format in _ORDERS else tuple(_ORDERS)
    reader: _Reader | None = _from_serials if time_format == "excel" else None
    for n, (values, place) in enumerate(chunk for chunk in chunks if len(chunk[0])):
        if not n and time_format not in ("excel", "number"):
            reader = _number_reader(values, place, name)
        texts = () if values.dtype.kind == "M" else _parts(values)[1].values()
        shorts = [short for text in texts if (short := _SHORT_DATE.search(text))]
        for short in shorts:
            orders = tuple(order for order in orders if _day(short, order)) or orders
        if not shorts or len(orders) == 1:
            break
    return Clock(orders, reader)
