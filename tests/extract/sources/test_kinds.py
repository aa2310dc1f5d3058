"""Each kind of source gives the right rows, in the right order, each with its own image."""

import json
import tarfile
import tracemalloc
import unicodedata
import zipfile

import numpy as np
import pandas
import pytest

from extract.images import Unreadable
from extract.sources.archives import read_bytes
from extract.sources.kinds import open_source
from stream import InputError, open_store
from tests.extract.pictures import encoded, picture
from tests.extract.sources.files import (
    rows_of,
    stream_of,
    write_files,
    write_order_files,
    write_tar,
    write_zip,
)


@pytest.mark.parametrize("packing", ["folders", "zips", "zips that name their folder", "both"])
def test_cldatasets(tmp_path, packing):
    splits = {
        "pretrain": ["b/9.jpg"],
        "train": ["b/x/2.jpg", "a/1.jpg", "b/1.jpg"],
        "test": ["a/7.jpg"],
    }
    paths = [path for split in splits.values() for path in split]
    for split, listed in splits.items():
        write_order_files(
            tmp_path, split, [f"{p} \n" for p in listed], list(map(paths.index, listed))
        )
    for top in "ab":
        files = {path: path for path in paths if path[0] == top}
        if packing == "folders" or (packing, top) == ("both", "a"):
            write_files(tmp_path / "data", files)
        else:
            cut = 0 if "name" in packing else 2
            write_zip(tmp_path / f"data/{top}.zip", {p[cut:]: p for p in files})
    found = sorted(rows_of(tmp_path), key=lambda row: list(splits).index(row.split))
    assert [(r.id, r.label, r.location) for r in found] == [
        (p, str(n), p.encode()) for n, p in enumerate(paths)
    ]
    assert [row.split for row in found] == ["pretrain", "train", "train", "train", "test"]


def test_cldatasets_faults(tmp_path):
    write_order_files(tmp_path, "train", ["a.jpg", "b.jpg"], [1])
    with pytest.raises(InputError, match=r"data does not exist.*--images"):
        rows_of(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match=r"has 2 rows, but .*train_labels.hdf5 has 1 labels"):
        rows_of(tmp_path)
    write_order_files(tmp_path, "train", ["a.jpg"], [1])
    write_files(tmp_path, {"data/0.zip": write_zip(tmp_path / "z", {"a": "b"}).read_bytes()[:-9]})
    with pytest.raises(InputError, match=r"0.zip is damaged or cut short"):
        rows_of(tmp_path)
    write_files(tmp_path, {"order_files/train_labels.hdf5": "<html>"})
    with pytest.raises(InputError, match=r"train_labels.hdf5 cannot be read"):
        rows_of(tmp_path)
    (tmp_path / "order_files/train_labels.hdf5").unlink()
    with pytest.raises(InputError, match=r"train_labels.hdf5 is missing"):
        rows_of(tmp_path)


EXPECTED = [("b 2.jpg", "7"), ("a/1.JPG", "3"), ("c.png", "7")]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nb 2.jpg,7\na/1.JPG,3\nc.png,7\n",
        "\ufeffLabel;File Name\r\n7;b 2.jpg\r\n\r\n3;a\\1.JPG\r\n7;./c.png\r\n",
        ',image_path,class\n0,"b 2.jpg",7.0\n1,a/1.JPG,3.0\n2,c.png,7.0\n',
        "My photos\n\npath\tlabel\tnote\nb 2.jpg\t7\t1, 2\na/1.JPG\t3\t3, 4\nc.png\t7\t5, 6\n",
        "Details,Values\npath,label\nb 2.jpg,7\na/1.JPG,3\nc.png,7\n",
        "A report\t\t\n\t\t\n7\tb 2.jpg\t9\n3\ta/1.JPG\t8\n7\tc.png\t1\n",
        "where,what\nb 2.jpg,7\na/1.JPG,3\nc.png,7\n",
        "b 2.jpg,7\na/1.JPG,3\nc.png,7\n",
        '"b 2.jpg" 7\na/1.JPG 3\nc.png 7\n',
        "7\tb 2.jpg\t9\n3\ta/1.JPG\t8\n7\tc.png\t1\n",
        "path,label\nROOT/b 2.jpg,7\nROOT/a/1.JPG,3\nROOT/a/../c.png,7\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lists_as_people_save_them(tmp_path, text, encoding):
    write_files(tmp_path, {path: path for path, _ in EXPECTED})
    text = text.replace("ROOT", str(tmp_path))
    (tmp_path / "list").write_bytes(
        (text if encoding == "utf-8" else text.lstrip("\ufeff")).encode(encoding)
    )
    found = stream_of(tmp_path / "list")
    assert [(r.id, r.label, r.location) for r in found] == [(p, c, p.encode()) for p, c in EXPECTED]


@pytest.mark.parametrize("header", ["", "path,label\n", "picture,kind\n"])
def test_text_labels_with_spaces_and_numbers(tmp_path, header):
    write_files(tmp_path, {"l.csv": f"{header}a.jpg,class 1\nb.jpg,class 2\nc.jpg,class 1\n"})
    assert [r.label for r in stream_of(tmp_path / "l.csv")] == ["class 1", "class 2", "class 1"]


def test_clocs_csv_is_sorted_by_time_and_ties_keep_their_order(tmp_path):
    times = np.random.default_rng(0).integers(1_100_000_000, 1_100_000_009, 200).tolist()
    lines = [f"{n % 7},{n},{t},{n % 5}@N00,1.5,2.5,i/{n}.jpg\n" for n, t in enumerate(times)]
    found = stream_of(write_files(tmp_path, {"cloc.csv": "".join(lines)}) / "cloc.csv")
    order = sorted(range(200), key=times.__getitem__)
    wanted = [(f"i/{n}.jpg", str(n % 7), times[n], f"{n % 5}@N00") for n in order]
    assert [(row.id, row.label, row.time, row.group) for row in found] == wanted


def test_labels_that_count_up_only_for_a_while_are_no_index(tmp_path):
    write_files(tmp_path, {"l.txt": "".join(f"{n % 90}\t{n}.jpg\t0\n" for n in range(99))})
    assert [int(row.label) for row in stream_of(tmp_path / "l.txt")] == [*range(90), *range(9)]


def test_named_columns_dates_and_splits(tmp_path):
    text = (
        "src,country,label,date,split\na.jpg,fr,0,2020-01-02,Train\nb.jpg,de,0,2020-01-03,val\n"
        "c.jpg,it,0,2020-01-01 10:00:00,train\n"
    )
    path = write_files(tmp_path, {"l.csv": text}) / "l.csv"
    found = rows_of(path, columns={"label": "country"})
    assert [(r.label, r.split) for r in found] == [("it", "train"), ("fr", "train"), ("de", "test")]
    assert found[0].time == 1577872800
    assert [r.id for r in rows_of(path, columns={"time": ""})] == ["a.jpg", "c.jpg", "b.jpg"]


def test_day_first_dates_order_lists_and_tars(tmp_path):
    def sources(**dates):
        for n, (name, date) in enumerate(dates.items()):
            sample = {"1.jpg": "x", "1.json": json.dumps({"label": name, "date": date})}
            write_tar(tmp_path / f"tars/{n}.tar", sample)
        text = "path,label,date\n" + "".join(f"{n}.jpg,{n},{d}\n" for n, d in dates.items())
        return write_files(tmp_path, {"l.csv": text}) / "l.csv", tmp_path / "tars"

    for path in sources(a="01/02/2020", b="02/01/2020"):
        with pytest.raises(InputError, match="--time-format day-first"):
            stream_of(path)
        for times, order in (("day-first", "ba"), ("month-first", "ab")):
            assert [row.label for row in stream_of(path, times=times)] == [*order]
    for path in sources(a="01/02/2020", b="02/01/2020", c="13/01/2020"):
        assert [row.label for row in stream_of(path)] == [*"bca"]


def test_the_time_format_reaches_the_store(extract, tmp_path):
    text = "path,label,date\na.png,a,01/02/1970\nb.png,b,02/01/1970\n"
    write_files(tmp_path, {"l.csv": text} | {f"{n}.png": encoded(picture(0)) for n in "ab"})
    options = "--projector=none", "--pretrain-share=0", "--test-share=0"
    extract("l.csv", "s", "--time-format=day-first", *options)
    assert open_store("s")["train"].column("times").tolist() == [86_400, 31 * 86_400]


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_unpacks_no_further_than_it_claims(tmp_path, method):
    archive = write_zip(tmp_path / "a.zip", {"c/a.jpg": bytes(2**25), "d/a.jpg": ""}, method)
    source = open_source(archive, None, {})
    location = next(source.rows()).location
    assert read_bytes(source.root, location) == bytes(2**25)
    with pytest.raises(Unreadable, match="too large"):
        read_bytes(source.root, location._replace(size=2**28 + 1))
    tracemalloc.start()
    with pytest.raises(Unreadable, match="damaged"):
        read_bytes(source.root, location._replace(size=100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


@pytest.mark.parametrize(
    ("kind", "size"), [(tarfile.XHDTYPE, 2**40), (tarfile.REGTYPE, -512), (tarfile.REGTYPE, 2**70)]
)
def test_a_tar_header_with_an_impossible_size(tmp_path, kind, size):
    member = tarfile.TarInfo("b.jpg")
    member.type, member.size = kind, size
    headers = [one.tobuf(tarfile.GNU_FORMAT) for one in (tarfile.TarInfo("a.jpg"), member)]
    with pytest.raises(InputError, match="damaged"):
        rows_of(write_files(tmp_path, {"a.tar": b"".join(headers) + bytes(2048)}) / "a.tar")


def test_a_zip_that_expands_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("stream.importers.arrays.ALWAYS_UNPACKED", 2**20)
    with pytest.raises(InputError, match="the limit is 200 times"):
        rows_of(write_zip(tmp_path / "a.zip", {f"c/{n}.jpg": bytes(2**19) for n in range(3)}))


def test_links_in_a_tar_are_not_followed(tmp_path):
    write_files(tmp_path, {"other.jpg": "other"})
    with tarfile.open(write_tar(tmp_path / "a.tar", {"a.cls": "1"}), "a") as archive:
        link = tarfile.TarInfo("a.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, "other.jpg"
        archive.addfile(link)
    assert [row.location for row in stream_of(tmp_path / "a.tar")] == ["missing"]


def test_a_folder_of_order_files_with_images_in_a_zip(tmp_path):
    files = {
        f"cglm_{s}.txt": f"1\t{s}.jpg\t0\n2\tx.jpg\t0\n" for s in ("pretrain", "train", "test")
    }
    write_files(tmp_path, files | {"README.txt": "About these files.\n"})
    images = write_zip(tmp_path / "i.zip", {"train.jpg": "T", "test.jpg": "E"}, zipfile.ZIP_BZIP2)
    found = {r.split: r.location for r in rows_of(tmp_path, images) if r.label == "1"}
    assert found == {"pretrain": "missing", "train": b"T", "test": b"E"}


def test_names_are_found_however_their_accents_and_spaces_are_spelled(tmp_path):
    names = ["é猫.jpg", "9.41\u202fAM\uff11.png"]
    files = {unicodedata.normalize("NFD", name): name for name in names}
    write_files(tmp_path, files | {"l.csv": "path,label\n" + "".join(f"{n},1\n" for n in names)})
    for images in (None, write_zip(tmp_path / "i.zip", files)):
        found = stream_of(tmp_path / "l.csv", images=images)
        assert [row.location.decode() for row in found] == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.jpg,1\n../b.jpg,2\n", r"row 1: '../b.jpg' leads outside"),
        ("path,label\na/../../b.jpg,1\n", "leads outside"),
        ("path,label\n/elsewhere/b.jpg,1\n", "leads outside"),
        ("path,label\nC:\\b.jpg,1\n", "leads outside"),
        ("path,label\na.jpg,1\nb.jpg,\n", r"row 1 \(line 3\)"),
        ("path,label\na.jpg,1\nb.jpg,1,2\nc.jpg,1\n", r"row 1 \(line 3\) has 3 fields"),
        ("path,label,time\na.jpg,1,03/04/2020\n", "--time-format day-first for 2020-04-03"),
        ("path,label,split\na.jpg,1,trian\n", "Did you mean 'train'"),
        ("path,x,y\na.jpg,1,2\n", r"--column label=NAME.*path, x, y"),
        ("path,label\na.jpg,1\nb.jpg,2\nTotal,3\n", r"row 2 \(line 4\) is a row of totals"),
        ("".join(f"{n},{n}.jpg,7\n" for n in range(9)), "--column label=NAME"),
        ("a,label\n1,2\n", "--column path=NAME"),
        ("path,label\n", "is empty"),
    ],
)
def test_a_bad_list_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        rows_of(write_files(tmp_path, {"l.csv": text}) / "l.csv")


def test_webdataset(tmp_path):
    long = "d.e/" + "x" * 120
    write_tar(tmp_path / "s-10.tar", {"k.cls": "4\n", "k.png": "K", "gone.cls": "5"})
    write_tar(
        tmp_path / "s-2.tar", {"z.jpg": "Z", "z.cls": "1", f"{long}.JPG": "L", f"{long}.cls": "2"}
    )
    assert [(r.id, r.label, r.location) for r in stream_of(tmp_path)] == [
        ("s-2.tar/z", "1", b"Z"),
        (f"s-2.tar/{long}", "2", b"L"),
        ("s-10.tar/k", "4", b"K"),
        ("s-10.tar/gone", "5", "missing"),
    ]


def test_img2dataset_tars_return_to_the_order_of_their_list(tmp_path):
    for split, keys in (("train", ["007", "002", "005"]), ("test", ["001"])):
        files = {f"{key}.jpg": key for key in keys}
        for key in keys:
            files[f"{key}.json"] = json.dumps(
                {"key": key, "cell": int(key), "user": "u", "t": -int(key)}
            )
        write_tar(tmp_path / split / "00000.tar", files)
    found = rows_of(tmp_path, columns={"label": "cell"})
    assert [(r.split, r.label, r.location, r.group) for r in found] == [
        ("train", "2", b"002", "u"),
        ("train", "5", b"005", "u"),
        ("train", "7", b"007", "u"),
        ("test", "1", b"001", "u"),
    ]
    assert [r.label for r in rows_of(tmp_path, columns={"label": "cell", "time": "t"})] == [*"7521"]
    with pytest.raises(InputError, match=r"sample '001' has no label.*key, cell"):
        rows_of(tmp_path)


@pytest.mark.parametrize("cut", [700, 1024, 1030])
def test_a_cut_tar_is_refused_wherever_it_ends(tmp_path, cut):
    tar = write_tar(tmp_path / "a.tar", {"a.cls": "1" * 300, "a.jpg": "A"})
    tar.write_bytes(tar.read_bytes()[:cut])
    with pytest.raises(InputError, match="cut short"):
        rows_of(tar)


def test_an_archive_that_changes_never_gives_another_image(tmp_path):
    def first_row(path):
        source = open_source(path, None, {})
        return source.root, next(source.rows()).location

    tar = first_row(write_tar(tmp_path / "a.tar", {"a.jpg": "A", "a.cls": "1"}))
    write_tar(tmp_path / "a.tar", {"b.jpg": "B", "b.cls": "1"})
    with pytest.raises(InputError, match="has changed"):
        read_bytes(*tar)
    member = first_row(write_zip(tmp_path / "a.zip", {"c/a.jpg": "A", "d/a.jpg": ""}))
    write_zip(tmp_path / "a.zip", {"c/b.jpg": "B"})
    with pytest.raises(Unreadable, match="damaged"):
        read_bytes(*member)


def test_a_folder_and_its_zip_give_the_same_seeded_shuffle(tmp_path):
    images = {f"set/{c}/{n}.JPG": f"{c}{n}".encode() for c in ("cat", "猫") for n in range(20)}
    images["set/cat/no extension"] = encoded(picture(0))
    files = images | {"set/cat/notes.txt": "x", "set/cat/._1.jpg": "x", "__MACOSX/a/1.jpg": "x"}
    found = stream_of(write_files(tmp_path / "f", files))
    assert found == stream_of(write_zip(tmp_path / "f.zip", files))
    assert {row.id: row.location for row in found} == images
    assert all(row.id.startswith(f"set/{row.label}/") for row in found)
    assert {row.label for row in found[:10]} == {"cat", "猫"}
    other = stream_of(tmp_path / "f", seed=1)
    assert other != found
    assert sorted(other) == sorted(found)
    assert stream_of(tmp_path / "f.zip/set") == stream_of(tmp_path / "f/set")


def test_split_folders_and_links(tmp_path):
    write_files(tmp_path, {f"{s}/{c}/1.jpg": "x" for s in ("train", "val") for c in "ab"})
    (tmp_path / "train/a/up").symlink_to(tmp_path)
    found = sorted((row.split, row.label) for row in rows_of(tmp_path))
    assert found == [("test", "a"), ("test", "b"), ("train", "a"), ("train", "b")]
    assert [r.split for r in rows_of(tmp_path, shares=(0.5, None))].count("pretrain") == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1.jpg": "x"}, "not in a folder for each class"),
        ({"train/1.jpg": "x", "test/1.jpg": "x"}, "not in a folder for each class"),
        ({"a/notes.md": "x"}, "not a source of labelled images"),
        ({"../a/1.jpg": "x"}, "leads outside"),
    ],
)
def test_a_zip_without_classes_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        rows_of(write_zip(tmp_path / "a.zip", files))


def test_options_that_a_source_cannot_use_are_refused(tmp_path):
    archive = write_zip(tmp_path / "a.zip", {"cat/1.jpg": "x", "dog/1.jpg": "x"})
    with pytest.raises(InputError, match="Leave out --images"):
        rows_of(archive, images=tmp_path)
    with pytest.raises(InputError, match="Leave out --column"):
        rows_of(archive, columns={"label": "x"})


def test_shares_make_splits_that_keep_the_order(tmp_path):
    path = (
        write_files(tmp_path, {"l.csv": "".join(f"{n}.jpg,{n}\n" for n in range(1000))}) / "l.csv"
    )

    def splits(**options):
        rows = rows_of(path, **options)
        return {
            s: [int(r.label) for r in rows if r.split == s] for s in ("pretrain", "train", "test")
        }

    usual = splits()
    assert usual["pretrain"] == list(range(200))
    assert len(usual["test"]) == 100
    assert 35 < sum(n < 600 for n in usual["test"]) < 65
    assert usual["train"] == [n for n in range(200, 1000) if n not in usual["test"]]
    assert usual["test"] == sorted(usual["test"]) != splits(seed=1)["test"]
    assert [len(rows) for rows in splits(shares=(0.05, 0.01)).values()] == [50, 940, 10]
    assert splits(shuffle=True)["pretrain"] != usual["pretrain"]
    assert [len(rows) for rows in splits(shares=(None, 1)).values()] == [0, 0, 1000]
    assert [len(rows) for rows in splits(shares=(0.2, 1)).values()] == [200, 0, 800]
    with pytest.raises(InputError, match="No rows are left"):
        splits(shares=(0.6, 0.4))


@pytest.mark.slow
def test_omniglot(real_data):
    path = real_data / "omniglot/omniglot_full.zip/images_evaluation"
    with pytest.raises(InputError, match=r"--layout '\{label\}/\{label\}' gives 659 classes"):
        open_source(path, None, {})
    source = open_source(path, None, {}, layout="{label}/{label}")
    rows = list(source.rows())
    assert (len(rows), len({row.label for row in rows})) == (13_180, 659)
    with zipfile.ZipFile(source.root) as archive:
        for row in rows[::500]:
            wanted = archive.read(f"images_evaluation/{row.id}")
            assert read_bytes(source.root, row.location) == wanted


def test_a_workbook_lists_images(tmp_path):
    listed = {"path": ["a.png", "b.png"], "label": ["café", "007"]}
    pandas.DataFrame(listed).to_excel(tmp_path / "list.xlsx", index=False)
    rows = open_source(tmp_path / "list.xlsx", None, {}).rows()
    assert [(row.id, row.label) for row in rows] == [("a.png", "café"), ("b.png", "007")]
