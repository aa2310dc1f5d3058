from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from stream import InputError, import_split, open_store

MOMENTS = [datetime(2020, 1, day, 18, tzinfo=UTC) for day in (2, 3, 31)]
SECONDS = [moment.timestamp() for moment in MOMENTS]
SERIALS = [43832.75, 43833.75, 43861.75]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(times, name="time", split="train", **options):
    Path("x.csv").write_text(f"{name}\ta\tlabel\n" + "".join(f"{t}\t0.5\t1\n" for t in times))
    import_split("s", "x.csv", split=split, mode="replace", **options)
    return open_store("s")[split].column("times").tolist()


def spelled(pattern):
    return [moment.strftime(pattern) for moment in MOMENTS]


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.000 UTC", "%Y/%m/%d %H:%M", "%Y:%m:%d %H:%M:%S"),
        *("%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%m/%d/%y %H:%M"),
        *("%d %b %Y %H:%M", "%d-%b-%y %H:%M", "%B %d, %Y %I%p", "%a, %d %b %Y %H:%M:%S GMT"),
        *("%Y-%m-%d 20:00 GMT+2", "%Y-%m-%d 13:00 -0500", "%Y%m%d%H%M%S", "%H:%M %d/%m/%Y"),
    ],
)
def test_spellings_of_dates(pattern):
    assert read(spelled(pattern)) == SECONDS


@pytest.mark.parametrize("unit", [1, 10**3, 10**6, 10**9])
def test_epoch_times_in_any_unit(unit):
    times = [int(second) * unit for second in SECONDS]
    assert read(times) == read([f"{time:,}" for time in times]) == SECONDS
    assert read([SECONDS[0], times[1], MOMENTS[2]]) == SECONDS
    assert read(times, time_format="number") == times
    np.savez("x.npz", features=np.eye(3), labels=[1, 2, 1], times=times)
    import_split("t", "x.npz")
    assert open_store("t")["train"].column("times").tolist() == SECONDS


def test_other_numbers_stay_as_they_are():
    assert read([0, 5e8, 1e12]) == [0, 5e8, 1e12]


def test_one_late_date_settles_the_order(monkeypatch):
    monkeypatch.setattr("stream.importers.cells.CHUNK_CHARACTERS", 1)
    assert read(spelled("%d/%m/%Y %H:%M")) == SECONDS


@pytest.mark.parametrize(
    ("order", "day"),
    [("day-first", "2003-02-01"), ("month-first", "2003-01-02"), ("year-first", "2001-02-03")],
)
def test_the_flag_settles_the_order(feature_store, order, day):
    with pytest.raises(InputError, match=f"line 2.*--time-format {order} for {day}"):
        read(["01/02/03"])
    feature_store("import", "s", "--features=x.csv", "--time-format", order)
    assert open_store("s")["train"].column("times").tolist() == read([day])


def test_a_spreadsheets_serial_dates(caplog):
    assert read(SERIALS, "Date") == read(SERIALS, time_format="excel") == SECONDS
    assert read([SERIALS[0], *MOMENTS[1:]], time_format="excel") == SECONDS
    assert read(SERIALS, "date", time_format="number") == SERIALS
    assert "--time-format" not in caplog.text
    assert read(SERIALS) == SERIALS
    assert "--time-format excel" in caplog.text


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["13/01/2020", "01/13/2020"], "row 1 .* is no day-first date"),
        (["2020-01-02", 43833], "row 1 .* plain number among dates.*--time-format excel"),
        (["2020-01-02 10:00 CST"], "is not a time"),
        (["10:00:00"], "is not a time"),
        (["3 March"], "is not a time"),
        (["now"], "is not a time"),
        ([1, "nan"], "row 1 .* must be finite"),
    ],
)
def test_what_is_no_sure_time_is_refused(times, message):
    with pytest.raises(InputError, match=message):
        read(times)


def test_splits_must_agree_on_what_times_are():
    read(MOMENTS)
    with pytest.raises(InputError, match=r"'train' in s are dates.*--time-format excel"):
        read(SERIALS, split="test")
    assert read(SERIALS, split="test", time_format="excel") == SECONDS
