"""What a run says of seeds, tuning, idle options and cost."""

import json
from pathlib import Path

import numpy as np
import pytest

from evaluators import Head, replay
from stream import from_arrays
from tests.compatibility.making import RELEASES
from tests.evaluators.heads import examples as e
from tests.evaluators.report.reading import alerts, page
from tests.streams import labelled, stored

X, Y = labelled(0, 500)
STORE = from_arrays(X[:300], Y[:300], pretrain=(X[300:], Y[300:]))
pytestmark = pytest.mark.usefixtures("plots", "replay_stream")


def test_seeds_that_change_nothing_are_warned_of_and_show_no_spread(caplog):
    run = replay(STORE, [Head(lambda seed: e.Sums(), name="deaf"), e.Noisy], seeds=3, out="run")
    assert run.warnings == caplog.messages == alerts("run")[-1:]
    assert "3 seeds of 'deaf' gave identical predictions" in run.warnings[0]
    deaf, noisy = Path("run/tables/paper.tex").read_text().splitlines()[5:7]
    assert (r"\pm" in deaf, r"\pm" in noisy) == (False, True)


def test_tries_that_tie_are_not_called_tuned():
    heads = ["slda:shrinkage=0.0001|0.5", "slda:shrinkage=0.0001|1,refresh=20"]
    run = replay(STORE, heads, out="run")
    assert [result.tuned["tied"] for result in run.results] == [2, 1]
    said = "\n".join(run.warnings)
    assert f"2 of the 2 tries of '{heads[0]}' tie" in said
    assert f"On pretrain, the shrinkage of '{heads[0]}' never took effect" in said
    assert heads[1] not in said
    assert (page("run").count("tied on pretrain"), page("run").count("tuned on pretrain")) == (1, 1)


@pytest.mark.parametrize(
    ("idle", "active"),
    [("slda:shrinkage=0.1", "slda:shrinkage=0.1,refresh=99"), ("acm:max_k=8", "acm:period=299")],
)
def test_an_option_that_never_took_effect_is_named_even_from_the_cache(idle, active, tmp_path):
    for _ in range(2):
        run = replay(STORE, [idle, active, "slda", "acm"], cache=tmp_path)
        (warning,) = run.warnings
        assert f"of '{idle}' never took effect" in warning


def test_tuning_on_the_projectors_own_rows_is_warned_of():
    for name, warned in ("projected", True), ("store", False):
        run = replay(RELEASES / "0.1.0" / name, "knn:k=1|3", cache=False)
        assert any("projector was fitted" in warning for warning in run.warnings) == warned


def test_a_neighbour_heads_cost_is_the_same_search_from_the_cache(tmp_path, plots):
    store = stored(tmp_path / "s", train=(X[:400], Y[:400]), test=(X[400:], Y[400:]))
    first, again = (replay(store, ["acm", "ncm"], delays=[0, 3], out="run") for _ in range(2))
    assert again.search["cached"]
    for ours, theirs in zip(first.results[:2], again.results, strict=False):
        assert theirs.search_seconds == pytest.approx(ours.search_seconds, rel=1e-5) != 0
    acm = again.results[0]
    assert plots["cost-delay0"].lines[0].x == [acm.seconds + acm.search_seconds]
    for block in (tmp_path / "s/graphs").glob("*.graph"):  # As the first release wrote them.
        content = block.read_bytes()
        block.write_bytes(content[:24] + bytes(8) + content[32:])
    assert replay(store, ["acm", "ncm"], out="run").search["cached"]
    assert "search_seconds" not in json.loads(Path("run/summary.json").read_text())["results"][0]
    assert "acm" not in [line.name for line in plots["cost"].lines]
    assert "acm have no time on record" in page("run")


@pytest.mark.parametrize("delay", [100, 1500])
def test_rows_before_the_first_label_do_not_widen_an_interval(delay):
    centres, scores, halves = np.random.default_rng(0).normal(size=(5, 6)), [], []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        y = rng.integers(5, size=3500)
        store = from_arrays(centres[y] + rng.normal(size=(3500, 6)), y)
        (result,) = replay(store, "ncm", batch=10, delays=delay, audit=False).results
        scores.append(result.a_T)
        halves.append(np.diff(result.intervals["a_T"])[0] / 2)
    assert 0.9 < np.mean(halves) / (1.96 * np.std(scores)) < 1.7
