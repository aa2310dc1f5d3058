"""Choosing a head's options on `pretrain`, replayed as a stream of its own. No other is read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from evaluators.core.stream import Stream
from evaluators.core.trial import Answers, Trial
from evaluators.scores import online_accuracy
from evaluators.study import Entrant, Study
from stream import Store
from stream.importers.identities import store_training
from stream.orders import Order
from stream.runtime.progress import log


def _pretrain_stream(stream: Stream) -> Stream:
    rows = len(split := stream.store["pretrain"])
    options = replace(
        stream.options,
        warm_start=False,
        unscored=stream.scored.unscored if stream.scored.unscored < rows else 0,
        rows=rows,
        order="stored",
        tasks=None,
        test_every=None,
        sample=None,  # So that a sampled run takes the values that the whole run would.
        top=None,
    )
    return Stream(Store({"train": split}, stream.store.path), options, Order(), stream.machine)


def _best(tries: Mapping[Entrant, Trial], made: Mapping[Trial, Answers]) -> Entrant:
    """The try with the highest a_T; of equals, the first. One that failed comes last."""
    scores = [None if made[t].error else online_accuracy(t, made[t]) or 0.0 for t in tries.values()]
    top = max((score for score in scores if score is not None), default=None)
    best = list(tries)[scores.index(top)]
    head, idle = best.head, made[tries[best]].idle_options
    log.info("Tuned '%s' on pretrain, at delay %d: %s.", head.name, best.delay, head.tuned)
    tried = [{"options": t.head.tuned, "a_T": a_T} for t, a_T in zip(tries, scores, strict=True)]
    tuning = {
        "on": "pretrain",
        "chosen": head.tuned,
        "tried": tried,
        "tied": scores.count(top) if top is not None else 1,
        "idle": {key: why for key, why in idle.items() if key in head.tuned},
    }
    return replace(best, tuning=tuning)


def tuned(study: Study, answer: Callable[[list[Trial]], Mapping[Trial, Answers]]) -> list[Entrant]:
    """One from each list of tries. A head with nothing to tune has only one."""
    open_tries = [one for own in study.tries for one in own if one.head.tuned]
    if not open_tries:
        return [own[0] for own in study.tries]
    stream = _pretrain_stream(study.first)
    trials = {one: one.trials(stream)[0] for one in open_tries}
    made = answer(list(trials.values()))
    return [
        _best({one: trials[one] for one in own}, made) if own[0].head.tuned else own[0]
        for own in study.tries
    ]


def tuning_warnings(entrants: list[Entrant], store: Store) -> Iterator[str]:
    tunings = [(entrant.head.name, entrant.tuning) for entrant in entrants if entrant.tuning]
    for name, tuning in tunings:
        for option, why in tuning["idle"].items():
            yield f"On pretrain, the {option} of '{name}' never took effect: {why}."
        if tuning["tied"] > 1:
            yield (
                f"{tuning['tied']} of the {len(tuning['tried'])} tries of '{name}' tie for the "
                "best a_T on pretrain, so the first of them was taken and is not tuned. Tune on "
                "more rows, or run each value as its own head."
            )
    if tunings and store.path and "pretrain" in store_training(store.path).fitted:
        yield (
            "Tuning used the pretrain rows that the projector was fitted on. They are easier than "
            "the stream's, so the values chosen may not suit it."
        )
