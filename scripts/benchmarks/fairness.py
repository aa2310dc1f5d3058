"""How near the default rate of `sgd` and `er`, and the choice of --tune, come to the best."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from evaluators import Head, Result, replay
from evaluators.heads.catalogue import BUILT_IN
from scripts.benchmarks.datasets import FASHION_MNIST
from scripts.benchmarks.reproduce import idx_split
from stream import Store, from_arrays, open_store
from stream.runtime.terminal import print_table

_PACES, _RATES = (0.1, 0.3, 3, 10), (0.3, 3, 30)
_COMPONENTS = 128
_NARROW: dict[str, dict[str, Any]] = {"ranpac": {"width": 500}, "randumb": {"width": 500}}
_ORDERS = {"shuffled": "shuffle", "by class": "classes:tasks=5"}
_ORDERS_OPTION = click.option("--orders", default=1, help="Scores are means over so many.")


def _arrays(name: str) -> list[Any]:
    """Features and labels, of the stream and of the test. A store with no test gives a fifth."""
    if name == "fashion-mnist":
        return [*idx_split(FASHION_MNIST, "train"), *idx_split(FASHION_MNIST, "t10k")]
    store = open_store(Path(name))
    x, y = store["train"].features[:], store["train"].column("labels")
    if "test" in store:
        return [x, y, store["test"].features[:], store["test"].column("labels")]
    held = np.arange(len(y)) % 5 == 4
    return [x[~held], y[~held], x[held], y[held]]


def _means(results: list[Result], order: str, orders: int) -> NDArray[np.float64]:
    """For each head, in percent: a_T where the rows are shuffled, and otherwise A_last."""
    scores = [r.a_T if order == "shuffled" and r.scored else r.IR["all"] for r in results]
    return np.asarray(100 * np.reshape(scores, (-1, orders)).mean(axis=1))


def _replayer(rows: Store, order: str, **options: Any) -> Callable[..., list[Result]]:
    options |= {"order": _ORDERS[order], "audit": False}
    return lambda heads, **more: replay(rows, heads, **options, **more).results


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("data")
@_ORDERS_OPTION
def rates(data: str, orders: int) -> None:
    """DATA is a store, or fashion-mnist for its raw pixels under the Euclidean metric."""
    x, y, *test = _arrays(data)
    rows, lines = from_arrays(x, y, test=(test[0], test[1])), []
    metric = "euclidean" if data == "fashion-mnist" else "cosine"
    size = np.square(x).sum(axis=1).mean() if metric == "euclidean" else 1
    for name, order in ("sgd", "shuffled"), ("er", "shuffled"), ("er", "by class"):
        for batch in 1, 16, 64, 128:
            heads = [Head(name), *(Head(name, pace=pace) for pace in _PACES)]
            heads += [Head(name, lr=rate * batch**0.5 / size) for rate in _RATES]
            results = _replayer(rows, order, metric=metric, batch=batch, orders=orders)(heads)
            means = _means(results, order, orders)
            found = means[0], means[: -len(_RATES)].max(), means[-len(_RATES) :].max()
            shown = (f"{value:.1f}" for value in (*found, means.max() - means[0]))
            lines.append([name, order, str(batch), *shown])
    print_table(["head", "order", "batch", "default", "best pace", "best lr", "gap"], lines, (0, 1))


@main.command()
@click.argument("data")
@_ORDERS_OPTION
@click.option("--head", "names", multiple=True, default=list(BUILT_IN), help="Only these.")
def tuning(data: str, orders: int, names: tuple[str, ...]) -> None:
    """At batch 16. Wider rows are cut to 128 principal components, and lifts to a width of 500."""
    x, y, test_x, test_y = _arrays(data)
    if x.shape[1] > _COMPONENTS:
        directions = np.linalg.eigh(x.T @ x).eigenvectors[:, -_COMPONENTS:]
        x, test_x = x @ directions, test_x @ directions
    rows, lines = from_arrays(x, y, test=(test_x, test_y)), []
    for name in names:
        lines.append([name])
        for order in _ORDERS:
            run, fixed = _replayer(rows, order, batch=16), _NARROW.get(name, {})
            tuned = run(Head(name, **fixed), tune=True, sample=1)[0].tuned
            assert tuned
            tries = [own["options"] for own in tuned["tried"]]
            sample = None if order == "shuffled" else 1  # The test needs no online rows.
            results = run(
                [Head(name, **fixed, **own) for own in tries], sample=sample, orders=orders
            )
            scores = _means(results, order, orders)
            chosen = scores[tries.index(tuned["chosen"])]
            lines[-1] += [f"{value:.1f}" for value in (scores[0], chosen, max(scores) - chosen)]
    header = [f"{order}: {what}" for order in _ORDERS for what in ("default", "tuned", "gap")]
    print_table(["head", *header], lines, (0,))


if __name__ == "__main__":
    main()
