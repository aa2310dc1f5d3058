"""--tune: the grids, the budget, and the rows that it may read."""

from dataclasses import fields
from itertools import product

import numpy as np
import pytest

from evaluators import Head, replay
from evaluators.core.queries import drawn_places
from evaluators.heads.catalogue import BUILT_IN
from evaluators.options import USUAL_TRIES
from stream import InputError, from_arrays
from tests.evaluators.heads import examples as e
from tests.streams import labelled, stored

X, Y = labelled(0, 700, classes=6)
STORE = from_arrays(X[:400], Y[:400], test=(X[400:500], Y[400:500]))
TASKS = {"order": "classes:tasks=3", "batch": 4, "audit": False}


@pytest.fixture(autouse=True)
def _two_repeats(monkeypatch):
    monkeypatch.setattr("evaluators.tuning._MOST_REPEATS", 2)


def scores(result):
    return [attempt[result.tuned["by"]] for attempt in result.tuned["tried"]]


def tried(result):
    return [attempt["options"] for attempt in result.tuned["tried"]]


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_grid_starts_at_the_defaults_and_fits_the_budget(name):
    grid = BUILT_IN[name]().grid(1.0)
    defaults = {field.name: field.default for field in fields(BUILT_IN[name])}
    assert {key: values[0] for key, values in grid.items()}.items() <= defaults.items()
    assert 1 < len([*product(*grid.values())]) <= USUAL_TRIES


def test_a_class_order_is_tuned_by_rows_that_are_held_out_of_it():
    heads = ["sgd", "knn", "ridge", Head(e.Sums, tune={"keep": [0.5, 1]})]
    run = replay(STORE, heads, tune=True, **TASKS)
    plain = []
    for repeat, own in enumerate(replay(STORE, "blind", orders=2, **TASKS).results):
        held = own.order[drawn_places(0, 400, 80, repeat)]
        rest = own.order[~np.isin(own.order, held)]
        plain.append(from_arrays(X[rest], Y[rest], test=(X[held], Y[held])))
    for head, result in zip([*heads[:3], e.Sums], run.results, strict=True):
        assert (result.tuned["on"], result.tuned["by"]) == ("train", "held_out")
        tries = [Head(head, **own) for own in tried(result)]
        each = [replay(rows, tries, batch=4, audit=False).results for rows in plain]
        assert scores(result) == np.mean([[r.IR["all"] for r in own] for own in each], 0).tolist()
        assert result.tuned["chosen"] == tried(result)[np.argmax(scores(result))]
        (alone,) = replay(STORE, Head(head, **result.tuned["chosen"]), **TASKS).results
        assert alone.online.tolist() == result.online.tolist()


def test_another_order_is_tuned_by_a_T_on_a_share_of_its_rows():
    (result,) = replay(STORE, "sgd", tune=True, order="shuffle", delays=3).results
    each = [Head("sgd", **own) for own in tried(result)]
    sampled = replay(STORE, each, order="shuffle", delays=3, sample=80).results
    assert (result.tuned["by"], scores(result)) == ("a_T", [own.a_T for own in sampled])


@pytest.mark.parametrize("options", [{}, TASKS], ids=["stored", "tasks"])
def test_the_test_split_has_no_say(options):
    other = from_arrays(X[:400], Y[:400], test=(-X[500:], np.r_[77, Y[501:]]))
    options = options | {"tune": True, "metric": "euclidean"}
    ours, theirs = (replay(s, ["ridge", "knn", "joint"], **options) for s in (STORE, other))
    assert [r.tuned for r in ours.results] == [r.tuned for r in theirs.results]


@pytest.mark.parametrize("order", ["shuffle", "classes:tasks=3", "classes:tasks=6,first=1"])
def test_pretrain_and_another_store_are_replayed_in_the_runs_order(tmp_path, order):
    extra = X[500:], Y[500:]
    stored(tmp_path / "other", train=extra, test=(X[:9], Y[:9]))
    with_pretrain = from_arrays(X[:400], Y[:400], pretrain=extra)
    options = {"order": order, "tune": True, "audit": False}
    (first,) = replay(with_pretrain, "sgd", **options).results
    (second,) = replay(STORE, "sgd", tune_on=tmp_path / "other", **options).results
    assert (first.tuned["on"], second.tuned["on"]) == ("pretrain", str(tmp_path / "other"))
    each = [Head("sgd", **own) for own in tried(first)]
    plain = [r.a_T for r in replay(from_arrays(*extra), each, order=order).results]
    if order != "shuffle":
        plain = scores(replay(from_arrays(*extra), "sgd", **options).results[0])
    assert scores(first) == scores(second) == plain


def test_pretrain_comes_class_by_class_where_the_stored_stream_does():
    order = Y[:400].argsort(kind="stable")
    store = from_arrays(X[order], Y[order], pretrain=(X[500:], Y[500:]))
    (result,) = replay(store, "sgd", tune=True).results
    (expected,) = replay(
        from_arrays(X[500:], Y[500:]), "sgd", tune=True, order="classes:tasks=6"
    ).results
    assert scores(result) == scores(expected)


class Listing(e.Sums):
    grid = {"keep": np.linspace(1, 0.5, 30)}  # noqa: RUF012


def test_every_head_has_the_same_budget_and_keeps_what_the_user_set():
    heads = [Listing, "knn:weights=distance", "knn:k=2|4", "sgd:lr=1", e.Sums]
    own, fixed, listed, *untuned = replay(STORE, heads, tune=True, **TASKS).results
    assert (len(tried(own)), tried(own)[0]) == (USUAL_TRIES, {"keep": 1})
    assert (list(fixed.tuned["chosen"]), fixed.options["weights"]) == (["k"], "distance")
    assert sorted(own["k"] for own in tried(listed)) == [2, 2, 4, 4]
    assert [result.tuned for result in untuned] == [None, None]
    few = replay(STORE, [Listing, "er"], tune=True, tries=3, **TASKS).results
    assert [len(tried(result)) for result in few] == [3, 3]
    assert replay(STORE, Listing).results[0].tuned is None


def test_a_grid_follows_the_size_of_the_rows():
    heads = ["ridge", "randumb:width=20"]
    usual, large = (
        replay(from_arrays(X * factor, Y), heads, tune=True, metric="euclidean", **TASKS).results
        for factor in (1, 1000)
    )
    for ours, theirs in zip(usual, large, strict=True):
        assert scores(ours) == pytest.approx(scores(theirs), abs=0.01)
    assert large[0].options["penalty"] == pytest.approx(usual[0].options["penalty"] * 1e6)


def test_tables_say_which_heads_were_not_tuned(tmp_path, replay_stream):
    stored(tmp_path / "s", train=(X, Y))
    lines = replay_stream("s", "--head=ncm", "--head=sgd:lr=1", "--tune").stdout.splitlines()
    notes = {line.split()[0]: line.strip() for line in lines if line}
    assert notes["ncm"].endswith("tuned on a share of train")
    assert notes["sgd:lr=1"].endswith("not tuned")
    assert "Add --tune" in replay_stream.error("s", "--tune-on=s")


def test_too_few_rows_and_a_bad_grid_are_refused():
    with pytest.raises(InputError, match="only 4 rows"):
        replay(from_arrays(X[:4], [0, 1, 0, 1]), "ncm", tune=True)
    with pytest.raises(InputError, match="from each option to a list"):
        replay(STORE, type("Bad", (e.Sums,), {"grid": {"keep": 0.5}}), tune=True)
