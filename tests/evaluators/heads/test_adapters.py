import numpy as np
import pytest
import torch
from river import naive_bayes
from sklearn.linear_model import SGDClassifier
from sklearn.naive_bayes import GaussianNB

from evaluators import Head, RiverHead, SklearnHead, TorchHead, check_head, replay
from stream import InputError, from_arrays
from tests.streams import labelled

X, Y = labelled(0, 200)
Y = np.unique(Y, return_index=True)[1].argsort().argsort()[Y]  # In order of first appearance.
STORE = from_arrays(X, Y)


def network(dim):
    return torch.nn.Sequential(
        torch.nn.Linear(dim, 12), torch.nn.Dropout(0.2), torch.nn.Linear(12, 8)
    )


@pytest.mark.parametrize(
    "head",
    [SklearnHead(GaussianNB(), 8), RiverHead(naive_bayes.GaussianNB()), TorchHead(network)],
    ids=["sklearn", "river", "torch"],
)
@pytest.mark.slow
def test_adapters_pass_check_head(head):
    assert check_head(head, dim=4) is None


@pytest.mark.parametrize("classes", [2, 5])
def test_scikit_learn_equals_its_own_loop(classes):
    y, model, expected = np.minimum(Y, classes - 1), SGDClassifier(random_state=4), [-1] * 20
    for start in range(20, 200, 20):
        model.partial_fit(X[start - 20 : start], y[start - 20 : start], classes=range(classes))
        expected += model.predict(X[start : start + 20]).tolist()
    head = Head(SklearnHead(SGDClassifier(), classes), seed=4, batch=20)
    result = replay(from_arrays(X, y), head, metric="euclidean").results[0]
    assert result.online[40:].tolist() == expected[40:]


def test_river_equals_its_own_loop():
    model, expected = naive_bayes.GaussianNB(), []
    for row, label in zip(X.tolist(), Y.tolist(), strict=True):
        expected.append(model.predict_one(dict(enumerate(row))))
        model.learn_one(dict(enumerate(row)), label)
    result = replay(STORE, RiverHead(naive_bayes.GaussianNB()), metric="euclidean").results[0]
    assert result.online.tolist() == [-1, *expected[1:]]


def test_a_torch_linear_layer_is_the_built_in_sgd_and_is_left_untouched():
    layer = torch.nn.Linear(6, 9)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    ours, theirs = replay(STORE, ["sgd:lr=0.1", TorchHead(layer)], batch=8).results
    np.testing.assert_array_equal(ours.online, theirs.online)
    assert ours.updates == theirs.updates == 24
    assert not layer.weight.any()


def test_torch_heads_follow_their_seed_and_not_each_other():
    state = torch.get_rng_state()
    results = replay(STORE, [TorchHead(network)] * 2, batch=4, seeds=2).results
    a, b, c, _ = (result.online.tolist() for result in results)
    assert a == c != b
    assert torch.equal(state, torch.get_rng_state())


def test_a_torch_head_resumes_with_its_optimiser():
    heads = [TorchHead(network, torch.optim.Adam) for _ in range(2)]
    heads[0].learn(X[:100], Y[:100])
    heads[1].load_state_dict(heads[0].state_dict())
    for head in heads:
        head.learn(X[100:], Y[100:])
    assert heads[1].updates == 2
    assert torch.equal(heads[0].module[0].weight, heads[1].module[0].weight)


def test_too_few_classes_and_a_missing_adapter_are_explained():
    heads = [SklearnHead(GaussianNB(), 2), TorchHead(torch.nn.Linear(6, 2))]
    assert all("more than the 2 classes" in r.error for r in replay(STORE, heads).results)
    for bare, adapter in (
        (GaussianNB(), "Sklearn"),
        (naive_bayes.GaussianNB(), "River"),
        (network(6), "Torch"),
    ):
        with pytest.raises(InputError, match=f"{adapter}Head"):
            replay(STORE, bare)


@pytest.mark.parametrize("lazily", [True, False])
def test_the_seed_of_a_factory_reaches_its_torch_head(lazily):
    def make(seed):
        return TorchHead(network if lazily else network(6))

    runs = [replay(STORE, make, batch=4, seeds=3) for _ in range(2)]
    first, again = ([result.online.tolist() for result in run.results] for run in runs)
    assert first == again
    assert len(set(map(tuple, first))) == 3
    assert not runs[0].warnings


def test_cuda_is_seeded_for_a_module_that_is_the_first_to_touch_it(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    for seed in (1, 2, 1):
        TorchHead(network, seed=seed).learn(X[:4], Y[:4])
    assert seeds[0] == seeds[2] != seeds[1]
