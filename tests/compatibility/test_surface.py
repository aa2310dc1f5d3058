"""A line of surface.txt is a promise to users: one goes only with a step in CHANGELOG.md."""

import pytest

from tests.compatibility import surface


def test_all_that_was_released_is_still_there():
    assert sorted(surface.pinned() - surface.current()) == []


def test_nothing_becomes_public_unnoticed():
    added = sorted(surface.current() - surface.pinned())
    assert added == [], "If these are to be kept for good: python -m tests.compatibility.surface"


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, c=3, *, d=2, e=4: None, False),
        (lambda a, b=1, d=2: None, False),
        (lambda a, c=3, b=1, *, d=2: None, True),
        (lambda a, *, b=1, d=2: None, True),
        (lambda a, /, b=1, *, d=2: None, True),
        (lambda x, b=1, *, d=2: None, True),
        (lambda a, b=0, *, d=2: None, True),
        (lambda a, b=1: None, True),
    ],
)
def test_a_signature_may_only_grow(later, breaks):
    released = set(surface.of_signature("f", lambda a, b=1, *, d=2: None))
    assert bool(released - set(surface.of_signature("f", later))) == breaks
