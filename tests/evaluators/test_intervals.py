"""The block bootstrap, against its formula and by simulation."""

import numpy as np
import pytest
from scipy.stats import t as student

from evaluators import make_report, replay
from evaluators.estimates import of_repeats, repeats_minus
from evaluators.intervals import BLOCKS, difference, in_blocks, interval
from scripts.benchmarks.report_coverage import Case, coverage
from stream import from_arrays
from tests.evaluators.report.reading import page, table
from tests.streams import labelled


def blocks_of(hits):
    return in_blocks(np.cumsum([hits, np.ones(len(hits))], axis=1))


@pytest.mark.parametrize("seed", range(5))
def test_a_difference_reaches_as_far_as_the_variance_of_its_residuals(seed):
    rng = np.random.default_rng(seed)
    ours, theirs = (rng.random((2, 48)) < 0.5).repeat(10, axis=1)
    short, long = ((1.0 * ours - theirs).reshape(n, -1).mean(axis=1) for n in (24, 8))
    t = np.arange(8) + 0.5
    squares = np.linalg.lstsq(np.c_[np.ones(8), t, np.log(t)], long)[1][0]
    reaches = [
        student.ppf(0.975, 14) * np.sqrt(short.reshape(8, 3)[1:].var(axis=1, ddof=1).mean() / 24),
        student.ppf(0.975, 5) * np.sqrt(squares / 5 / 8),
    ]
    change, (low, high) = difference(blocks_of(ours), blocks_of(theirs))
    assert change == pytest.approx(ours.mean() - theirs.mean())
    assert (change - low, high - change) == pytest.approx([max(reaches)] * 2, rel=0.04)


@pytest.mark.parametrize("rows", [1, 5, BLOCKS, 1000])
def test_a_perfect_or_hopeless_score_has_wilsons_interval(rows):
    edge = 1.96**2 / (rows + 1.96**2)
    assert interval(blocks_of(np.zeros(rows))) == pytest.approx([0, edge], abs=1e-4)
    assert interval(blocks_of(np.ones(rows))) == pytest.approx([1 - edge, 1], abs=1e-4)


@pytest.mark.parametrize("burst", [1, 10, 40])
def test_intervals_cover_a_known_accuracy_in_bursts(burst):
    rng, rows = np.random.default_rng(burst), 6000
    rising, held = np.linspace(0.3, 0.6, rows), []
    for _ in range(500):
        which = (rng.random(rows) < 1 / burst).cumsum()
        luck, own = rng.random((2, rows + 1))[:, which]
        ours, theirs = blocks_of(luck < rising), blocks_of(luck + 0.2 * own < rising)
        (low, high), (least, most) = interval(ours), difference(ours, theirs)[1]
        held.append([low <= 0.45 <= high, least <= 0.1 <= most, high - low])
    *covered, width = np.mean(held, axis=0)
    assert min(covered) >= 0.94
    assert width < 1.5 * 1.96 * np.sqrt((2 * burst - 1) / rows)  # Within 1.5 of the ideal.


def test_progress_is_not_taken_for_noise():
    t = np.linspace(0, 1, 240_000)
    hits = np.random.default_rng(0).random(len(t)) < 0.1 + 0.3 * np.sqrt(t)
    low, high = interval(blocks_of(hits))
    assert low < 0.3 < high < low + 0.015


@pytest.mark.slow
def test_intervals_of_real_heads_are_shown_only_where_they_cover():
    held, shown = coverage(60, Case(5, 2000, {"delays": 15}))
    assert held[shown].min() >= 0.85
    assert shown.sum() >= 4
    held, shown = coverage(60, Case(1, 2000, {"capacity": 20, "keep": "reservoir"}))
    assert held[~shown].min() < 0.8 < held[shown].min()


X, Y = labelled(0, 900)
STORE = from_arrays(X[:600], Y[:600], test=(X[600:], Y[600:]))
BURSTS = np.arange(600) // 20 % 5


@pytest.mark.parametrize(
    ("head", "options", "shown", "advice"),
    [
        ("knn", {}, (True, True), ""),
        ("knn", {"capacity": 50, "keep": "reservoir"}, (False, False), "--seeds 5"),
        ("knn", {"labelled": 0.1}, (False, False), "--seeds 5"),
        ("knn", {"labelled": 0.1, "sample": 99}, (True, False), "--seeds 5"),
        ("knn", {"capacity": 50}, (True, False), "--orders 5"),
        ("sgd", {}, (True, False), "--orders 5"),
        ("ncm", {"order": "classes:tasks=5"}, (False, True), "--orders 5"),
        ("ncm", {"store": from_arrays(X[:600], BURSTS, test=(X, Y))}, (False, True), "100 bursts"),
        ("ncm", {"store": from_arrays(X, Y, test=(X, np.sort(Y)))}, (True, False), "Shuffle the"),
    ],
)
def test_a_single_run_has_an_interval_or_says_what_to_run(
    head, options, shown, advice, tmp_path, plots
):
    run = replay(**{"store": STORE} | options, heads=[head, "knn:k=3"], out=tmp_path, audit=False)
    intervals = run.results[0].intervals
    assert (bool(intervals["a_T"]), bool(intervals["IR"]["all"])) == shown
    (change,) = run.differences
    assert (bool(change["a_T"]["interval"]), bool(change["IR"]["all"]["interval"])) == shown
    row = next(row for row in table(tmp_path, "leaderboard") if row["head"].split()[0] == head)
    assert (bool(row.get("a_T low")), bool(row.get("IR_all low"))) == shown
    assert advice in page(tmp_path)
    assert ("has no interval" in page(tmp_path)) == bool(advice)


@pytest.mark.parametrize(("orders", "seeds"), [(3, 1), (1, 5), (3, 3)])
def test_the_spread_over_orders_and_seeds_covers_their_mean(orders, seeds):
    rng, held = np.random.default_rng(0), []

    def repeats(mean, by_order):
        by_seed = rng.normal(0, 0.01 * (seeds > 1), seeds)
        return {
            (o, s): mean + by_order[o] + by_seed[s] + rng.normal(0, 0.005)
            for o in range(orders)
            for s in range(seeds)
        }

    for _ in range(400):
        by_order = rng.normal(0, 0.03 * (orders > 1), orders)
        ours, theirs = repeats(0.5, by_order), repeats(0.4, by_order)
        (low, high), (least, most) = of_repeats(ours).interval, repeats_minus(ours, theirs).interval
        held.append([low <= 0.5 <= high, least <= 0.1 <= most])
    assert (abs(np.mean(held, axis=0) - 0.955) < 0.04).all()


def test_heads_in_different_orders_are_not_paired(tmp_path, plots):
    options = {"capacity": 200, "audit": False, "report": False}
    for name, seed, orders in ("a", 0, 1), ("b", 1, 1), ("c", 0, 3), ("d", 3, 3), ("e", 0, 3):
        order = {"order": f"shuffle:seed={seed}", "orders": orders}
        replay(STORE, f"{name}=knn:k={5 + (name == 'e')}", out=tmp_path / name, **order, **options)
    make_report([tmp_path / name for name in "abcde"], tmp_path / "all")
    rows = table(tmp_path / "all", "differences")
    bounded = {"".join(sorted(r["head"][0] + r["minus"][0])) for r in rows if r["a_T low"]}
    assert bounded == {"cd", "ce", "de"}


def test_a_small_sample_gives_no_difference_an_empty_interval():
    for count in range(20, 120, 10):
        run = replay(STORE, ["ncm", "ncm:score=cosine"], sample=count, audit=False)
        low, high = run.differences[0]["a_T"]["interval"]
        assert high - low > 5 / count
