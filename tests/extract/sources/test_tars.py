import pytest

from stream import InputError
from tests.extract.sources.files import rows_of, stream_of, write_files, write_tar


@pytest.mark.parametrize(
    "members",
    [
        {"walk 2.{n}.jpg": "image", "walk 2.{n}.cls": "label"},
        {"v1.0/a.b.{n}.JPG": "image", "v1.0/a.b.{n}.json": "json"},
        {"{n}.input.jpg": "image", "{n}.output.cls": "label"},
        {"{n}.input.jpg": "image", "{n}.input.json": "{{}}", "{n}.output.cls": "label"},
        {"{n}.rgb.png": "image", "{n}.meta.json": "json"},
        {"{n}.jpg": "image", "{n}.seg.png": "mask", "{n}.seg.json": "[]", "{n}.cls": "label"},
    ],
    ids=range(6),
)
def test_members_are_paired_however_they_are_named(tmp_path, members):
    texts = {"image": "image {n}", "label": "{n}", "json": '{{"label": {n}}}'}
    files = {
        name.format(n=n): texts.get(kind, kind).format(n=n)
        for name, kind in members.items()
        for n in (2, 0, 1)
    }
    found = stream_of(write_tar(tmp_path / "a.tar", files))
    assert [(r.label, r.location) for r in found] == [(n, f"image {n}".encode()) for n in "201"]


def test_an_image_never_takes_a_neighbours_label(tmp_path):
    files = {"a.1.jpg": "x", "a.1.cls": "1", "a.2.cls": "2", "a.3.jpg": "z"}
    with pytest.raises(InputError, match=r"sample 'a\.3' has no label"):
        rows_of(write_tar(tmp_path / "a.tar", files))


def test_of_two_labels_the_user_chooses(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.jpg": "x", "a.fine.cls": "7", "a.coarse.cls": "1"})
    with pytest.raises(InputError, match=r"It has: fine\.cls, coarse\.cls"):
        rows_of(tar)
    assert stream_of(tar, columns={"label": "fine.cls"})[0].label == "7"


def test_packed_class_folders_give_the_rows_of_the_unpacked_ones(tmp_path):
    files = {f"set/{c}/{n}.5.jpg": f"{c}{n}" for c in ("cat", "dog") for n in range(9)}
    files |= {"set/README.txt": "About.", "set/cat/._1.jpg": "x"}
    wanted = stream_of(write_files(tmp_path / "f", files))
    assert (
        stream_of(write_tar(tmp_path / "a.tar", {f"./{k}": v for k, v in files.items()})) == wanted
    )


@pytest.mark.parametrize(
    "tar", ["{split}.tar:{label}/", "{split}/{label}.tar:", "{split}.tar:{split}/{label}/"]
)
def test_a_tar_for_each_split_or_class(tmp_path, tar):
    wanted, tars = {(s, c, f"{s}{c}".encode()) for s in ("train", "test") for c in "ab"}, {}
    for split, label, image in wanted:
        file, folder = tar.format(split=split, label=label).split(":")
        tars.setdefault(file, {})[f"{folder}1.jpg"] = image
    for file, members in tars.items():
        write_tar(tmp_path / file, members)
    assert {(row.split, row.label, row.location) for row in rows_of(tmp_path)} == wanted


@pytest.mark.parametrize(
    "files", [["a.tar"], ["000.tar", "001.tar"], ["shard-0.tar", "shard-1.tar"]]
)
def test_shards_of_images_without_labels_are_not_taken_for_classes(tmp_path, files):
    for file in files:
        write_tar(tmp_path / file, {"1.jpg": "x", "2.jpg": "y"})
    with pytest.raises(InputError, match="they have no labels"):
        rows_of(tmp_path)


@pytest.mark.parametrize(
    "name", ["dots-in-names.tar", "two-endings.tar", "class-folders.tar", "hub", "recordio"]
)
def test_the_shared_cases_hold_what_the_clean_tar_holds(real_data, name):
    if not (cases := real_data.parent / "cases/images").is_dir():
        pytest.skip("the cases are not in ../shared/cases")
    found, wanted = ([row[1:3] for row in stream_of(cases / n)] for n in (name, "clean.tar"))
    assert len(wanted) == 12
    assert found == wanted or (name == "class-folders.tar" and sorted(found) == sorted(wanted))
