"""--top K, against plain rankings."""

import numpy as np
import pytest

from evaluators import Head, RiverHead, SklearnHead, TorchHead, replay
from evaluators.core.ranking import among_top
from evaluators.heads.catalogue import BUILT_IN
from tests import reference
from tests.evaluators.heads import examples as e
from tests.evaluators.heads import plain
from tests.evaluators.heads.test_baselines import HEADS
from tests.streams import labelled, stored

pytestmark = pytest.mark.usefixtures("small_blocks")
X, Y = labelled(0, 340, classes=12)
X[50:60] = X[40:50]  # Neighbours at distance 0.
END = 300


@pytest.fixture
def store(tmp_path):
    return stored(tmp_path / "s", train=(X[:END], Y[:END]), test=(X[END:], Y[END:]))


def expected(ranking, top, batch=1, delay=0):
    """`ranking(query, learned rows)` lists classes, best first."""
    learned = [reference.horizon(i, batch, delay) if i < END else END for i in range(len(X))]
    hits = [Y[i] in ranking(X[i], h)[:top] for i, h in enumerate(learned)]
    return {"k": top, "a_T": np.mean(hits[:END]), "IR_all": np.mean(hits[END:])}


def plain_vote(k, weights="uniform", ties="nearest"):
    def ranking(query, learned):
        rows, apart = reference.nearest(query, X[:learned], k, "cosine")
        totals = {}
        for label, distance in zip(Y[rows], map(float, apart), strict=True):
            weight = 1 if weights == "uniform" else 1 / distance if apart[0] else distance == 0
            totals[label] = totals.get(label, 0) + weight
        voted = [label for label in totals if totals[label]]
        return sorted(sorted(voted) if ties == "smallest" else voted, key=lambda c: -totals[c])

    return ranking


def plain_blind(window):
    def ranking(_, learned):
        recent = Y[:learned][-window:][::-1].tolist()
        return sorted(dict.fromkeys(recent), key=lambda label: -recent.count(label))

    return ranking


@pytest.mark.parametrize(("top", "batch", "delay"), [(1, 1, 0), (3, 1, 0), (2, 8, 30), (50, 1, 4)])
def test_votes_and_blind_rank_as_plain_counts_do(store, monkeypatch, top, batch, delay):
    monkeypatch.setattr("evaluators.core.loop.LABELS_AT_ONCE", 111)
    heads = {
        "knn:k=9": plain_vote(9),
        "knn:k=40,ties=smallest": plain_vote(40, ties="smallest"),
        "knn:k=9,weights=distance": plain_vote(9, "distance"),
        "acm:start_k=8": plain_vote(8, ties="smallest"),
        **{f"blind:window={window}": plain_blind(window) for window in (1, 6, 40, 999)},
    }
    run = replay(store, list(heads), top=top, batch=batch, delays=delay)
    assert [r.top for r in run.results] == [expected(h, top, batch, delay) for h in heads.values()]


def test_acm_ranks_by_the_k_that_it_has_chosen(store):
    heads = ["acm:period=1,window=1,max_k=2", "acm:period=20,window=10"]
    for result in replay(store, heads, top=1).results:
        assert result.top == {"k": 1, "a_T": result.a_T, "IR_all": result.IR["all"]}


@pytest.mark.parametrize(("batch", "delay", "sample"), [(1, 0, None), (5, 20, None), (1, 7, 60)])
@pytest.mark.parametrize(("name", "plain_head", "options"), HEADS, ids=[h[0] for h in HEADS])
def test_learners_rank_as_their_plain_rules(store, name, plain_head, options, batch, delay, sample):
    settings = {"batch": batch, "delays": delay, "metric": "euclidean", "sample": sample}
    run, without = (replay(store, Head(name, **options), top=k, **settings) for k in (3, None))
    (result,) = run.results
    assert result.online.tolist() == without.results[0].online.tolist()
    x, rules = X.astype(float), {"warm": 0, "batch": batch, "delay": delay, "cost": 1}
    by_row = plain.scores_by_row(plain_head(**options), x[:END], Y, x[END:], **rules)
    online, test = by_row[:END], by_row[END:]
    rows = range(END) if sample is None else run.sample
    for measure, scores, truth in (
        ("a_T", [online[row] for row in rows], Y[rows]),
        ("IR_all", test, Y[END:]),
    ):
        surely, perhaps = (
            np.mean(
                [
                    y in own and sum(s > own[y] + slack for c, s in own.items() if c != y) < 3
                    for own, y in zip(scores, truth, strict=True)
                ]
            )
            for slack in (-1e-4, 1e-4)
        )
        assert surely <= result.top[measure] <= perhaps < surely + 0.1


def test_every_built_in_head_has_scores_and_keeps_them_in_the_cache(store):
    heads = [Head(n, width=20) if n.startswith("ran") else n for n in BUILT_IN]
    first, again = (replay(store, heads, top=4) for _ in range(2))
    assert any(result.reused for result in again.results)
    for ours, kept in zip(first.results, again.results, strict=True):
        assert ours.top == kept.top
        assert ours.top["IR_all"] >= ours.IR["all"]
        assert ours.kind == "offline" or ours.top["a_T"] >= ours.a_T


def test_the_prediction_ranks_first_and_ties_go_to_the_class_met_first():
    scores = np.array([[5, 4, 4, 1, -np.inf, np.nan]] * 7)
    truth, own = np.array([0, 1, 2, 3, 4, 5, -1]), np.full(7, 3)
    places = sum(~among_top(scores, own, truth, top) for top in range(1, 10))
    assert places.tolist() == [1, 2, 3, 0, 9, 9, 9]
    assert among_top(scores, np.full(7, -1), truth, 1).tolist() == [True] + [False] * 6


def counted(labels, similarities, ages, used=16):
    return count_of(labels, similarities, ages, used).argmax(axis=1)


def count_of(labels, similarities, ages, used=16):
    weights = 1 + 0.5 ** np.arange(2, used + 2)  # Of equal counts, the nearest wins.
    return np.einsum("nkc,k->nc", labels[:, :used, None] == np.arange(20), weights)


counted.scores = count_of


def test_a_rule_ranks_the_classes_that_have_a_vote(store):
    for top in (2, 20):
        heads = [counted, "knn:k=16", Head(counted, used=3, k=3), "knn:k=3"]
        tops = [result.top for result in replay(store, heads, top=top).results]
        assert (tops[0], tops[2]) == (tops[1], tops[3])


def test_a_users_learner_ranks_by_its_scores(store):
    def ranking(query, learned):
        totals = {c: X[:learned][Y[:learned] == c].sum(0, float) @ query for c in Y[:learned]}
        return sorted(totals, key=lambda label: -totals[label])

    (result,) = replay(store, e.Mergeable, top=3, batch=4, metric="euclidean").results
    assert result.top == expected(ranking, 3, 4)


def test_a_head_with_no_scores_says_so_and_keeps_its_top_1(store):
    run, usual = (replay(store, [e.Sums, e.nearest], top=top) for top in (5, None))
    assert [(r.top, r.a_T) for r in run.results] == [(None, r.a_T) for r in usual.results]
    assert [text.split()[0] for text in run.warnings if "no scores" in text] == [
        "'Sums'",
        "'nearest'",
    ]


def test_scores_of_the_wrong_shape_fail_with_the_right_one(store):
    class Flat(e.Mergeable):
        def scores(self, x):
            return super().scores(x).max(axis=1)

    assert "a column for each class: (1, 1)" in replay(store, Flat, top=2).results[0].error


@pytest.mark.slow
def test_the_adapters_have_scores(store):
    torch = pytest.importorskip("torch")
    bayes, river = (pytest.importorskip(f"{n}.naive_bayes") for n in ("sklearn", "river"))
    heads = [
        SklearnHead(bayes.BernoulliNB(), classes=30),
        RiverHead(river.GaussianNB()),
        TorchHead(lambda dim: torch.nn.Linear(dim, 30)),
    ]
    one, three, every = (replay(store, heads, top=top, batch=30).results for top in (1, 3, 12))
    for first, some, most in zip(one, three, every, strict=True):
        assert first.a_T == first.top["a_T"] < some.top["a_T"] < most.top["a_T"]
    assert every[0].top["IR_all"] == every[2].top["IR_all"] == 1
