import pytest

from evaluators import Head, check_head
from stream import InputError
from tests.evaluators.heads import examples as e


@pytest.mark.parametrize(
    "head",
    [
        e.Sums,
        e.Sums(0.9),
        e.Noisy,
        e.nearest,
        e.Mergeable,
        e.Mixed,
        Head(e.first_three, period=10),
        f"{e.__file__}:nth:n=2",
    ],
)
def test_honest_heads_pass(head):
    assert check_head(head) is None


@pytest.mark.parametrize(
    ("head", "fault"),
    [
        (e.ReadsTheDriver, "no leak"),
        (e.BatchCentred, "no leak"),
        (e.BatchCentred, "rows independent"),
        (e.reads_the_next_row, "rows independent"),
        (e.reads_the_next_row, "no leak"),
        (e.GuessesTheNext, "no unseen class"),
        (e.always_three, "no unseen class"),
        (e.Unseeded, "same result for a seed"),
        (e.SelfTraining, "predicting changes no state"),
        (e.NotMergeable, "mergeable"),
        (e.MixedWithOtherRows, "rows independent"),
        (e.Raises, "ZeroDivisionError"),
    ],
)
@pytest.mark.slow
def test_cheats_fail(head, fault):
    with pytest.raises(InputError, match=fault):
        check_head(head)


def test_scores_are_checked_on_request():
    for head in (e.Mixed, e.Sums, "acm"):
        assert check_head(head, top=2) is None
    assert check_head(e.ScoresOtherRows) is None
    with pytest.raises(InputError, match="rows independent"):
        check_head(e.ScoresOtherRows, top=2)
