"""Folders give the labels only where they can be read in one way, or where --layout says how."""

import json
import logging
import random
import re
import shlex

import pytest

from stream import InputError, open_store
from tests.extract.pictures import encoded, picture
from tests.extract.sources.files import rows_of, stream_of, write_files, write_tar, write_zip

CLASSES = [["cat", "dog", "eel"], ["0", "1", "2"], ["n01", "n02", "n 03"]]
FOLDERS = {"{split}": ["train", "test"], "{group}": ["art", "photo"], "images": ["images"]}
NOTES = {"README.md": "See 1.jpg.", "LICENSE": "Free.", "classes.txt": "cat\ndog\neel\n"}


def described(draw, rows):
    """Files that give these rows' labels and splits, in one of the ways that sets do."""

    def table(chosen, *columns, header="", separator=","):
        return header + "".join(separator.join(row[c] for c in columns) + "\n" for row in chosen)

    def beside(ending, text):
        return {row[0].replace(".jpg", ending): text(row) for row in rows}

    splits = {split: [r for r in rows if r[2] == split] for split in sorted({r[2] for r in rows})}
    bare = [(path.rpartition("/")[2], *rest) for path, *rest in rows]
    stems = [(path.removesuffix(".jpg"), *rest) for path, *rest in bare]
    home = draw.choice(["", "meta/"])
    ways = [
        {f"{home}labels.csv": table(rows, 0, 1, 2, header="file,class,split\n")},
        {f"{home}all.txt": table(rows, 0, 1, 2, separator="\t")},
        {f"{home}{s}.txt": table(own, 0, 1, separator="\t") for s, own in splits.items()},
        {f"{home}{s}_list.csv": table(own, 0, 1, header="a,label\n") for s, own in splits.items()},
        {f"{home}labels.csv": table(stems, 0, 1, 2, header="id,breed,split\n")},
        {f"{home}notes.json": json.dumps({"images": [list(row) for row in bare]})},
        {f"{home}imagelabels.mat": b"MATLAB 5.0"},
        beside(".json", lambda row: json.dumps({"label": row[1], "split": row[2]})),
        beside(".xml", lambda row: f"<name>{row[1]}</name>"),
        beside(".txt", lambda row: row[1]),
    ]
    return draw.choice(ways)


def random_tree(seed):
    """The files, each image's path, label and split, and the layout if the folders are true."""
    draw = random.Random(seed)
    classes, parts = draw.choice(CLASSES), draw.sample(list(FOLDERS), draw.randint(0, 3))
    parts.insert(draw.randint(0, len(parts)), "{label}")
    truthful, rows = draw.random() < 0.5, []
    for n in range(36):
        names = {"{label}": classes[n % 3], "images": "images"}
        names |= {"{split}": FOLDERS["{split}"][n // 3 % 2], "{group}": FOLDERS["{group}"][n // 18]}
        path = "/".join(names[part] for part in parts) + f"/im{n}.jpg"
        if truthful:
            rows.append(
                (path, names["{label}"], names["{split}"] if "{split}" in parts else "train")
            )
        else:  # The folders mislead, and other files say what is so.
            rows.append((path, draw.choice(classes), "test" if n % 5 == 0 else "train"))
    files = {row[0]: row[0] for row in rows} | dict(draw.sample(list(NOTES.items()), 2))
    return (
        (files, rows, "/".join(parts)) if truthful else (files | described(draw, rows), rows, None)
    )


def read(path, rows, **options):
    shares = 0, None if any(row[2] == "test" for row in rows) else 0
    found = rows_of(path, shares=shares, **options)
    return sorted((row.location.decode(), row.label, row.split) for row in found)


def test_a_random_tree_gives_what_was_planted_or_is_refused(tmp_path):
    outcomes = []
    for seed in range(240):
        files, rows, layout = random_tree(seed)
        write = write_zip if seed % 4 == 0 else write_files
        path = write(tmp_path / (f"{seed}.zip" if write is write_zip else str(seed)), files)
        try:
            found, refusal = read(path, rows), ""
        except InputError as error:
            found, refusal = None, str(error)
        assert refusal or found == sorted(rows), seed
        assert not refusal or re.search("--layout|--column|[Uu]npack", refusal), seed
        if layout:
            assert read(path, rows, layout=layout) == sorted(rows), seed
            assert bool(refusal) == ("{group}" in layout), seed
            assert not refusal or shlex.quote(layout) in refusal, seed
        outcomes.append((bool(layout), bool(refusal)))
    assert min(map(outcomes.count, set(outcomes))) > 20
    assert len(set(outcomes)) == 4


TREE = {
    f"{year}/{place}/{kind}/{n}.jpg": "x"
    for year in ("10", "9")
    for place in ("here", "there")
    for kind in "ab"
    for n in range(2)
}


@pytest.mark.parametrize("write", [write_files, write_zip, write_tar])
@pytest.mark.parametrize(
    ("layout", "plain"),
    [
        ("{time}/{group}/{label}", lambda year, place, kind: (kind, float(year), place)),
        ("*/{label}/{label}", lambda year, place, kind: (f"{place}/{kind}", None, None)),
        ("{group}/{label}/{group}/", lambda year, place, kind: (place, None, f"{year}/{kind}")),
        ("*/here/{label}", lambda year, place, kind: place == "here" and (kind, None, None)),
    ],
)
def test_a_layout_names_each_folder(tmp_path, write, layout, plain):
    path = write(tmp_path / f"set.{write.__name__.removeprefix('write_')}", TREE)
    found = stream_of(path, layout=layout)
    wanted = {name: own for name in TREE if (own := plain(*name.split("/")[:3]))}
    assert {row.id: (row.label, row.time, row.group) for row in found} == wanted
    assert "{time}" not in layout or [row.time for row in found] == [9] * 8 + [10] * 8


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("*/*/{lable}", "Did you mean '{label}'"),
        ("*/*/{group}", "has no {label}"),
        ("*/*/x{label}", "is no field"),
        ("*//{label}", "is no field"),
        (
            "{label}",
            r"(?s)No image .* fits.*--layout '\{group\}/\{group\}/\{label\}' gives 2 classes",
        ),
        ("{split}/*/{label}", "No image"),
        ("*/{time}/{label}", "here"),
    ],
)
def test_a_wrong_layout_is_refused(tmp_path, layout, message):
    with pytest.raises(InputError, match=message):
        rows_of(write_files(tmp_path, TREE), layout=layout)


def test_a_layout_is_only_for_folders(tmp_path):
    with pytest.raises(InputError, match="Leave out --layout"):
        rows_of(write_files(tmp_path, {"l.csv": "1.jpg,a\n"}) / "l.csv", layout="{label}")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a/1.jpg", "b/1.jpg", "b/c/1.jpg"], "different depths"),
        (["train/1.jpg", "test/1.jpg", "extra/1.jpg"], "may be splits or classes"),
        (["train/a/1.jpg", "train/b/1.jpg", "test/images/1.jpg"], r"--layout 'train/\{label\}'"),
        (["images/1.jpg", "images/2.jpg"], "not in a folder for each class"),
    ],
)
def test_folders_with_several_readings_are_refused(tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        rows_of(write_files(tmp_path, dict.fromkeys(names, "x")))


def test_a_table_beside_class_folders_may_hold_something_else_than_labels(tmp_path):
    files = {"a/1.jpg": "x", "b/2.jpg": "x", "sizes.csv": "file,width\na/1.jpg,7\nb/2.jpg,8\n"}
    with pytest.raises(InputError, match=r"(?s)--column label=NAME.*--layout '\{label\}'"):
        rows_of(write_files(tmp_path, files))
    assert {r.label for r in stream_of(tmp_path, columns={"label": "width"})} == {"7", "8"}
    assert {r.label for r in stream_of(tmp_path, layout="{label}")} == {"a", "b"}


@pytest.mark.parametrize(
    ("source", "layout", "images", "others"),
    [
        ("", "in/{label}", "'loose.jpg'; 'out/c/3.jpg' and 1 more", "'l.csv'"),
        ("", None, "'in/b/2.jpg'; 'loose.jpg'; 'out/c/3.jpg' and 1 more", None),
    ],
)
def test_whatever_is_passed_over_is_named(tmp_path, caplog, source, layout, images, others):
    names = "in/a/1.jpg", "in/b/2.jpg", "out/c/3.jpg", "out/c/4.jpg", "loose.jpg"
    write_files(tmp_path, dict.fromkeys(names, "x") | {"l.csv": "path,label\nin/a/1.jpg,a\n"})
    with caplog.at_level(logging.INFO, "replay_stream"):
        stream_of(tmp_path / source, layout=layout)
    said = [text.partition(": ")[2][:-1] for text in caplog.messages if text.startswith("Passed")]
    assert said == list(filter(None, [images, others]))


def test_another_layout_is_another_job(extract, tmp_path):
    write_files(tmp_path / "set", dict.fromkeys(TREE, encoded(picture(0))))
    job = "set", "s", "--projector=none"
    extract(*job, "--layout=*/{group}/{label}")
    assert set(open_store("s")["train"].column("groups")) == {"here", "there"}
    assert "was made with --layout" in extract.error(*job, "--layout=*/{label}/{group}")
