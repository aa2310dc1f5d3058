"""Features and labels in two files, with ids in both."""

from pathlib import Path

import numpy as np
import pytest

from stream import open_store

ROWS = "7,0.5,1\n8,1.5,2\n9,2.5,3\n"
SHUFFLED = "9,emu,30\n7,cat,10\n8,dog,20\n"
COMMAND = "import", "s", "--features=x.csv", "--labels=y.csv"


def write(features, labels):
    Path("x.csv").write_text(features)
    Path("y.csv").write_text(labels)


def assert_matched():
    train = open_store("s")["train"]
    assert train.features[:].tolist() == [[0.5, 1], [1.5, 2], [2.5, 3]]
    assert train.column("labels").tolist() == ["cat", "dog", "emu"]
    assert train.column("times").tolist() == [10, 20, 30]


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("id", "ID", []),
        ("image_id", "image_id", []),
        ("path", "filename", []),
        ("id", "image", ["--ids=y.csv:image"]),
        ("photo", "photo", ["--ids=photo"]),
    ],
)
@pytest.mark.parametrize("more", ["", "3,fox,5\n"])
def test_rows_are_matched_by_id(feature_store, ours, theirs, options, more):
    write(f"{ours},a,b\n{ROWS}", f"{theirs},label,time\n{more}{SHUFFLED}")
    feature_store(*COMMAND, "--times=y.csv", *options)
    assert_matched()


def test_ids_in_a_third_file_and_files_cut_differently(feature_store):
    np.save("x.npy", [[0.5, 1], [1.5, 2], [2.5, 3]])
    np.save("ids.npy", np.array([b"7", b"8", b"9"]))
    np.savez("y1.npz", id=[9.0], label=["emu"], time=[30])
    np.savez("y2.npz", id=[7, 8], label=["cat", "dog"], time=[10, 20])
    options = "--features=x.npy", "--ids=ids.npy", "--labels=y*.npz", "--times=y*.npz"
    feature_store("import", "s", *options)
    assert_matched()


def test_two_tables_from_pandas_keep_their_columns_named_0(feature_store):
    write(f",0,1\n{ROWS}", ",0\n7,cat\n8,dog\n9,emu\n")
    np.save("t.npy", [10, 20, 30])
    feature_store(*COMMAND, "--times=t.npy")
    assert_matched()


def test_paths_match_names_that_lack_their_folder_and_ending(feature_store):
    rows = "".join(f"train/00{row[0]}.jpg{row[1:]}\n" for row in ROWS.split())
    write(f"path,a,b\n{rows}", f"id,label,time\n{SHUFFLED}")
    feature_store(*COMMAND, "--times=y.csv")
    assert_matched()
    write("path,a,b\n" + rows.replace("train/008", "test/007"), f"id,label,time\n{SHUFFLED}")
    assert "such as their folders" in feature_store.error(*COMMAND, "--replace")


def test_ids_of_two_kinds_leave_the_rows_in_their_order(feature_store):
    write(f"id,a,b\n{ROWS}", "path,label,time\nc.jpg,cat,10\nb.jpg,dog,20\na.jpg,emu,30\n")
    assert "paired by position" in feature_store(*COMMAND, "--times=y.csv").stderr
    assert_matched()


@pytest.mark.parametrize(
    ("name", "labels", "message"),
    [
        ("id", SHUFFLED.replace("8,", "6,"), "Row 1 of x.csv has the id '8', but y.csv has none"),
        ("id", SHUFFLED + "7,fox,5\n", "'7', but y.csv has it more than once"),
        ("id", "a,cat,1\nb,dog,2\nc,emu,3\n", "has none such"),
        ("", SHUFFLED, "the same index in different orders"),
    ],
)
def test_rows_that_cannot_be_matched_are_refused(feature_store, name, labels, message):
    write(f"{name},a,b\n{ROWS}", f"{name},label,time\n{labels}")
    assert message in feature_store.error(*COMMAND)
    assert not Path("s").exists()
