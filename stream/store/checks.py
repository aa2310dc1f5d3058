"""Checks on arrays where they enter, which also give each its one stored type."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.runtime.limits import MAX_DIM, MAX_MAGNITUDE
from stream.runtime.progress import log
from stream.store.columns import Place
from stream.store.features import Features, row_spans, stored_type
from stream.store.times import settled_clock

_CHECKED_VALUES = 2**22
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff\ufffd]")


def rows_of(name: str, first: int = 0) -> Place:
    return lambda row: f"{name}, row {first + row}"


def check_feature_shape(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if 0 in shape:
        raise InputError(f"{name} is empty (shape {shape}). Give at least one row of features.")
    if len(shape) != 2:
        raise InputError(
            f"{name} is {len(shape)}-D (shape {shape}), but features must be 2-D, rows by columns. "
            "Check that it is the features file; if so, save it as x.reshape(rows, -1)."
        )
    if dtype.kind not in "fiub":
        raise InputError(f"{name} holds {dtype} values. Save features as real numbers.")
    if shape[1] > MAX_DIM:
        raise InputError(
            f"{name} has {shape[1]:,} columns, and the limit is {MAX_DIM:,}. "
            "If each column is a sample, save the transpose."
        )


def column_rows(name: str, role: str, shape: tuple[int, ...]) -> int:
    """The length of a column shaped (n,), (n, 1) or (1, n)."""
    if len(shape) == 1 or (len(shape) == 2 and 1 in shape):
        return int(np.prod(shape))
    remedy = " For one-hot labels, save argmax(axis=1)." if role == "labels" else ""
    raise InputError(f"{name} has shape {shape}, but {role} need one value a row.{remedy}")


def check_row_counts(features: str, rows: int, other: str, role: str, count: int) -> None:
    if count != rows:
        raise InputError(
            f"Unequal row counts: {features} has {rows:,} rows, but {other} has {count:,} {role}. "
            "Give one for each row, in the same order."
        )


def check_widths(widths: dict[str, int]) -> None:
    (first, width), *others = widths.items()
    for name, other in others:
        if other != width:
            raise InputError(
                f"Different widths: {name} has {other} columns, but {first} has {width}. "
                "All splits must come from the same feature extractor."
            )


def checked_features(values: NDArray[Any], place: Place) -> NDArray[Any]:
    """(n, d) real numbers -> finite float16 or float32."""
    with np.errstate(over="ignore"):
        stored = np.ascontiguousarray(values, stored_type(values.dtype))
    # Compared as bits: NaN and infinity sort above every number, and float16 maths is slow.
    bits = np.dtype(f"u{stored.itemsize}")
    largest = np.array(min(MAX_MAGNITUDE, float(np.finfo(stored.dtype).max)), stored.dtype)
    sizes = stored.view(bits) & bits.type(np.iinfo(bits).max >> 1)
    if sizes.max() > largest.view(bits):
        row, column = np.argwhere(sizes > largest.view(bits))[0]
        value = values[row, column]
        what = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}"
        raise InputError(
            f"{place(int(row))}: column {column} is {what}. Features must be finite and within "
            f"±{MAX_MAGNITUDE:g}: correct the row, or remove it with its label."
        )
    return stored


def check_every_row(features: Features | NDArray[Any], name: str) -> None:
    for span in row_spans(len(features), max(1, _CHECKED_VALUES // features.shape[1])):
        checked_features(features[span], rows_of(name, span.start))


def _refuse_any(bad: NDArray[np.bool_], values: NDArray[Any], place: Place, rule: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        value = repr(values[row : row + 1].tolist()[0])[:80]
        raise InputError(f"{place(row)}: {value} cannot be used. {rule}: correct that row.")


def _names(values: NDArray[Any], role: str, place: Place) -> NDArray[Any]:
    if not len(values):
        return np.empty(0, np.int64)
    rule = f"{role.capitalize()} must be 64-bit integers, or UTF-8 text that is not empty"
    if values.dtype == object and all(isinstance(v, Real | np.bool_) for v in values):
        values = np.array(values.tolist())
    _refuse_any(np.full(len(values), values.dtype.kind not in "fiubSUOT"), values, place, rule)
    if values.dtype.kind in "fiub":
        if values.dtype.kind == "f":
            whole = (values == np.rint(values)) & (np.abs(values.astype(np.float64)) <= 2**53)
            _refuse_any(~whole, values, place, rule)
        elif values.dtype.kind == "u":
            _refuse_any(values >= 2**63, values, place, rule)
        return values.astype(np.int64)
    if values.dtype.kind == "U":  # numpy trusts the code points in a damaged file.
        points = np.ascontiguousarray(values).view(f"{values.dtype.byteorder}u4")
        values = np.where((points.reshape(len(values), -1) > 0x10FFFF).any(1), "\ufffd", values)
    decoded = (v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.tolist())
    texts = np.fromiter(decoded, object, len(values))
    bad = [not isinstance(t, str) or not t or bool(_NOT_TEXT.search(t)) for t in texts]
    _refuse_any(np.array(bad), values, place, rule)
    return texts


def warn_of_spellings(labels: Iterable[str]) -> bool:
    """Warns of classes such as 'Cat' and 'cat.', which are more often one. True if it did."""
    spellings: dict[str, str] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", label).casefold().strip(" .")
        if len(key) > 1 and (other := spellings.setdefault(key, label)) != label:
            log.warning(
                "'%s' and '%s' are two classes. If they are one, spell it so.", other, label
            )
            return True
    return False


def checked_column(values: NDArray[Any], role: str, place: Place) -> NDArray[Any]:
    """(n,) -> times as float64, norms as float32, and the others as int64 or text."""
    if role not in ("times", "norms"):
        return _names(values, role, place)
    if role == "times" and values.dtype.kind not in "fiu":
        values = settled_clock([(values, place)]).read(values, place)
    elif values.dtype == object:
        with suppress(ValueError, TypeError, OverflowError):
            values = values.astype(np.float64)
    rule = "Times must be finite" if role == "times" else "Norms must be finite and not negative"
    _refuse_any(np.full(len(values), values.dtype.kind not in "fiu"), values, place, rule)
    _refuse_any(~np.isfinite(values), values, place, rule)
    if role == "norms":
        _refuse_any((values < 0) | (values.astype(np.float64) > MAX_MAGNITUDE), values, place, rule)
    return values.astype(np.float64 if role == "times" else np.float32)
