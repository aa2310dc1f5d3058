import struct

import pytest

from extract.sources.archives import read_bytes
from extract.sources.kinds import open_source
from stream import InputError
from tests.extract.sources.files import rows_of, stream_of

MARK = bytes.fromhex("0a23d7ce")


def record(label, image=b"", key=0):
    if isinstance(label, list):
        return struct.pack(f"<IfQQ{len(label)}f", len(label), 0, key, 0, *label) + image
    return struct.pack("<IfQQ", 0, label, key, 0) + image


def framed(content):
    """A record is cut wherever the mark stands at a multiple of four bytes."""
    cuts = [at for at in range(0, len(content), 4) if content[at : at + 4] == MARK]
    starts, ends = [0, *(at + 4 for at in cuts)], [*cuts, len(content)]
    flags = [1, *[2] * (len(cuts) - 1), 3] if cuts else [0]
    pieces = (
        MARK + struct.pack("<I", flag << 29 | end - start) + content[start:end]
        for flag, start, end in zip(flags, starts, ends, strict=True)
    )
    return b"".join(pieces) + bytes(-len(content) % 4)


def write_records(path, records):
    frames = [framed(content) for content in records]
    path.write_bytes(b"".join(frames))
    offsets = (sum(map(len, frames[:n])) for n in range(len(frames)))
    path.with_suffix(".idx").write_text("".join(f"{n}\t{at}\n" for n, at in enumerate(offsets)))
    return path


IMAGES = [b"a", b"bbbb", MARK, b"cccc" + MARK + MARK + b"d" + MARK, b"e" * 99]


@pytest.mark.parametrize("index_first", [True, False])
@pytest.mark.parametrize("label_of", [lambda n: n, lambda n: [n, 1]], ids=["one", "several"])
def test_images_keep_their_labels_and_index_records_are_no_images(tmp_path, index_first, label_of):
    images = [record(label_of(n // 2), image, n + 1) for n, image in enumerate(IMAGES)]
    first, identities = record([6, 9]), [record([1, 3]), record([3, 5]), record([5, 6])]
    records = [first, *images, *identities] if index_first else [*images, first, *identities]
    path = write_records(tmp_path / "train.rec", records)
    wanted = [(f"train.rec/{n}", str(n // 2), image) for n, image in enumerate(IMAGES)]
    for source in (path, path.with_suffix(".idx"), tmp_path):
        assert [row[:3] for row in stream_of(source)] == wanted
    path.with_suffix(".idx").unlink()
    assert [row[:3] for row in stream_of(path)] == wanted


def test_files_name_their_splits(tmp_path):
    for label, name in enumerate(("train", "val")):
        write_records(tmp_path / f"{name}.rec", [record(label, b"x")])
    assert [(row.split, row.label) for row in rows_of(tmp_path)] == [("train", "0"), ("test", "1")]


def test_a_cut_file_is_refused_wherever_it_ends(tmp_path):
    path = write_records(tmp_path / "a.rec", [record(1, image) for image in IMAGES[:4]])
    whole = path.read_bytes()
    path.with_suffix(".idx").unlink()
    between_records = {36, 72, 112}
    for length in set(range(4, len(whole))) - between_records:
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="damaged or cut short at byte"):
            list(open_source(path, None, {}).rows())
    write_records(path, [record(1, b"a"), record(1, b"b")]).write_bytes(whole[:36])
    with pytest.raises(InputError, match=r"a\.idx lists more records"):
        rows_of(path)


def test_other_faults(tmp_path):
    path = write_records(tmp_path / "a.rec", [record(1, b"x")])
    location = next(open_source(path, None, {}).rows()).location
    write_records(path, [record(0.5, b"x")])
    with pytest.raises(InputError, match="has changed"):
        read_bytes(tmp_path, location)
    with pytest.raises(InputError, match=r"image 0 has the label 0\.5"):
        rows_of(path)
    path.write_text("<html>")
    with pytest.raises(InputError, match="not an MXNet RecordIO file"):
        rows_of(path)
