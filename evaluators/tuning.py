"""Choosing a head's options on `pretrain`, replayed as a stream of its own. No other is read."""

from dataclasses import replace

from evaluators.driver.ordered_stream import OrderedStream
from evaluators.driver.passes import Driver
from evaluators.driver.trial import Predictions, Trial
from evaluators.metrics import online_counts
from evaluators.protocol import Protocol
from stream import Store
from stream.orders import Order
from stream.runtime.progress import log
from stream.runtime.scratch import Scratch


def _pretrain_stream(store: Store, protocol: Protocol, scratch: Scratch) -> OrderedStream:
    rows = len(store["pretrain"])
    rules = replace(
        protocol,
        warm_start=False,
        unscored=protocol.unscored if protocol.unscored < rows else 0,
        rows=rows,
        partial=False,
        order="stored",
        tasks=None,
        test_every=None,
        sample=None,  # So that a sampled run takes the values that the whole run would.
        top=None,
    )
    return OrderedStream.read(
        Store({"train": store["pretrain"]}, store.path), rules, Order(), scratch
    )


def _a_T(stream: OrderedStream, trial: Trial, predictions: Predictions) -> float | None:
    if predictions.error:
        return None
    correct, scored = online_counts(stream, trial, predictions).online[:, -1].tolist()
    return float(correct / max(scored, 1))


def _best(stream: OrderedStream, tries: list[Trial], made: dict[Trial, Predictions]) -> Trial:
    """The try with the highest a_T; of equals, the first. One that failed comes last."""
    scores = [_a_T(stream, trial, made[trial]) for trial in tries]
    top = max((score for score in scores if score is not None), default=None)
    best = tries[scores.index(top)]
    head, idle = best.head, made[best].idle_options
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


def tuned(
    driver: Driver, store: Store, protocol: Protocol, tries: list[list[Trial]]
) -> list[Trial]:
    """One trial from each list of tries. A head with nothing to tune has only one."""
    open_tries = [trial for own in tries for trial in own if trial.head.tuned]
    if not open_tries:
        return [own[0] for own in tries]
    stream = _pretrain_stream(store, protocol, driver.resources.scratch)
    made = driver.run(stream, open_tries).predictions
    return [_best(stream, own, made) if own[0].head.tuned else own[0] for own in tries]
