"""The field's sets need no flag. Each is planted here in small, with the rows that it must give."""

import csv
import json
from collections import Counter

import pytest

from evaluators import replay
from evaluators.identity.cli import main as score_main
from stream import InputError, open_store
from tests.conftest import Command
from tests.extract.sources.files import (
    rows_of,
    write_files,
    write_order_files,
    write_zip,
)


def lines(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def tiny_imagenet():
    rows = [(f"train/{c}/images/{c}_{n}.JPEG", c, "train", None) for c in "ab" for n in range(3)]
    rows += [(f"val/images/val_{n}.JPEG", "ba"[n % 2], "test", None) for n in range(4)]
    marks = [(path.rpartition("/")[2], label, 0, 0, 9, 9) for path, label, *_ in rows[6:]]
    others = {"val/val_annotations.txt": lines(marks), "test/images/test_0.JPEG": "unlabelled"}
    return rows, others | {"train/a/a_boxes.txt": "a_0.JPEG\t0\t0\t9\t9\n", "wnids.txt": "a\nb\n"}


def cub():
    classes = ["001.Tern", "002.Wren"]
    paths = [f"{classes[n // 4]}/{n}.jpg" for n in range(8)]
    marks = [1, 0, 0, 1, 0, 1, 1, 1]
    rows = [
        (f"images/{path}", classes[n // 4], "train" if marks[n] else "test", None)
        for n, path in enumerate(paths)
    ]
    return rows, {
        "images.txt": lines(enumerate(paths, 1)),
        "classes.txt": lines(enumerate(classes, 1)),
        "image_class_labels.txt": lines((n + 1, n // 4 + 1) for n in range(8)),
        "train_test_split.txt": lines(reversed(list(enumerate(marks, 1)))),
    }


def core50():
    splits = {1: "train", 2: "train", 3: "test", 7: "test", 10: "test", 11: "train"}
    return [
        (f"s{s}/o{o}/C_{s:02}_{o:02}_{frame:03}.png", f"o{o}", split, f"s{s}")
        for s, split in splits.items()
        for o in (2, 10)
        for frame in range(3)
    ], {}


def clear():
    return [
        (f"{split}/labeled_images/{bucket}/{c}/{bucket}{c}.jpg", c, split, str(bucket))
        for split in ("train", "test")
        for bucket in (1, 2, 10)
        for c in ("bus", "hat")
    ], {f"{split}/labeled_metadata.json": "{}" for split in ("train", "test")}


def domainnet():
    rows = [
        (f"{domain}/{c}/{n}.jpg", str(label), "train" if n else "test", domain)
        for domain in ("clipart", "real")
        for label, c in enumerate(("axe", "bee"))
        for n in range(3)
    ]
    return rows, {
        f"{domain}_{split}.txt": lines(row[:2] for row in rows if row[2:] == (split, domain))
        for *_, split, domain in rows
    }


def image_folder(ending):
    rows = [
        (f"{split}/images/{n}.jpg", "xy"[n % 2], split, None)
        for split in ("train", "test")
        for n in (2, 0, 1)
    ]
    records = [{"file_name": path[6:], "label": label} for path, label, *_ in rows[:3]]
    text = "file_name,label\n" + "".join(f"{r['file_name']},{r['label']}\n" for r in records)
    text = text if ending == "csv" else "\n".join(map(json.dumps, records))
    return rows, {f"{split}/metadata.{ending}": text for split in ("train", "test")}


def img2dataset():
    keys = [f"{shard:05}{n:04}" for shard in (0, 1) for n in range(3)]
    rows = [(f"{key[:5]}/{key}.jpg", "xy"[int(key) % 2], "train", None) for key in keys]
    sides = {
        path.replace(".jpg", ".json"): json.dumps({"key": key, "label": label})
        for key, (path, label, *_) in zip(keys, rows, strict=True)
    }
    return rows, sides | {"00000_stats.json": '{"count": 3}'}


def persons(folders, name):
    return [
        (f"{folder}/{name.format(person, camera)}", str(person), split, str(camera))
        for folder, split in zip(folders, ("train", "query", "gallery"), strict=True)
        for person in (1, 12)
        for camera in (2, 11)
    ], {}


SETS = {  # The rows and the other files; whether the order is the set's own; whether a zip serves.
    "Tiny-ImageNet": (tiny_imagenet(), False, True),
    "CUB": (cub(), False, True),
    "CORe50": (core50(), True, True),
    "CLEAR": (clear(), False, True),
    "DomainNet": (domainnet(), False, False),
    "metadata.csv": (image_folder("csv"), True, False),
    "metadata.jsonl": (image_folder("jsonl"), True, False),
    "img2dataset": (img2dataset(), True, True),
    "VeRi": (
        persons(("image_train", "image_query", "image_test"), "{:04}_c{:03}_00003005_0.jpg"),
        *(True, True),
    ),
    "LTCC": (persons(("train", "query", "test"), "{:03}_1_c{}_000100.png"), False, True),
}


def planted(rows, others, within=""):
    """Each image holds its own name."""
    files = {row[0]: row[0] for row in rows} | others
    return {within + name: content for name, content in files.items()}


def facts(path, **options):
    found = rows_of(path, shares=(0, 0 if "img2dataset" in path.name else None), **options)
    return [(row.location.decode(), row.label, row.split, row.group) for row in found]


@pytest.mark.parametrize("within", ["", "download/set/"])
@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", SETS)
def test_a_set_keeps_its_classes_splits_groups_and_order(tmp_path, name, zipped, within):
    (rows, others), ordered, in_a_zip = SETS[name]
    files = planted(rows, others, within)
    path = tmp_path / name
    path = write_zip(path.with_suffix(".zip"), files) if zipped else write_files(path, files)
    if zipped and not in_a_zip:
        with pytest.raises(InputError, match=r"[Uu]npack"):
            facts(path)
        return
    found = facts(path)
    assert sorted(found) == sorted(rows)
    for split in {row[2] for row in rows} if ordered else ():
        assert [r for r in found if r[2] == split] == [r for r in rows if r[2] == split]


def test_clears_buckets_come_in_number_order_and_are_shuffled_within(tmp_path):
    rows, others = clear()
    rows += [(f"train/labeled_images/2/{c}/{n}.jpg", c) for c in ("bus", "hat") for n in range(9)]
    stream = [
        r for r in rows_of(write_files(tmp_path, planted(rows, others))) if r.split == "train"
    ]
    assert [row.time for row in stream] == [1] * 2 + [2] * 20 + [10] * 2
    assert {row.label for row in stream[2:10]} == {"bus", "hat"}


def test_a_run_of_core50_follows_its_batches(tmp_path):
    rows, _ = core50()
    images = write_files(tmp_path / "images", planted(rows, {}))
    batches = {f"train_batch_{n:02}": s for n, s in enumerate(["s11", "s1", "s2"])} | {"test": "s3"}
    run = {
        f"{name}_filelist.txt": lines((r[0], int(r[1][1:]) - 1) for r in rows if r[3] == session)
        for name, session in batches.items()
    }
    found = facts(write_files(tmp_path / "run0", run), images=images)
    assert [row[3] for row in found[::6]] == list(batches.values())
    assert Counter(row[1:3] for row in found) == {
        (label, split): n for label in "19" for split, n in (("train", 9), ("test", 3))
    }


def test_domainnet_need_not_be_unpacked(tmp_path):
    rows, lists = domainnet()
    for domain in ("clipart", "real"):
        write_zip(tmp_path / f"{domain}.zip", planted([r for r in rows if r[3] == domain], {}))
    assert sorted(facts(write_files(tmp_path, lists))) == sorted(rows)


def test_one_of_two_streams_must_be_named(tmp_path):
    orders = {"class_inc": [0, 2, 1, 3], "data_inc": [3, 2, 1, 0], "test": [4]}
    for name, order in orders.items():
        write_order_files(tmp_path, name, [f"{n}.jpg" for n in order], [n % 2 for n in order])
    write_files(tmp_path / "data", {f"{n}.jpg": str(n) for n in range(5)})
    with pytest.raises(InputError, match=r":class_inc or .*:data_inc"):
        rows_of(tmp_path)
    for name in ("class_inc", "data_inc"):
        found = rows_of(tmp_path.with_name(f"{tmp_path.name}:{name}"))
        assert [int(row.location) for row in found] == [*orders[name], 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_test_split.txt": "1 1\n"}, "row 1 has no class or no split"),
        ({"classes.txt": "1\n"}, r"classes.txt, line 1 is not as the set ships"),
        ({"images.txt": "1 ../../x.jpg\n"}, "leads outside"),
    ],
)
def test_a_sets_damaged_list_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        rows_of(write_files(tmp_path, planted(*cub()) | change))


def test_a_set_with_other_images_beside_it_is_refused(tmp_path):
    files = planted(*cub(), "birds/") | {"mine/cat/1.jpg": "x"}
    with pytest.raises(InputError, match="holds CUB-200 in birds/, and more beside it"):
        rows_of(write_files(tmp_path, files))


def test_a_list_with_markets_names_keeps_the_cameras(tmp_path):
    rows, _ = persons(("train", "query", "gallery"), "{:04}_c{}s1_001051_00.jpg")
    text = "path,label\n" + "".join(f"{path},{label}\n" for path, label, *_ in rows)
    found = facts(write_files(tmp_path, planted(rows, {"all.csv": text})) / "all.csv")
    assert sorted(found) == sorted(rows)


@pytest.fixture
def extracted(command, shared_cases):
    cases = shared_cases / "sets"
    usual = f"--backbone={cases}/colour.py:backbone", "--size=8", "--projector=none"

    def run(source, *options):
        command(cases / source, "s", *usual, *options)
        return open_store("s")

    run.error = lambda source: command.error(cases / source, "s", *usual)
    return run


@pytest.mark.parametrize(
    ("source", "sizes", "classes", "groups"),
    [
        ("tiny-imagenet/tiny-imagenet-200", {"test": 9}, 3, 0),
        ("domainnet/set", {"train": 36, "test": 18}, 3, 3),
        ("cub/CUB_200_2011", {"train": 15, "test": 15}, 3, 0),
        ("hf-imagefolder-csv/set", {}, 3, 0),
        ("img2dataset-files/out", {}, 3, 0),
        ("imagenet2k/ImageNet2K:class_inc", {"train": 16}, None, 0),
        ("imagenet2k/ImageNet2K:data_inc", {"train": 16}, None, 0),
        ("veri/VeRi", {"train": 6, "query": 3, "gallery": 9}, None, None),
    ],
)
def test_the_sample_sets(extracted, source, sizes, classes, groups):
    store = extracted(source)
    assert {name: len(store[name]) for name in sizes} == sizes
    if groups is not None:
        assert len(set(store["train"].column("groups")) if groups else ()) == groups
        assert ("groups" in store["train"].columns) == bool(groups)
    if classes:  # A class is a colour, so rows with their own labels are told apart without fail.
        run = replay(store, "ncm")
        assert (len(run.classes), run.results[0].IR["all"]) == (classes, 1)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("core50/core50_128x128", []),
        ("clear/clear10", []),
        (
            "domain-folders/set",
            ["--layout={group}/{label}", "--pretrain-share=0", "--test-share=0"],
        ),
    ],
)
def test_the_sample_sets_with_a_list_of_their_rows(extracted, shared_cases, source, options):
    store = extracted(source, *options)
    with (shared_cases / "sets" / source).with_name("right.csv").open() as file:
        right = [(r["path"], r["label"], r["group"], r["split"]) for r in csv.DictReader(file)]
    found = [
        (*map(str, row), name)
        for name, split in store.splits.items()
        for row in zip(*map(split.column, ("ids", "labels", "groups")), strict=True)
    ]
    assert sorted(row[: 3 if options else 4] for row in found) == sorted(
        row[: 3 if options else 4] for row in right
    )


def test_the_sample_sets_that_are_refused(extracted):
    assert "--layout '{group}/{label}' gives 3 classes" in extracted.error("domain-folders/set")
    assert "ImageNet2K:class_inc or" in extracted.error("imagenet2k/ImageNet2K")


def test_the_sample_sets_in_which_test_is_the_gallery(extracted, feature_store, shared_cases):
    extracted("ltcc/LTCC_ReID")
    for split in ("query", "test"):
        table = shared_cases / f"sets/query-and-test/{split}.csv"
        feature_store("import", "tables", f"--split={split}", f"--features={table}")
    for store, wanted in (("s", ["33.33", "66.67"]), ("tables", ["0.00", "50.00"])):
        said = Command(score_main)("retrieval", store).stdout.split()
        assert [word for word in said if word in wanted][:2] == wanted
