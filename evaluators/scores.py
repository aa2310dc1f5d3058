"""From a trial's answers to its result: the counts of right rows, and the scores that follow."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.calibration import calibration_error
from evaluators.core.queries import ONLINE, TEST, numbers, point_name, sample_of, scored_queries
from evaluators.core.stream import Stream
from evaluators.core.trial import SCORES, Answers, Trial, top_name
from evaluators.counts import Counts, balanced, by_class
from evaluators.estimates import Facts, doubt, of_rows
from evaluators.intervals import BLOCKS, SAMPLED_BLOCKS, accuracy, in_blocks
from evaluators.results import Result
from evaluators.retention import RetentionSpan
from stream.store.codes import NONE
from stream.store.model import stored_rows

CURVE_POINTS = 10_000
_ROWS_AT_ONCE = 2**18
_FEW_CLOSED_ROWS = 20  # So few rows before the first label are no more than noise themselves.
_MOST_TASKS_CONFUSED = 100
Mask = NDArray[np.bool_]


def curve_points(first: int, last: int) -> NDArray[np.int64]:
    """Every count from `first` to `last`, or as many evenly spread ones as a curve holds."""
    points = min(last - first + 1, CURVE_POINTS)
    return first + np.arange(points) * (last - first) // max(points - 1, 1)


class _RunningCount:
    """How many of the first t predicted rows have some property, at each of the points t."""

    def __init__(self, t: NDArray[np.int64]) -> None:
        self._t, self.at, self._total = t, np.zeros(len(t), np.int64), 0

    def add(self, span: slice, which: Mask | None) -> None:
        """The next rows, and which have the property; None if all do."""
        start, stop = span.start, span.stop
        inside = slice(*np.searchsorted(self._t, [start, stop], side="right"))
        lengths = self._t[inside] - start
        if which is None:
            self.at[inside] = self._total + lengths
            self._total += stop - start
        else:
            running = which.cumsum(dtype=np.int32)
            self.at[inside] = self._total + running[lengths - 1]
            self._total += int(running[-1])


def _both(ours: Mask | None, theirs: Mask | None) -> Mask | None:
    """None stands for all rows."""
    if ours is None or theirs is None:
        return theirs if ours is None else ours
    return ours & theirs


def _online(trial: Trial, answers: Answers, name: str = ONLINE) -> NDArray[Any]:
    """Of the rows behind a_t, where the head was asked about more."""
    array, sample = answers.arrays[name], sample_of(trial.stream)
    if sample is None or len(array) == len(sample):
        return array
    return np.asarray(array[trial.queries[0].before(sample)])


def _spans(trial: Trial, answers: Answers) -> Iterator[tuple[slice, Any, Mask | None]]:
    """Spans of those rows, each with its rows of the stream and which of them are scored."""
    stream, timing = trial.stream, (trial.schedule.batch, trial.schedule.delay)
    scored = replace(stream.scored, unscored=max(stream.scored.unscored, answers.unscored))
    rows = scored_queries(stream).rows
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        span = slice(start, min(start + _ROWS_AT_ONCE, len(rows)))
        if isinstance(rows, range):
            yield span, span, scored.of_range(start, span.stop, *timing)
        else:
            yield span, rows[span], scored.of_rows(rows[span], *timing)


def online_accuracy(
    trial: Trial, answers: Answers, name: str = ONLINE, without: NDArray[np.int64] | None = None
) -> float | None:
    """a_T, or that of --top by its name, `without` some rows. None if no row is scored."""
    if trial.head.offline:
        return None
    said, truth, correct, scored = _online(trial, answers, name), trial.stream.labels.stream, 0, 0
    for span, rows, counted in _spans(trial, answers):
        hits = said[span] == truth[rows] if name == ONLINE else said[span]
        if without is not None:
            counted = _both(counted, ~np.isin(scored_queries(trial.stream).rows[span], without))
        hits = hits if counted is None else hits[counted]
        correct, scored = correct + int(np.count_nonzero(hits)), scored + len(hits)
    return correct / scored if scored else None


def _online_counts(trial: Trial, answers: Answers) -> Counts:
    """The counts behind a_t, its interval, and each class's accuracy."""
    stream, schedule = trial.stream, trial.schedule
    queries, labels = scored_queries(stream), stream.labels
    t = curve_points(stream.scored.unscored + 1, stream.rows)
    correct, scored, opened = (_RunningCount(queries.before(t)) for _ in range(3))
    classes = np.zeros((2, len(labels.classes)), np.int64)
    if trial.head.offline:
        return Counts(t[-1:], np.zeros((2, 1), np.int64), classes, None, None, {})
    said = _online(trial, answers)
    some_closed = not stream.warm and schedule.batch + schedule.delay > _FEW_CLOSED_ROWS
    for span, rows, counted in _spans(trial, answers):
        hits = said[span] == (truth := labels.stream[rows])
        correct.add(span, _both(hits, counted))
        scored.add(span, counted)
        if some_closed:  # A row is open once any label is out, and so a head could get it right.
            all_open = schedule.horizons(numbers(queries.rows[span][:1]))[0]
            could = (
                None if all_open else (schedule.horizons(numbers(queries.rows[span])) > 0) | hits
            )
            opened.add(span, _both(could, counted))
        which = slice(None) if counted is None else counted
        classes += by_class(truth[which], hits[which], len(labels.classes))
    blocks, count = None, SAMPLED_BLOCKS if stream.options.sample else BLOCKS
    if 0 < opened.at[-1] < scored.at[-1]:  # The blocks are cut from where the first labels come.
        late = t > min(schedule.delay, stream.rows - 1)
        blocks = in_blocks(np.stack([correct.at, scored.at, opened.at])[:, late], count)
    elif count != BLOCKS:
        blocks = in_blocks(np.stack([correct.at, scored.at]), count)
    return Counts(t, np.stack([correct.at, scored.at]), classes, None, None, {}, blocks)


def _with_test(
    counts: Counts, hits: Mask, truth: NDArray[Any], spans: list[RetentionSpan]
) -> Counts:
    """`counts`, with those behind IR_h and each span's interval."""
    h = curve_points(1, len(truth))
    blocks = {
        span.key: in_blocks(np.cumsum([hits[span.rows], np.full(len(span.rows), True)], axis=1))
        for span in spans
    }
    last_h = np.stack([hits[::-1].cumsum()[h - 1], h])
    classes = by_class(truth, hits, counts.classes.shape[1])
    return replace(counts, test=last_h, test_classes=classes, spans=blocks)


def _confusion(stream: Stream, said: NDArray[np.int32]) -> NDArray[np.int64] | None:
    """None unless a task is its classes. One with no test row has the task of its last row."""
    (ends, tasks), truth = stream.tasks or ((), None), stream.labels.of("test")
    if tasks is None or not 1 < (count := len(ends)) <= _MOST_TASKS_CONFUSED:
        return None
    task_of = np.full(len(stream.labels.classes) + 1, NONE)  # The last is for no prediction.
    for task, labels in enumerate(np.split(stream.labels.stream, ends[:-1])):
        task_of[labels] = task
    task_of[truth] = tasks
    if (task_of[truth] != tasks).any():
        return None
    cells = (tasks * (count + 1) + task_of[said] % (count + 1))[tasks != NONE]
    return np.bincount(cells, minlength=count * (count + 1)).reshape(count, -1)


def _top(trial: Trial, answers: Answers) -> dict[str, Any] | None:
    """a_T and IR_all, counting the rows whose class is among the highest."""
    if answers.unranked or not trial.stream.options.top:
        return None
    top: dict[str, Any] = {"k": trial.stream.options.top}
    if not trial.head.offline:
        top["a_T"] = online_accuracy(trial, answers, top_name(ONLINE))
    tested = answers.arrays.get(top_name(TEST))
    return top if tested is None else top | {"IR_all": float(tested.mean())}


def _scores(trial: Trial, answers: Answers, spans: list[RetentionSpan]) -> dict[str, Any]:
    """The fields of a result that follow from its answers."""
    stream, counts, test = trial.stream, _online_counts(trial, answers), answers.arrays.get(TEST)
    if not (counts.online[1, -1] or trial.head.offline):
        remedy = "each is of a group in the batch before it. Take a smaller batch, or --score all."
        if stream.options.sample:
            remedy = "none of the sampled rows counts. Take a larger --sample."
        name = f"'{trial.head.name}' (delay {trial.schedule.delay})"
        return {"error": f"{name} has no scored row: {remedy}"}
    retention, scores = None, answers.arrays.get(SCORES)
    if test is not None:
        counts = _with_test(counts, test == stream.labels.test, stream.labels.of("test"), spans)
        counts = replace(counts, confusion=_confusion(stream, test))
        if stream.points and (trial.head.offline or trial.head.form == "imported"):
            retention = stream.points.at_the_end(test)
        elif stream.points:
            names = map(point_name, range(len(stream.points.every) - 1))
            retention = stream.points.scores(list(map(answers.arrays.get, names)), test)
    correct, scored = counts.online[:, -1].tolist()
    found = (
        {} if trial.head.offline else {"a_T": correct / scored, "online": _online(trial, answers)}
    )
    if scores is not None and test is not None:
        found["calibration_error"] = calibration_error(scores, test, stream.labels.of("test"))
    return found | {
        "correct": correct,
        "scored": scored,
        "IR": {key: accuracy(blocks) for key, blocks in counts.spans.items()},
        "balanced": {"online": balanced(counts.classes), "test": balanced(counts.test_classes)},
        "retention": retention,
        "top": _top(trial, answers),
        "test": test,
        "test_scores": scores,
        "_counts": counts,
    }


def result_of(
    trial: Trial, answers: Answers, spans: list[RetentionSpan], rules: Facts, data: Facts
) -> Result:
    """`rules` and `data` are the run's `protocol` and `data`, which say where intervals hold."""
    head, storage, stream = trial.head, trial.schedule.storage, trial.stream
    order = stream.order.rows
    if (kept := stored_rows(stream.store["train"])) is not None:
        order = stream.order.arranged(kept, stream.rows)
    ends, test_tasks = stream.tasks or (None, None)
    held = trial.schedule.most_held * data["row_bytes"] if head.holds_rows else 0
    result = Result(
        head=head.name,
        kind=head.kind,
        named=head.named,
        source=head.source,
        imports=answers.imports or None,
        options=head.options,
        delay=trial.schedule.delay,
        batch=head.batch,
        cost=head.cost,
        seed=trial.seed,
        order=None if order is None else order[: stream.rows],
        order_seed=stream.order.seed,
        capacity=storage.capacity,
        keep=storage.keep if storage.capacity and head.holds_rows else None,
        bytes=None if head.form == "imported" else {"rows": held, "state": answers.state_bytes},
        task_ends=None if ends is None else ends.tolist(),
        test_tasks=test_tasks,
        updates=answers.updates,
        seconds=answers.seconds,
        search_seconds=answers.search_seconds,
        reused=answers.reused,
        error=answers.error,
    )
    result = result if result.error else replace(result, **_scores(trial, answers, spans))
    if not result._counts:
        return result
    bounds = {
        score: of_rows(blocks, doubt(result, score, rules, data)).interval
        for score, blocks in result._counts.scores.items()
    }
    intervals = {"a_T": bounds.get("a_T"), "IR": {key: bounds[f"IR_{key}"] for key in result.IR}}
    return replace(result, intervals=intervals)
