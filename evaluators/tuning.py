"""Choosing each head's options, by replaying its tries on rows that are not the test split's.

Those are another store's `train`, or `pretrain`, or else `train` itself with a share set apart.
They come in the run's kind of order. The best a_T wins, except where the rows come task by task:
a_T then rewards forgetting, so the share is held out, and is tested at the end. So it is for a head
that has no a_T. One final state is a noisy judge of a short stream, so that is replayed again, at
the order's next seeds and with other shares.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from evaluators.captions import options_text
from evaluators.classes import scorable
from evaluators.core.queries import TEST, drawn_places
from evaluators.core.stream import Labels, Stream
from evaluators.core.trial import Answers, Entrant, Trial, stand_ins
from evaluators.options import Options
from evaluators.scores import online_accuracy
from stream import InputError, Store, open_store
from stream.importers.identities import store_training
from stream.orders import USUAL_SEED, Order, OrderSpec, arrange, class_by_class
from stream.runtime.progress import log, progress_of_steps
from stream.store.model import part_of

_SHARE, _MOST_SET_APART = 0.2, 5000  # So many rows tell two tries apart to about half a point.
_ROWS_MEASURED, _USUAL_TASKS, _MOST_REPEATS = 1000, 10, 5
Answer = Callable[[list[Trial]], Mapping[Trial, Answers]]


class Ground(NamedTuple):
    """Where heads are tuned. `streams` makes each in turn, so that none outlasts its use."""

    on: str
    by: str  # "a_T" or "held_out".
    store: Store
    streams: Callable[[], Iterator[Stream]]


def row_size(store: Store, options: Options) -> float:
    """The mean squared length of the rows as heads get them, to the nearest power of ten."""
    if options.metric == "cosine":
        return 1.0
    squares = np.square(store["train"].features[:_ROWS_MEASURED], dtype=np.float64)
    if options.restore_norms:
        squares *= np.square(store["train"].column("norms")[: len(squares), None], dtype=float)
    size = squares.shape[1] if options.scale == "online" else squares.sum(axis=1).mean()
    return 10.0 ** round(np.log10(size)) if 0 < size < np.inf else 1.0


def _order_like(first: Stream, spec: OrderSpec, store: Store, repeat: int) -> Order:
    """The run's order, for other rows. Where they cannot take it, the nearest that they can."""
    labels = Labels.read(store, first.machine.scratch, warm_start=False)
    given = store, labels.stream, None, len(labels.classes)
    if spec.seed is not None and (spec.kind != "groups" or "groups" in store["train"].columns):
        with suppress(InputError):  # They have too few classes.
            return arrange(spec, (spec.seed + repeat) % 2**32, *given)
    if class_by_class(first.labels.stream) and not class_by_class(labels.stream):
        tasks = min(first.options.tasks or _USUAL_TASKS, len(labels.classes))
        return arrange(OrderSpec("classes", {"tasks": tasks}), USUAL_SEED + repeat, *given)
    return Order()


def tuning_ground(first: Stream, spec: OrderSpec, *, offline: bool) -> Ground:
    """For a run whose first order is `first`. A sampled run chooses as a whole one would."""
    store, on = first.store, "train"
    unasked = {"tasks": None, "test_every": None, "sample": None, "top": None, "ir": ()}
    options = replace(first.options, test_scores=False, **unasked)  # type: ignore[arg-type]
    other = None if options.tune_on is None else open_store(options.tune_on)
    if other and other.path and not (store.path and other.path.samefile(store.path)):
        on, options = str(options.tune_on), replace(options, warm_start=False)
        store = Store({"train": other["train"]}, other.path)
        store = scorable(store, options, first.machine.scratch).store
    elif other is None and "pretrain" in store:
        on, options = "pretrain", replace(options, warm_start=False)
        store = Store({"train": store["pretrain"]}, store.path)
    if apart := store is not first.store:
        options = replace(options, rows=len(store["train"]))
    rows, splits = options.rows or 0, {n: own for n, own in store.splits.items() if n != "test"}
    if not (count := min(int(_SHARE * rows), _MOST_SET_APART)):
        raise InputError(f"Tuning on {on} has only {rows} rows. Give it more, or fix the options.")
    store = Store(splits, store.path)

    def order_of(repeat: int) -> Order:
        anew = apart or (repeat and spec.seed is not None)
        return _order_like(first, spec, store, repeat) if anew else first.order

    def online() -> Iterator[Stream]:
        unscored = first.scored.unscored if first.scored.unscored < rows else 0
        own = replace(options, unscored=unscored, sample=None if apart else count)
        yield Stream(store, own, order_of(0), first.machine)

    def held_out() -> Iterator[Stream]:
        own, train = replace(options, rows=rows - count, unscored=0, score="all"), store["train"]
        for repeat in range(min(_MOST_SET_APART // count, _MOST_REPEATS)):
            stored = order_of(repeat).arranged(np.arange(len(train)), rows)
            held = np.zeros(len(train), np.bool_)
            held[stored[drawn_places(0, rows, count, repeat)]] = True
            parts = Store(splits | {"test": part_of(train, held)}, store.path)
            yield Stream(parts, own, Order(rows=stored[~held[stored]]), first.machine)

    if offline or first.order.task_ends is not None or class_by_class(first.labels.stream):
        return Ground(on, "held_out", store, held_out)
    return Ground(on, "a_T", store, online)


def _trial(one: Entrant, stream: Stream) -> Trial:
    """A learner that is judged by held-out rows is spared the online ones."""
    if stream.labels.test is not None and one.head.kind == "learner":
        one = replace(one, head=replace(one.head, offline=True))
    return one.trials(stream)[0]


class _Showing(NamedTuple):
    """How a try did on one stream."""

    score: float | None  # None if it failed.
    idle: dict[str, str]


def _showing(trial: Trial, answers: Answers) -> _Showing:
    if answers.error:
        return _Showing(None, {})
    if (truth := trial.stream.labels.test) is None:
        return _Showing(online_accuracy(trial, answers) or 0.0, answers.idle_options)
    return _Showing(float(np.mean(answers.arrays[TEST] == truth)), {})


def _tried(tries: list[Entrant], stream: Stream, answer: Answer, at_once: int) -> list[_Showing]:
    """Built-in learners share a process, so only `at_once` of them take memory together."""
    every, made = stand_ins([_trial(one, stream) for one in tries]), dict[Trial, Answers]()
    trials = list(dict.fromkeys(every))
    shared = [trial for trial in trials if trial.head.form == "learner" and not trial.head.own]
    rounds = [[trial for trial in trials if trial not in shared]]
    rounds += [shared[first : first + at_once] for first in range(0, len(shared), at_once)]
    with progress_of_steps(f"Tuning, {len(trials)} tries", len(trials)) as task:
        for together in rounds:
            made |= answer(together)
            task.advance(0, len(together))
    return [_showing(trial, made[trial]) for trial in every]


def _best(tries: Mapping[Entrant, tuple[_Showing, ...]], ground: Ground) -> Entrant:
    """The try with the highest mean score; of equals, the first. One that failed comes last."""
    each = [[showing.score for showing in own] for own in tries.values()]
    scores = [None if None in own else fmean(score or 0 for score in own) for own in each]
    top = max((score for score in scores if score is not None), default=None)
    head, (on, by, *_) = (best := list(tries)[scores.index(top)]).head, ground
    bound = f" and capacity {best.storage.capacity:,}" if best.storage.capacity else ""
    chosen = options_text(head.tuned)
    log.info("Tuned '%s' on %s, at delay %d%s: %s.", head.name, on, best.delay, bound, chosen)
    tuning = {
        "on": on,
        "by": by,
        "chosen": head.tuned,
        "tried": [{"options": t.head.tuned, by: s} for t, s in zip(tries, scores, strict=True)],
        "tied": scores.count(top) if top is not None else 1,
        "idle": {key: why for key, why in tries[best][0].idle.items() if key in head.tuned},
    }
    return replace(best, tuning=tuning)


def tuned(
    tries: list[list[Entrant]], grounds: Mapping[bool, Ground], answer: Answer, at_once: int
) -> list[Entrant]:
    """One from each list of tries. `grounds` has that of offline heads under True."""
    chosen = {own[0]: own[0] for own in tries}
    for offline, ground in grounds.items():
        waiting = [own for own in tries if own[0].head.tuned and own[0].head.offline == offline]
        every = [one for own in waiting for one in own]
        repeats = [_tried(every, stream, answer, at_once) for stream in ground.streams()]
        shown = dict(zip(every, zip(*repeats, strict=True), strict=True))
        chosen |= {own[0]: _best({one: shown[one] for one in own}, ground) for own in waiting}
    return list(chosen.values())


def tuning_warnings(entrants: list[Entrant], store: Store) -> Iterator[str]:
    """Some values of a head's own grid may well do alike, but the user's were meant to differ."""
    tunings = [(entrant.head, entrant.tuning) for entrant in entrants if entrant.tuning]
    for head, tuning in tunings:
        on, tied, tried = tuning["on"], tuning["tied"], len(tuning["tried"])
        for option, why in tuning["idle"].items():
            yield f"On {on}, the {option} of '{head.name}' never took effect: {why}."
        if tied > 1 and (tied == tried or set(head.tuned) <= set(head.given)):
            yield (
                f"{tied} of the {tried} tries of '{head.name}' tie for the best on {on}, so the "
                "first of them was taken and is not tuned. Tune on more rows, or run each value as "
                "its own head."
            )
    on_pretrain = any(tuning["on"] == "pretrain" for _, tuning in tunings)
    if on_pretrain and store.path and "pretrain" in store_training(store.path).fitted:
        yield (
            "Tuning used the pretrain rows that the projector was fitted on. They are easier than "
            "the stream's, so the values chosen may not suit it. --tune-on names another store, "
            "or this one for its train split."
        )
