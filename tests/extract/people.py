"""Small synthetic copies of the layouts that identity sets come in."""

import numpy as np
from PIL import Image

from tests.extract.pictures import picture


def photo(identity, number, size=(16, 16)):
    pixels = np.asarray(picture(identity, size), float)
    pixels += np.random.default_rng([identity, number]).normal(0, 30, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_folders(root, identities, photos=4, size=(16, 16), suffix="png"):
    for n in identities:
        for i in range(1, photos + 1):
            save(photo(n, i, size), root / f"P_{n}" / f"P_{n}_{i:04d}.{suffix}")


def write_lfw(root, size=(16, 16)):
    write_folders(root / "lfw", range(100, 110), 2, size, "jpg")
    pairs = (f"P_{n}\t1\t2\nP_{n}\t1\tP_{100 + (n + 1) % 10}\t2\n" for n in range(100, 110))
    (root / "pairs.txt").write_text("10\t1\n" + "".join(pairs))


def write_reid(root, name, folders=("bounding_box_train", "query", "bounding_box_test")):
    """`name` formats an identity, a camera and a number."""
    plan = (range(1, 9), (1, 2, 3)), (range(9, 12), (1,)), (range(9, 13), (1, 2, 12))
    for folder, (identities, cameras) in zip(folders, plan, strict=True):
        for n in identities:
            for camera in cameras:
                number = 10 * camera + len(folder)
                save(photo(n, number), root / folder / name.format(n, camera, number))
