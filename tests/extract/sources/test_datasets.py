"""Map-style PyTorch data sets give the store that the same images give as files."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from stream import open_store
from tests.extract.pictures import WHOLE, contents, picture

OWN = """
import numpy as np
import torch
from PIL import Image
from torchvision import transforms

class Set:
    def __init__(self, change=lambda image: image, rows=range(12)):
        self.change, self.rows = change, rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        n = self.rows[at]
        return self.change(Image.open(f"{n}.png")), torch.tensor(n % 3), f"user{n // 6}"

arrays, tensors = lambda: Set(np.array), lambda: Set(transforms.ToTensor())
bytes_first = lambda: Set(transforms.PILToTensor())
by_split = lambda: {"Train": Set(rows=range(8)), "val": Set(rows=range(8, 12))}
normalised = lambda: Set(lambda image: transforms.ToTensor()(image) * 4 - 2)
random = lambda: Set(transforms.RandomCrop(16))
paths, broken = lambda: Set(lambda image: image.filename), lambda: Set(lambda image: 1 / 0)
streamed, misnamed = lambda: iter([]), lambda: {"trian": Set()}
unlabelled, empty = lambda: [Image.open("0.png")], lambda: []
one_hot = lambda: [(Image.open("0.png"), np.eye(3)[0])]
"""


@pytest.fixture
def own(command):
    for n in range(12):
        picture(n).save(f"{n}.png")
    Path("own.py").write_text(OWN)
    rows = "".join(f"{n}.png,{n % 3},user{n // 6}\n" for n in range(12))
    Path("l.csv").write_text("path,label,group\n" + rows)


def assert_same_but_for_ids(ours, theirs):
    ours, theirs = contents(ours), contents(theirs)
    assert ours.keys() == theirs.keys()
    for key in (key for key in ours if key[1] != "ids"):
        assert ours[key].tolist() == theirs[key].tolist(), key


@pytest.mark.parametrize("name", ["Set", "arrays", "tensors", "bytes_first"])
def test_every_usual_form_of_an_image(extract, own, name):
    extract("l.csv", "files", *WHOLE)
    extract(f"own.py:{name}", "s", *WHOLE)
    assert_same_but_for_ids("s", "files")


def test_splits_and_parts(extract, own):
    job = "own.py:by_split", "s", "--projector=none", "--shard-rows=3"
    for step in ("--prepare", "--part=2/2", "--part=1/2", "--finish"):
        extract(*job, step)
    store = open_store("s")
    assert store["train"].column("ids").tolist() == [f"train/{n}" for n in range(8)]
    assert store["test"].column("labels").tolist() == [2, 0, 1, 2]


def test_an_item_that_changes_during_the_job_never_gets_anothers_label(extract, own):
    Path("own.py").write_text(OWN + "long = lambda: Set(rows=[0] * 19 + [1] + [0] * 20)")
    extract("own.py:long", "s", *WHOLE, "--prepare")
    picture(99).save("1.png")  # It is not among the items that go into the fingerprint.
    assert "the same image as item 19" in extract.error("own.py:long", "s", *WHOLE)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("normalised", "Leave out the transform"),
        ("random", "Leave out any random transform"),
        ("paths", "starts with a str that is no image"),
        ("broken", "ZeroDivisionError"),
        ("streamed", "Return a data set with __len__"),
        ("misnamed", "Did you mean 'train'"),
        ("unlabelled", "must be (image, label)"),
        ("one_hot", "for its label. Give one value"),
        ("empty", "lists no images"),
        ("set", "Did you mean 'Set'"),
    ],
)
def test_a_wrong_data_set_gets_one_message(extract, own, name, message):
    assert message in extract.error(f"own.py:{name}", "s", *WHOLE)
    assert not Path("s/manifest.json").exists()


def test_torchvisions_sets_by_name(extract):
    images = np.stack([np.array(picture(n, (28, 28)).convert("L")) for n in range(10)])
    labels, raw = np.arange(10, dtype=np.uint8) % 4, Path("root/MNIST/raw")
    raw.mkdir(parents=True)
    job = "torchvision:MNIST", "s", "--projector=none"
    assert "Name that with --images" in extract.error(*job)
    assert "download=True" in extract.error(*job, "--images=root")
    assert "Did you mean 'MNIST'" in extract.error("torchvision:mnist", "s", "--images=root")
    for name, rows in (("train", slice(7)), ("t10k", slice(7, 10))):
        for kind, values in (("images", images[rows]), ("labels", labels[rows])):
            header = struct.pack(f">{1 + values.ndim}i", 2048 + values.ndim, *values.shape)
            (raw / f"{name}-{kind}-idx{values.ndim}-ubyte").write_bytes(header + values.tobytes())
    extract(*job, "--images=root")
    for n, image in enumerate(images):
        Image.fromarray(image).save(f"{n}.png")
    rows = (f"{n}.png,{labels[n]},{'train' if n < 7 else 'test'}\n" for n in range(10))
    Path("l.csv").write_text("path,label,split\n" + "".join(rows))
    extract("l.csv", "files", "--projector=none")
    assert_same_but_for_ids("s", "files")
