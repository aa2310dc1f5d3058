import numpy as np
import pytest

from extract.continual.steps import listed_steps, seeded_steps
from stream import InputError


def test_seeded_steps_are_disjoint_even_and_without_junk():
    steps = seeded_steps(np.arange(-1, 23), 5, seed=0)
    assert sorted(np.concatenate(steps)) == list(range(1, 24))
    assert list(map(len, steps)) == [5, 5, 5, 4, 4]
    assert steps[0].tolist() != seeded_steps(np.arange(-1, 23), 5, seed=1)[0].tolist()
    with pytest.raises(InputError, match="9 training identities cannot fill 5 steps"):
        seeded_steps(np.arange(9), 5, 0)


def test_split_files(tmp_path):
    def steps(text):
        (tmp_path / "split.txt").write_text(text, "utf-8-sig")
        return [step.tolist() for step in listed_steps(np.arange(10, 16), tmp_path / "split.txt")]

    assert steps("0: [15, 10]\r\n\r\n1: ['0011', '0012', '0013']") == [[0, 5], [1, 2, 3]]
    for text, message in (
        ("0: [10, 11]\n1: [11, 12]", "line 2: '11' is listed twice"),
        ("0: [10, 99]", "'99' is not a training identity"),
        ("10, 11", "lists no step"),
        ("", "is empty"),
    ):
        with pytest.raises(InputError, match=message):
            steps(text)
