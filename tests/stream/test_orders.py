"""--order, as replays show it."""

import json
from pathlib import Path

import numpy as np
import pytest

from evaluators import replay
from stream import InputError, from_arrays
from tests.streams import labelled, stored

X, CODES = labelled(0, 700, classes=11)
Y = np.array(list("kjihgfedcba"))[CODES]
GROUPS = np.array(["sketch", "photo", "art"])[np.arange(700) * 7 % 11 % 3]
STORE = from_arrays(X[:600], Y[:600], test=(X[600:], Y[600:]))


def order_of(order, store=STORE):
    (result,) = replay(store, "blind", order=order, test_every="task", audit=False).results
    assert sorted(result.order) == list(range(len(store["train"])))
    return np.split(result.order, result.retention["rows"][:-1])


@pytest.mark.parametrize(
    ("options", "seed", "sizes"),
    [("tasks=4", 1993, [3, 3, 3, 2]), ("tasks=3,first=7,seed=5", 5, [7, 2, 2]), ("", 1993, [2])],
)
def test_classes_follow_the_fields_permutation(options, seed, sizes):
    permuted = np.random.RandomState(seed).permutation(sorted(set(Y)))
    tasks = order_of(f"classes:{options}")
    assert len(tasks) == (len(sizes) if options else 10)
    for rows, classes in zip(tasks, np.split(permuted, np.cumsum(sizes)), strict=False):
        assert set(Y[rows]) == set(classes[: len(set(Y[rows]))]) != set()
        assert (np.diff(rows) < 0).any()
    assert [len(set(Y[rows])) for rows in tasks][: len(sizes)] == sizes


def test_blurry_moves_a_share_of_the_classes_that_are_not_disjoint():
    home = {label: at for at, rows in enumerate(order_of("classes:tasks=5")) for label in Y[rows]}
    tasks = order_of("blurry:disjoint=0.45,blur=0.4")
    away = [label for at, rows in enumerate(tasks) for label in Y[rows] if home[label] != at]
    assert len(set(away)) == 6
    for label in set(away):  # A moved row may draw its own task.
        assert 0.2 < away.count(label) / (Y[:600] == label).sum() <= 0.41


@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize(("classes", "disjoint"), [(100, 50), (43, 30), (40, 0), (40, 100)])
def test_uneven_is_si_blurrys_draw_from_torchs_generator(seed, classes, disjoint):
    torch = pytest.importorskip("torch")
    y, generator = np.arange(classes * 20) % classes, torch.Generator().manual_seed(seed)

    def edges(total):
        drawn = torch.randint(total, (4,), generator=generator).tolist() if total else [0] * 4
        return [0, *sorted(drawn)]

    permuted = torch.randperm(classes, generator=generator).numpy()
    count = classes * disjoint // 100 // 5 * 5
    apart = np.split(permuted[:count], edges(count)[1:])
    blurry = np.split(permuted[count:], edges((classes - count) // 5 * 5)[1:])
    amounts = np.diff([*edges(blurred := (classes - count) * 2), blurred])
    given = [min(amount, 20 * len(own)) for amount, own in zip(amounts, blurry, strict=True)]
    taken = np.diff([0, *amounts.cumsum().clip(max=sum(given))])
    sizes = [20 * (len(a) + len(b)) for a, b in zip(apart, blurry, strict=True)] + taken - given

    store = from_arrays(x := np.random.default_rng(0).random((len(y), 2)), y, test=(x, y))
    spec = f"blurry:uneven=true,disjoint={disjoint / 100},seed={seed}"
    if not sizes.all():  # It draws again.
        assert len(order_of(spec, store)) == 5
        return
    for task, rows in enumerate(order_of(spec, store)):
        counts = np.bincount(y[rows], minlength=classes)
        assert len(rows) == sizes[task]
        assert (counts[apart[task]] == 20).all()
        assert counts[blurry[task]].sum() >= 20 * len(blurry[task]) - given[task]


def test_groups_are_tasks_for_test_rows_too(tmp_path):
    train, test = (
        {"features": X[at], "labels": Y[at], "groups": GROUPS[at]}
        for at in (slice(600), slice(600, None))
    )
    store = stored(tmp_path / "s", train=train, test=test)
    expected = np.random.RandomState(3).permutation(sorted(set(GROUPS)))
    assert [set(GROUPS[rows]) for rows in order_of("groups:seed=3", store)] == [
        {g} for g in expected
    ]
    run = replay(store, "knn", order="groups:seed=3", test_every="task")
    hits = np.array(run.classes)[run.results[0].test] == Y[600:]
    assert run.results[0].retention["tasks"][-1] == [
        hits[GROUPS[600:] == g].mean() for g in expected
    ]
    del test["groups"]
    with pytest.raises(InputError, match=r"'test' in .* has no groups"):
        order_of("groups", stored(tmp_path / "t", train=train, test=test))


@pytest.mark.parametrize(
    "settings",
    [
        {"order": "shuffle", "scale": "online", "restore_norms": True, "warm_start": True},
        {"order": "classes:tasks=3", "rows": 333, "batch": 4, "delays": 9, "ir": "stream:50"},
        {"order": "rows.txt", "score": "other-group"},
    ],
    ids=str,
)
def test_an_order_equals_a_store_in_that_order(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("stream.views._BYTES_AT_ONCE", 1000)
    np.savetxt("rows.txt", np.random.default_rng(0).permutation(600)[:450], "%d")
    columns = {
        "features": X.astype("f2"),
        "labels": Y,
        "groups": GROUPS,
        "times": np.arange(700) % 600,
    }
    columns["norms"] = 1 + np.arange(700) % 5

    def store(name, rows):
        at = {"train": rows, "test": slice(600, None), "pretrain": slice(650, None)}
        splits = {s: {key: values[at[s]] for key, values in columns.items()} for s in at}
        return stored(tmp_path / name, 128, **splits)

    heads = ["acm", "ncm", "er", "blind"]
    ours = replay(store("s", slice(600)), heads, **settings)
    theirs = replay(store("t", ours.results[0].order), heads, **settings | {"order": "stored"})
    for a, b in zip(ours.results, theirs.results, strict=True):
        assert (a.online.tolist(), a.test.tolist()) == (b.online.tolist(), b.test.tolist())
        assert (a.a_T, a.IR, b.order) == (b.a_T, b.IR, None)
    assert ours.audit == theirs.audit


def test_several_orders_are_saved_and_each_has_its_cached_graph(replay_stream, tmp_path):
    stored(tmp_path / "s", train=(X[:600], Y[:600]), test=(X[600:], Y[600:]))
    options = "s", "--head=knn", "--head=er", "--seeds=2", "--out=run", "--no-report"
    output = replay_stream(*options, "--order=shuffle:seed=7", "--orders=3")
    run = json.loads(Path("run/summary.json").read_text())
    assert [(r["order_seed"], r["seed"]) for r in run["results"]] == [
        *((order, 0) for order in (7, 8, 9)),
        *((order, seed) for order in (7, 8, 9) for seed in (0, 1)),
    ]
    for result in run["results"]:
        order, online = (np.load(Path("run", result[name])) for name in ("order", "online"))
        assert (np.array([*run["classes"], ""])[online] == Y[order]).mean() == result["a_T"]
    a_T = [result["a_T"] for result in run["results"][:3]]
    assert f"{np.mean(a_T):.4f} ± {np.std(a_T, ddof=1):.4f}" in output.stdout
    assert "3 orders; 2 seeds" in output.stdout
    assert "from the cache" in replay_stream(*options, "--order=shuffle:seed=8").stdout
    assert len(list(Path("run/predictions").glob("*-order.npy"))) == 1
    assert "computed" in replay_stream(*options, "--order=shuffle:seed=10").stdout


@pytest.mark.parametrize(
    ("options", "listed", "message"),
    [
        ("--order=classes:tasks=12", "", "12 tasks of 11 classes"),
        ("--order=classes:tasks=3,first=10", "", "Change first or tasks"),
        ("--order=classes:task=3", "", "Did you mean 'tasks'"),
        ("--order=clases", "", "Did you mean 'classes'"),
        ("--order=blurry:blur=10", "", "share from 0 to 1"),
        ("--order=blurry:uneven=2", "", "true or false"),
        ("--order=shuffle:seed=4294967296", "", "below 2^32"),
        ("--order=stored:seed=1", "", "takes no options"),
        ("--order=groups", "", "--groups"),
        ("--orders=2", "", "needs an order with a seed"),
        ("--order=o.txt", "4\n7\n4\n", "lists row 4 twice, as entries 1 and 3"),
        ("--order=o.txt", "1\n600\n", "entry 2 is row 600"),
        ("--order=o.txt", "1\n2\n3\nfour\n5\n", "four"),
        ("--order=o.txt", "1\n2.5\n", "2.5"),
        ("--order=o.txt", "", "o.txt"),
        ("--order=o.txt", "row,user\n5,1\n3,1\n", "--order o.txt:COLUMN"),
    ],
)
def test_bad_orders_are_refused_before_any_work(options, listed, message, replay_stream, tmp_path):
    stored(tmp_path / "s", train=(X[:600], Y[:600]))
    Path("o.txt").write_text(listed)
    assert message in replay_stream.error("s", options)
    assert not Path("s/graphs").exists()


@pytest.mark.parametrize(
    ("given", "listed", "said"),
    [
        ("o.csv:row", "user,row\n1,5\n1,3\n2,9\n", "line 1 is the header"),
        ("o.csv:1", "1,5\n1,3\n2,9\n", "lists 3 of the 600"),
        ("o.csv", "row\n#REF!\n5\n3\n9\n", "skipped as a title or comment"),
    ],
)
def test_an_order_file_says_what_it_leaves_out(given, listed, said, replay_stream, tmp_path):
    stored(tmp_path / "s", train=(X[:600], Y[:600]))
    Path("o.csv").write_text(listed)
    output = replay_stream("s", "--head=blind", f"--order={given}", "--out=run", "--no-report")
    assert said in output.stderr
    assert np.load("run/predictions/000-order.npy").tolist() == [5, 3, 9]
