"""From a trial's answers to its result: the counts of right rows, and the scores that follow."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.core.queries import ONLINE, TEST, numbers, point_name, sample_of, scored_queries
from evaluators.core.stream import Stream
from evaluators.core.trial import SCORES, Answers, Trial, top_name
from evaluators.counts import Counts, balanced, by_class
from evaluators.estimates import Facts, doubt, of_rows
from evaluators.intervals import BLOCKS, SAMPLED_BLOCKS, accuracy, in_blocks
from evaluators.results import Result
from evaluators.retention import RetentionSpan
from stream.store.codes import NONE
from stream.store.features import row_spans
from stream.store.model import stored_rows

CURVE_POINTS = 10_000
_ROWS_AT_ONCE = 2**18
_FEW_CLOSED_ROWS = 20  # So few rows before the first label are no more than noise themselves.
_MOST_TASKS_CONFUSED = 100
_BINS, _SCORED_AT_ONCE = 15, 4096  # For the calibration error.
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
    for span in row_spans(len(rows), _ROWS_AT_ONCE):
        if isinstance(rows, range):
            yield span, span, scored.of_range(span.start, span.stop, *timing)
        else:
            yield span, rows[span], scored.of_rows(rows[span], *timing)


def online_accuracy(
    trial: Trial, answers: Answers, name: str = ONLINE, without: NDArray[np.int64] | None = None
) -> float | None:
    """a_T, or that of --top by its name, `without` some rows. None if no row is scored."""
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


def _task_of_each_class(stream: Stream) -> NDArray[np.int64] | None:
    """None unless a task is its classes. One with no test row has the task of its last row."""
    (ends, tasks), truth = stream.tasks or ((), None), stream.labels.of("test")
    if tasks is None or not 1 < len(ends) <= _MOST_TASKS_CONFUSED:
        return None
    task_of = np.full(len(stream.labels.classes) + 1, NONE)  # The last is for no prediction.
    for task, labels in enumerate(np.split(stream.labels.stream, ends[:-1])):
        task_of[labels] = task
    task_of[truth] = tasks
    return task_of if (task_of[truth] == tasks).all() else None


def _confusion(stream: Stream, said: NDArray[np.int32]) -> NDArray[np.int64] | None:
    task_of = stream.shared("task of each class", partial(_task_of_each_class, stream))
    if task_of is None or not stream.tasks:
        return None
    tasks, count = task_of[stream.labels.of("test")], len(stream.tasks[0])
    cells = (tasks * (count + 1) + task_of[said] % (count + 1))[tasks != NONE]
    return np.bincount(cells, minlength=count * (count + 1)).reshape(count, -1)


def _is_chances(scores: NDArray[np.float32]) -> bool:
    chances = np.where(scores > -np.inf, scores, 0)
    return bool((chances >= 0).all() and np.allclose(chances.sum(axis=1), 1, atol=1e-3))


def _confidence(
    scores: NDArray[np.float32], said: NDArray[np.int32], *, chances: bool
) -> NDArray[np.float64]:
    """The probability of each row's prediction, and 0 where it has none."""
    table = np.nan_to_num(scores.astype(np.float64), nan=-np.inf, neginf=-1e300, posinf=1e300)
    if not chances:
        table = np.exp(table.clip(-1e300) - table.max(axis=1, keepdims=True, initial=-1e300))
        table /= table.sum(axis=1, keepdims=True)
    return np.asarray(table[np.arange(len(said)), said].clip(0, 1) * (said >= 0))


def calibration_error(
    scores: NDArray[np.float32], said: NDArray[np.int32], truth: NDArray[np.int32]
) -> float:
    """The expected distance of a head's confidence from its accuracy.

    Scores (n, C) go through a softmax unless they are probabilities already.
    """
    spans = row_spans(len(said), _SCORED_AT_ONCE)
    chances = all(_is_chances(scores[span]) for span in spans)
    sure = np.concatenate([_confidence(scores[s], said[s], chances=chances) for s in spans])
    bins = np.ceil(sure * _BINS).clip(1).astype(np.int64)
    return float(np.abs(np.bincount(bins, sure - (said == truth))).sum() / len(said))


def _online_scores(trial: Trial, answers: Answers, counts: Counts) -> dict[str, Any]:
    correct, scored = counts.online[:, -1].tolist()
    if not scored:
        remedy = "each is of a group in the batch before it. Take a smaller batch, or --score all."
        if trial.stream.options.sample:
            remedy = "none of the sampled rows counts. Take a larger --sample."
        name = f"'{trial.head.name}' (delay {trial.schedule.delay})"
        return {"error": f"{name} has no scored row: {remedy}"}
    online = _online(trial, answers)
    return {"correct": correct, "scored": scored, "a_T": correct / scored, "online": online}


def _test_scores(trial: Trial, answers: Answers) -> dict[str, Any]:
    stream, test = trial.stream, answers.arrays[TEST]
    found: dict[str, Any] = {"test": test}
    if stream.points and (trial.head.offline or trial.head.form == "imported"):
        found["retention"] = stream.points.at_the_end(test)
    elif stream.points:
        names = map(point_name, range(len(stream.points.every) - 1))
        found["retention"] = stream.points.scores(list(map(answers.arrays.get, names)), test)
    if (scores := answers.arrays.get(SCORES)) is not None:
        found["test_scores"] = scores
        found["calibration_error"] = calibration_error(scores, test, stream.labels.of("test"))
    return found


def _top(trial: Trial, answers: Answers) -> dict[str, Any] | None:
    """a_T and IR_all, counting the rows whose class is among the highest."""
    if answers.unranked or not trial.stream.options.top:
        return None
    top: dict[str, Any] = {"k": trial.stream.options.top}
    if ONLINE in answers.arrays:
        top["a_T"] = online_accuracy(trial, answers, top_name(ONLINE))
    tested = answers.arrays.get(top_name(TEST))
    return top if tested is None else top | {"IR_all": float(tested.mean())}


def _scores(trial: Trial, answers: Answers, spans: list[RetentionSpan]) -> dict[str, Any]:
    """The fields of a result that follow from its answers. Either split may have none."""
    stream, found = trial.stream, {}
    counts = Counts.unscored(stream.rows, len(stream.labels.classes))
    if ONLINE in answers.arrays:
        counts = _online_counts(trial, answers)
        if "error" in (found := _online_scores(trial, answers, counts)):
            return found
    if (test := answers.arrays.get(TEST)) is not None:
        counts = _with_test(counts, test == stream.labels.test, stream.labels.of("test"), spans)
        counts = replace(counts, confusion=_confusion(stream, test))
        found |= _test_scores(trial, answers)
    return found | {
        "IR": {key: accuracy(blocks) for key, blocks in counts.spans.items()},
        "balanced": {"online": balanced(counts.classes), "test": balanced(counts.test_classes)},
        "top": _top(trial, answers),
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
