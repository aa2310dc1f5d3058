"""A whole replay, from top to bottom: check, order the rows, run the passes, score, save."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evaluators.options import Location, Options
from evaluators.results import Result, Run
from stream import Store
from stream.neighbours.settings import USUAL_RECALL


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
    order: Location = "stored",
    orders: int = 1,
    tasks: int | None = None,
    test_every: int | str | None = None,
    capacity: Iterable[int | str] | int | str = "all",
    keep: str = "recent",
    labelled: float = 1.0,
    sample: int | None = None,
    top: int | None = None,
    test: bool = True,
    minus_one: str | None = None,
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
    # fmt: off
    return run_replay(store, Options.of(
        heads=heads, delays=delays, ir=ir, capacity=capacity, keep=keep, orders=orders, seeds=seeds,
        predictions=predictions, batch=batch, metric=metric, protocol=protocol, scale=scale,
        restore_norms=restore_norms, unscored=unscored, score=score, warm_start=warm_start,
        rows=rows, order=order, tasks=tasks, test_every=test_every, labelled=labelled,
        search=search, recall=recall, search_seed=search_seed, engine=engine, graph_k=graph_k,
        audit=audit, report=report, threads=threads, memory=memory, scratch=scratch,
        scheduler=scheduler, cache=cache, checkpoint=checkpoint, checkpoint_every=checkpoint_every,
        out=out, sample=sample, top=top, test=test, minus_one=minus_one,
    ))
    # fmt: on


def run_replay(store: Store | Location, options: Options) -> Run:
    # These import numba, which `--help` must not wait for.
    from evaluators.audit.run_audit import RunAudit, duplicate_warnings
    from evaluators.driver.passes import driving, search_summary
    from evaluators.provenance import Fingerprints, data_summary, versions
    from evaluators.report.sections import build_report
    from evaluators.run_folder import save_run
    from evaluators.scores import Scoreboard
    from evaluators.study import check_study, smallest_batch
    from evaluators.tuning import tuned

    # Check all of the input. No work is done until it has passed.
    study = check_study(store, options)
    store, protocol, out = study.store, study.protocol, options.machine.out

    with driving(store, study.resources, study.search, study.graph_k) as driver:
        # A line of the results is one head at one delay and capacity, with a trial for each seed.
        chosen = tuned(driver, store, protocol, study.tries())
        lines = [study.at_each_seed(trial) for trial in chosen]
        trials = [trial for line in lines for trial in line]
        scores = Scoreboard(lines + [[trial] for trial in study.imported])
        fingerprints = Fingerprints(store, protocol, study.stored_labels, driver.digests)
        audit = None
        if options.output.audit:
            batch = smallest_batch(study.heads, protocol)
            audit = RunAudit(
                study.first_stream, batch, scores.trials, driver, study.bursts, fingerprints
            )

        searches: list[dict[str, Any]] = []
        baselines: list[Result] = []
        for order, spans in zip(study.orders, study.spans, strict=True):
            stream = study.stream(order)  # Order the rows,
            passes = driver.run(stream, trials)  # run the passes,
            made = passes.predictions | study.imported
            scored = scores.add(stream, made, spans)  # and score them.
            searches += passes.searches
            if audit:
                baselines += audit.baselines(stream, spans)
                audit.leave_out_duplicates(stream, scored, made)

        results = scores.results()
        findings = audit.summary(results) if audit else None
        doubts = study.left_out + duplicate_warnings(findings, results)
        run = Run(
            results=results,
            over_seeds=scores.spreads(),
            differences=scores.differences(),
            audit=findings,
            baselines=baselines,
            warnings=scores.warnings(store, doubts),
            classes=study.stored_labels.classes,
            sample=study.first_stream.places.sample,
            protocol=protocol.summary()
            | {
                "mixed_batches": len({r.batch for r in results}) > 1,
                "departures": study.departures,
            },
            search=search_summary(searches),
            # Fingerprints may take a pass over the features, so they are for runs that are saved.
            data=data_summary(study.first_stream, None if out is None else fingerprints.all()),
            IR_spans={s.key: {"unit": s.unit, "test_rows": len(s.rows)} for s in study.spans[0]},
            command=study.options.command(store.path),
            versions=versions(),
        )

    if out is not None:
        save_run(run, Path(out))
        if options.output.report:  # Last, so that nothing is lost if it fails.
            build_report([Path(out)], Path(out))
    return run
