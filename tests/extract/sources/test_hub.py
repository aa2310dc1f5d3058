from datetime import datetime

import numpy as np
import pytest

from extract.sources import archives
from extract.sources.kinds import open_source
from stream import InputError
from tests.extract.sources.files import rows_of, stream_of, write_files

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
IMAGES = [b"first", b"second", None, b"first", b"fifth" * 999]


def cells(images):
    return [{"bytes": image, "path": "x.jpg"} for image in images]


def write(path, form="parquet", **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns)
    if form == "parquet":
        pq.write_table(table, path, row_group_size=2)
        return path
    options = pa.ipc.IpcWriteOptions(compression="zstd" if form == "compressed" else None)
    new = pa.ipc.new_file if form == "file" else pa.ipc.new_stream
    with new(path, table.schema, options=options) as writer:
        writer.write_table(table, 2)
    return path


@pytest.mark.parametrize("form", ["parquet", "stream", "file"])
@pytest.mark.parametrize(
    "column", [cells(IMAGES), IMAGES, [*cells(IMAGES[:2]), None, *cells(IMAGES[3:])]], ids=range(3)
)
def test_each_row_gets_its_own_image_in_any_order(tmp_path, monkeypatch, form, column):
    name = "data/train-0.parquet" if form == "parquet" else "train/data-0.arrow"
    write(tmp_path / name, form, boxes=[[1, 2]] * 5, label=range(5), img=column)
    wanted = [(f"{name}/{n}", str(n), image or "missing") for n, image in enumerate(IMAGES)]
    assert [row[:3] for row in stream_of(tmp_path)] == wanted
    monkeypatch.setattr(archives, "MAX_GROUP_BYTES", 1)
    assert sorted(row[:3] for row in stream_of(tmp_path, shuffle=True)) == wanted


def test_splits_columns_and_times(tmp_path, caplog):
    for name, labels in (("train-1", [3, 4]), ("validation-0", [5, 6]), ("test-0", [-1, -1])):
        taken = [datetime(1970, 1, 3), datetime(1970, 1, 2)]
        columns = {"image": cells([b"a", b"b"]), "mask": cells([b"m", b"n"]), "date": taken}
        write(tmp_path / f"data/{name}.parquet", fine=labels, coarse=[0, 0], **columns)
    with pytest.raises(InputError, match="--column label=NAME, with one of: fine, coarse, date"):
        rows_of(tmp_path)
    found = rows_of(tmp_path, columns={"label": "fine"})
    assert [(row.split, row.label, row.location, row.time / 86_400) for row in found] == [
        ("train", "4", b"b", 1),
        ("train", "3", b"a", 2),
        ("test", "6", b"b", 1),
        ("test", "5", b"a", 2),
    ]
    assert "test-0.parquet, in which every label is -1" in caplog.text
    assert rows_of(tmp_path, columns={"label": "fine", "path": "mask"})[0].location == b"n"


def test_a_table_without_images_is_no_source_and_puts_the_folders_in_doubt(tmp_path):
    write(write_files(tmp_path, {"cat/1.jpg": "x"}) / "notes.parquet", label=[1])
    with pytest.raises(InputError, match=r"holds notes.parquet, which may give the images' labels"):
        stream_of(tmp_path)
    assert [row.label for row in stream_of(tmp_path, layout="{label}")] == ["cat"]


def test_faults(tmp_path, monkeypatch):
    path = write(tmp_path / "small/a.parquet", image=[b"a"], label=[1])
    location = next(open_source(path, None, {}).rows()).location
    write(path, image=[b"b", b"c"], label=[1, None])
    with pytest.raises(InputError, match="has changed"):
        archives.read_bytes(path.parent, location)
    with pytest.raises(InputError, match=r"a\.parquet, row 1 has no label"):
        rows_of(path)
    other = write(tmp_path / "large/a.arrow", "compressed", image=[b"a" * 999], label=[1])
    with pytest.raises(InputError, match="is compressed"):
        rows_of(other)
    with pytest.raises(InputError, match=r"several sets of images \(large, small\)"):
        rows_of(tmp_path)
    monkeypatch.setattr("extract.sources.hub.MAX_GROUP_BYTES", 1)
    with pytest.raises(InputError, match="row_group_size"):
        rows_of(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot be read"):
        rows_of(path)


@pytest.mark.parametrize(("name", "form"), [("a.parquet", "parquet"), ("a.arrow", "stream")])
def test_a_damaged_file_is_read_or_refused_with_a_message(tmp_path, name, form):
    whole = write(tmp_path / name, form, image=cells(IMAGES[:2]), label=[0, 1]).read_bytes()
    rng, outcomes = np.random.default_rng(0), set()
    for trial in range(150):
        content = np.frombuffer(whole, np.uint8).copy()
        content[rng.integers(len(whole), size=2)] = rng.integers(256, size=2)
        (path := tmp_path / f"{trial}{name}").write_bytes(content.tobytes())
        try:
            stream_of(path)
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
