"""The whole job: settings checked, heads run, results gathered and saved."""

import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evaluators.driver.resources import Location, checked_resources
from evaluators.metrics import retention_spans
from evaluators.protocol import resolve_protocol
from evaluators.results import Run
from evaluators.run_folder import prepare_folder, save_run
from stream import InputError, Store, open_store
from stream.errors import whole_number
from stream.neighbours.settings import USUAL_RECALL, Search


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
    heads, delays, ir, predictions = map(_listed, (heads, delays, ir, predictions))
    options = dict(locals())
    # These import numba, which `--help` must not wait for.
    from evaluators.driver.labels import Labels
    from evaluators.driver.running import Job
    from evaluators.gathering import run_replay
    from evaluators.heads.loading import HeadFiles
    from evaluators.heads.plans import USUAL_K, plans_for
    from evaluators.imported import imported_trial
    from evaluators.provenance import command
    from evaluators.scoring import Scoring
    from evaluators.setting_up import Setup, graph_width, resolve_delays

    if isinstance(store, str | os.PathLike):
        store = open_store(store)
    if not isinstance(store, Store):
        raise InputError("replay takes a path or a store. For arrays, use from_arrays(x, y).")
    rules = resolve_protocol(
        store,
        protocol,
        metric=metric,
        scale=scale,
        restore_norms=restore_norms,
        warm_start=warm_start,
        unscored=unscored,
        score=score,
        batch=batch,
        rows=rows,
    )
    usual_k, files = (
        whole_number("graph_k", USUAL_K if graph_k is None else graph_k, 1),
        HeadFiles(),
    )
    planned = [plans_for(head, rules, usual_k, files) for head in heads]
    if not (planned or predictions) or not delays:
        raise InputError("There is nothing to replay. Give at least one head and one delay.")
    if predictions and (len(delays) > 1 or "auto" in delays):
        raise InputError(
            "--predictions were made at one delay: give that --delay alone. "
            "replay-report puts runs at several delays together."
        )
    width = graph_width(planned, usual_k, graph_k is not None)
    spans = retention_spans(store, [str(h).strip() for h in ir], rules.rows)
    wanted = Search.checked(search, recall, search_seed, engine)
    resources = checked_resources(
        store,
        threads=threads,
        memory=memory,
        cache=cache,
        scratch=scratch,
        scheduler=scheduler,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
    )
    if out is not None:
        prepare_folder(Path(out))
    job = Job(store, rules, Labels.read(store, rules, resources.scratch), width, resources, wanted)
    scoring = Scoring.read(store, rules, resources.scratch)
    lags, bursts = resolve_delays(list(delays), job, scoring, planned)
    setup = Setup(
        job=job,
        heads=planned,
        imported=[imported_trial(os.fspath(p), job, scoring, lags[0]) for p in predictions],
        delays=lags,
        seeds=whole_number("seeds", seeds, 1),
        spans=spans,
        scoring=scoring,
        audit=audit,
        bursts=bursts,
        command=command(store.path, _changed(options | {"heads": [p[0].name for p in planned]})),
    )

    run = run_replay(setup, fingerprinted=out is not None)
    if out is not None:
        save_run(run, Path(out), report=report)
    return run
