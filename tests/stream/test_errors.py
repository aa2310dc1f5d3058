import pytest

from stream import InputError
from stream.errors import checked_part


def test_an_array_may_count_from_0_or_from_1():
    assert sorted(checked_part((i, 3)) for i in (0, 1, 2)) == [(1, 3), (2, 3), (3, 3)]
    assert [checked_part([i, 3]) for i in (1, 2, 3)] == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize("part", [(4, 3), (-1, 3), (0, 0), (1.0, 2), "12", 2, (1, 2, 3)])
def test_anything_else_is_refused(part):
    with pytest.raises(InputError, match="part"):
        checked_part(part)
