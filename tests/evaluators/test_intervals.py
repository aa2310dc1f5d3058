"""The block bootstrap, against its formula and by simulation."""

import numpy as np
import pytest
from scipy.stats import t as student

from evaluators.intervals import BLOCKS, difference, in_blocks, interval
from scripts.benchmarks.report_coverage import coverage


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
        student.ppf(0.975, 16) * np.sqrt(short.reshape(8, 3).var(axis=1, ddof=1).mean() / 24),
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
def test_intervals_of_real_heads_cover_where_independent_rows_would_not():
    ours, naive, width = coverage(draws=60, burst=5, rows=2000, delay=15, tasks=1)
    assert ours.min() >= 0.85 > naive.max()
    assert width.max() < 2
