import numpy as np
import pytest
from PIL import Image

from extract.continual.alignment import TEMPLATE, aligned, read_landmarks
from stream import InputError


def test_a_turned_face_comes_to_the_template(tmp_path):
    points = TEMPLATE * 1.7 * np.exp(0.4j) + 70 - 20j
    ys, xs = np.mgrid[:250, :250]
    spots = sum(np.exp(-(abs(xs + 1j * ys - point) ** 2) / 18) for point in points)
    numbers = ",".join(map(str, [*points.real, *points.imag]))
    header = ",".join(f"{axis}{n}" for axis in "xy" for n in range(1, 6))
    (file := tmp_path / "points.csv").write_text(f"path,{header}\nann/1.jpg,{numbers}\n")
    image = Image.fromarray((255 * spots).astype(np.uint8))
    pixels = np.asarray(aligned(image, read_landmarks(file).of("lfw/ann/1.jpg"), (112, 112)), float)
    places = (xs + 1j * ys)[:112, :112]
    for target in TEMPLATE:
        centre = np.average(places, weights=pixels * (abs(places - target) < 8))
        assert abs(centre - target) < 0.1
    with pytest.raises(InputError, match="no landmarks for 'bob"):
        read_landmarks(file).of("bob/1.jpg")
    file.write_text(f"path,score,{header}\nann/1.jpg,0.9,{numbers}\n")
    assert read_landmarks(file).of("ann/1.jpg") == pytest.approx(points)
    file.write_text(f"path,{header}\nann/1.jpg,{numbers}x\n")
    with pytest.raises(InputError, match=r"column y5 is not a plain number\. Correct it\.$"):
        read_landmarks(file)
    file.write_text("ann/1.jpg 1 2 3 4\n")
    with pytest.raises(InputError, match="ten numbers"):
        read_landmarks(file)
