"""The whole job: settings checked, heads run, results gathered and saved."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluators.driver.resources import Location
from evaluators.results import Run
from evaluators.run_folder import save_run
from stream import Store
from stream.neighbours.settings import USUAL_RECALL


def _listed(given: object) -> list[Any]:
    several = isinstance(given, Iterable) and not isinstance(given, str) and not callable(given)
    return list(given) if several else [given]  # type: ignore[call-overload]


def _changed(options: dict[str, Any]) -> dict[str, Any]:
    """The options of `replay` that are not at their defaults. Heads are always named."""
    usual = inspect.signature(replay).parameters
    return {
        name: value
        for name, value in options.items()
        if name != "store" and value not in (usual[name].default, [usual[name].default])
    }


def replay(
    store: Store | Location,
    heads: object = ("acm", "blind"),
    *,
    delays: Iterable[int | str] | int | str = 0,
    batch: int = 1,
    ir: Iterable[int | str] | int | str = (),
    metric: str = "cosine",
    protocol: str | None = None,
    scale: str | None = None,
    restore_norms: bool | None = None,
    unscored: int | None = None,
    score: str = "all",
    warm_start: bool = False,
    rows: int | None = None,
    seeds: int = 1,
    predictions: Iterable[Location] | Location = (),
    search: str = "auto",
    recall: float = USUAL_RECALL,
    search_seed: int = 0,
    engine: str = "auto",
    graph_k: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    scratch: Location | None = None,
    scheduler: str | None = None,
    cache: bool | Location = True,
    checkpoint: Location | None = None,
    checkpoint_every: float = 300,
    out: Location | None = None,
    audit: bool = True,
    report: bool = True,
) -> Run:
    """Replay a stream and score each head at each delay. The options are `replay-stream`'s.

    `heads` is one head or a list: specs, learners, neighbour rules, or `Head`s. `cache` is a
    folder, False for none, or True for the store's own (arrays have none).

    >>> from stream import from_arrays
    >>> rows = from_arrays([[1, 0], [0, 1], [2, 0], [0, 3]], ["a", "b", "a", "b"])
    >>> [result.a_T for result in replay(rows, ["knn:k=1", "blind"]).results]
    [0.5, 0.0]
    """
    options = dict(locals())
    # These import numba, which `--help` must not wait for.
    from evaluators.gathering import run_replay
    from evaluators.provenance import command
    from evaluators.setting_up import set_up

    options |= {name: _listed(options[name]) for name in ("heads", "delays", "ir", "predictions")}
    setup = set_up(**options)
    names = [plans[0].name for plans in setup.heads]
    line = command(setup.job.store.path, _changed(options | {"heads": names}))
    run = run_replay(replace(setup, command=line), fingerprinted=out is not None)
    if out is not None:
        save_run(run, Path(out), report=report)
    return run
