"""What the stored features are: real backbones against timm's pipeline, and the projector."""

import csv
import hashlib
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import timm
import torch
from PIL import Image
from torchvision import transforms

from stream import open_store, synthesise
from tests.extract.pictures import (
    SMALL,
    WHOLE,
    assert_same,
    contents,
    cosines,
    encoded,
    origin,
    picture,
    plain_features,
    timms_steps,
    write_pictures,
)
from tests.extract.sources.files import write_order_files, write_tar, write_zip
from tests.gpu import ON_A_GPU

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("backbone", "options"),
    [
        ("resnet50.a1_in1k", ["--device=cpu"]),
        pytest.param("resnet50.a1_in1k", ["--device=cuda"], marks=ON_A_GPU),
        pytest.param("resnet18.a1_in1k", ["--device=cuda", "--batch=2"], marks=ON_A_GPU),
    ],
)
def test_real_backbones_agree_with_timms_own_pipeline(command, backbone, options):
    for n, size in enumerate([(640, 480), (375, 500), (105, 105), (1024, 333), (224, 224)]):
        Path(f"photos/{n % 2}").mkdir(parents=True, exist_ok=True)
        grain = np.random.default_rng(n).normal(0, 12, (size[1], size[0], 1))
        pixels = (np.asarray(picture(n, size)) + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(f"photos/{n % 2}/{n}.jpg")
    command("photos", "s", "--backbone", backbone, *WHOLE, *options)
    train = open_store("s")["train"]
    images = [Image.open(f"photos/{name}") for name in train.column("ids")]
    wanted = plain_features(images, backbone, timms_steps(backbone))
    assert cosines(train.features, wanted).min() >= 0.999
    np.testing.assert_allclose(train.column("norms"), np.linalg.norm(wanted, axis=1), rtol=0.03)


def test_real_images_through_a_projector_to_a_score(command, replay_stream, real_data):
    alphabet = real_data / "omniglot/omniglot_full.zip/images_background/Greek"
    result = command(alphabet, "s", "--backbone=resnet18.a1_in1k", "--size=64", "--epochs=30")
    assert "has no order" in result.stderr
    assert "held-out accuracy" in result.stderr
    assert result.stdout == "s: 256-d rows, 96 in 'pretrain', 336 in 'train', 48 in 'test'.\n"
    replay_stream("s", "--head=knn:k=1", "--out=run")
    scores = json.loads(Path("run/summary.json").read_text())["results"][0]
    assert min(scores["a_T"], scores["IR"]["all"]) > 0.4  # Chance is 1/24.


def test_features_are_the_projectors_first_layer_on_the_backbone(extract, listing, small_weights):
    extract("list.csv", "s")
    projector = safetensors.numpy.load_file("s/projector.safetensors")
    for split in open_store("s").splits.values():
        ids = split.column("ids")
        raw = plain_features(map(Image.open, ids), SMALL, timms_steps(SMALL, 32), small_weights)
        wanted = raw @ projector["weight"].T + projector["bias"]
        norms = np.linalg.norm(wanted, axis=1)
        np.testing.assert_allclose(split.features, wanted / norms[:, None], atol=3e-3)
        np.testing.assert_allclose(split.column("norms"), norms, rtol=3e-3)
        assert split.column("labels").tolist() == [dict(listing)[name] for name in ids]
    made = origin("s")
    digest = hashlib.sha256(Path("s/projector.safetensors").read_bytes()).hexdigest()
    assert made["projector"]["sha256"] == digest
    assert made["projector"]["backbone"] == made["backbone"]


def test_cropping_and_normalising_can_be_switched_off(extract, listing, small_weights):
    extract(
        "list.csv", "s", *WHOLE, "--no-crop", "--size=48x24", "--no-normalise", "--dtype=float32"
    )
    images = [Image.open(path) for path, _ in listing]
    wanted = plain_features(images, SMALL, [transforms.Resize((48, 24))], small_weights)
    np.testing.assert_allclose(open_store("s")["train"].features, wanted, rtol=1e-3, atol=1e-5)
    extract("list.csv", "other", *WHOLE)
    assert origin("s")["preprocessing_sha256"] != origin("other")["preprocessing_sha256"]
    assert origin("s")["backbone"]["sha256"] == origin("other")["backbone"]["sha256"]


def test_a_backbone_of_fixed_size_keeps_its_size_and_colours(command, listing):
    torch.save(timm.create_model("test_vit").state_dict(), "vit.pth")
    options = ["--backbone=test_vit", "--weights=vit.pth", "--precision=float32", *WHOLE]
    command("list.csv", "s", *options)
    images = [Image.open(path) for path, _ in listing]
    wanted = plain_features(images, "test_vit", timms_steps("test_vit"), "vit.pth")
    assert cosines(open_store("s")["train"].features, wanted).min() > 0.99999


def test_train_and_test_labels_change_no_feature(extract, tmp_path):
    rows = write_pictures(tmp_path, 60)

    def features(name, label):
        lines = (f"{path},{label(n, [10, 9, 200][c])}\n" for n, (path, c) in enumerate(rows))
        Path(f"{name}.csv").write_text("path,label\n" + "".join(lines))
        extract(f"{name}.csv", name)
        return np.concatenate([v for (_, role), v in contents(name).items() if role == "features"])

    first = features("a", lambda n, label: label)
    # As text, pretrain's labels sort in another order too.
    assert np.array_equal(
        first, features("b", lambda n, label: label if n < 12 else f"new {n % 5}")
    )
    assert not np.allclose(first, features("c", lambda n, label: label if n > 5 else 9), atol=0.01)


def test_another_projector_reads_no_images(extract, command, listing):
    extract("list.csv", "direct")
    extract("list.csv", "again", "--projector=direct/projector.safetensors")
    assert_same("direct", "again", 3e-3)
    extract("list.csv", "raw", "--projector=none")
    for path, _ in listing:
        Path(path).unlink()
    command("raw", "later", "--epochs=5", "--dim=16", "--device=cpu")
    assert_same("direct", "later", 3e-3)
    assert origin("later")["backbone"] == origin("direct")["backbone"]
    assert "Not used: --backbone" in extract("raw", "wide", "--dim=24").stderr
    assert open_store("wide")["test"].features.shape == (6, 24)


def test_any_store_is_a_source_and_stays_marked_synthetic(command, feature_store):
    synthesise("made", 2000, dim=32, classes=5)
    command("made", "s", "--dim=8", "--epochs=3")
    assert "8-d, 5 classes, synthetic" in feature_store("info", "s").stdout
    for key, values in contents("made").items():
        assert np.array_equal(values, contents("s")[key]) == (key[1] not in ("features", "norms"))


def test_a_projector_is_refused_on_other_weights(extract, listing):
    extract("list.csv", "s")
    torch.save(timm.create_model(SMALL).state_dict(), "other.pth")
    reused = "list.csv", "t", "--projector=s/projector.safetensors"
    assert "fitted on other weights" in extract.error(*reused, "--weights=other.pth")
    assert "is not a projector" in extract.error("list.csv", "t", "--projector=list.csv")
    safetensors.numpy.save_file({"weight": np.ones((2, 5)), "bias": np.ones(2)}, "narrow")
    assert "takes 5-d features" in extract.error("list.csv", "t", "--projector=narrow")
    assert not Path("t").exists()


def test_bad_images_leave_with_their_labels_and_are_listed(extract, listing, small_weights):
    Path(listing[3][0]).unlink()
    Path(listing[9][0]).write_bytes(encoded(picture(0, (300, 300)), "JPEG")[:-900])
    Path(listing[20][0]).write_bytes(b"P5 12000 12000 255 ")
    for path, _ in listing[24:32]:  # All of one shard.
        Path(path).write_bytes(b"<html>")
    Path(listing[40][0]).write_bytes(encoded(picture(40), "BMP"))
    with Path("list.csv").open("a") as file:
        file.write("=gone.png,1\n")
    result = extract("list.csv", "s", *WHOLE, "--shard-rows=8", "--max-failures=0.2")
    assert "Left out 12 of 61 images (8 not an image" in result.stderr
    causes = {3: "missing", 9: "truncated", 20: "too large"} | dict.fromkeys(
        range(24, 32), "not an image"
    )
    _, *skipped, last = csv.reader(Path("s/skipped.csv").read_text().splitlines())
    assert [[*row[:4], row[4].split(":")[0]] for row in skipped] == [
        ["train", str(n), listing[n][0], str(listing[n][1]), cause] for n, cause in causes.items()
    ]
    assert last == ["train", "60", "'=gone.png", "1", "missing"]
    kept = [row for n, row in enumerate(listing) if n not in causes]
    train = open_store("s")["train"]
    assert list(zip(train.column("ids"), train.column("labels"), strict=True)) == kept
    wanted = plain_features(
        [Image.open(p) for p, _ in kept], SMALL, timms_steps(SMALL, 32), small_weights
    )
    similar = (
        np.array(train.features, np.float32) @ (wanted / np.linalg.norm(wanted, axis=1)[:, None]).T
    )
    assert similar.argmax(1).tolist() == list(range(len(kept)))
    assert origin("s")["skipped"] == {
        "missing": 2,
        "truncated": 1,
        "too large": 1,
        "not an image": 8,
    }


def test_every_kind_of_source_gives_the_same_features(extract, listing, tmp_path):
    images = {path: Path(path).read_bytes() for path, _ in listing}
    for top in {path[:2] for path in images}:
        members = {path[3:]: image for path, image in images.items() if path.startswith(top)}
        write_zip(tmp_path / f"cl/data/{top}.zip", members)
    write_order_files(tmp_path / "cl", "train", *zip(*listing, strict=True))
    samples = {}
    for n, (path, label) in enumerate(listing):
        samples |= {f"{n}.png": images[path], f"{n}.cls": str(label)}
    write_tar(tmp_path / "tars/0.tar", samples)
    found = []
    for n, source in enumerate(("list.csv", "cl", "tars")):
        extract(source, f"s{n}", *WHOLE, "--shard-rows=16")
        found.append(contents(f"s{n}"))
    for other in found[1:]:
        for role in ("features", "labels"):
            assert np.array_equal(other["train", role], found[0]["train", role])


def test_times_groups_and_text_reach_the_store(extract, tmp_path):
    with zipfile.ZipFile("i.zip", "w") as archive:
        for n in range(3):
            archive.writestr(f"É{n}.PNG", encoded(picture(n)))
    Path("l.tsv").write_text(
        "file\tclass\ttime\tuser\nÉ0.PNG\t猫\t9\t4\nÉ1.PNG\t7\t2\t5\nÉ2.PNG\t7\t5\t4\n"
    )
    extract("l.tsv", "s", "--images=i.zip", *WHOLE, "--shard-rows=1")
    found = {role: values.tolist() for (_, role), values in contents("s").items()}
    assert found["ids"] == ["É1.PNG", "É2.PNG", "É0.PNG"]
    assert (found["labels"], found["times"], found["groups"]) == (
        ["7", "7", "猫"],
        [2, 5, 9],
        [5, 4, 4],
    )
