"""A neighbour rule's trial, with its choice among candidates."""

from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluators.driver.choosing import Chooser
from evaluators.driver.neighbourhood import Appearance, Neighbourhood
from evaluators.driver.trial import Trial, checked_output, span
from evaluators.heads.interface import NONE
from stream import InputError
from stream.horizon import horizon


class Voter:
    def __init__(self, trial: Trial, order: Appearance, cosine: bool) -> None:
        self.trial, self._order, self._cosine = trial, order, cosine
        self._chooser: Chooser | None = None
        self._candidates = 0
        self.watch(np.zeros(0, np.int64))
        with trial.running():
            self._rule = trial.build()

    def watch(self, queries: NDArray[np.int64]) -> None:
        """Note, in the coming pass, which candidate is taken at these ascending rows."""
        self._watched, self._taken = queries, np.zeros(len(queries), np.int32)

    def _horizons(self, near: Neighbourhood) -> NDArray[np.int64]:
        if near.test:
            return np.full(len(near), len(self.trial.online))
        return horizon(near.queries, self.trial.plan.batch, self.trial.delay)

    def _users(self, rule: Any, near: Neighbourhood) -> NDArray[np.int32]:
        trial, order = self.trial, self._order
        met = order.met_by(self._horizons(near))
        try:
            output = rule(*near.arguments(trial.plan.k, order, self._cosine))
            codes = checked_output(output, len(near), candidates=True).reshape(len(near), -1)
            if self._candidates not in (0, codes.shape[1]):
                raise InputError(
                    f"It returned {codes.shape[1]} candidates, after {self._candidates}."
                )
        except (Exception, SystemExit) as error:
            first, last = near.queries[[0, -1]].tolist()
            rows = span("test row" if near.test else "row", first, last - first + 1)
            raise trial.failure(error, f"on {rows}") from None
        self._candidates = codes.shape[1]
        codes = np.where(met[:, None] > 0, codes, NONE)  # With nothing learned, any output is none.
        return trial.as_classes(codes, met[:, None], order.classes)

    def _keep(self, near: Neighbourhood, candidates: NDArray[np.int32]) -> None:
        trial, start = self.trial, int(near.queries[0])
        rows, predictions = slice(start, start + len(near)), candidates[:, 0]
        if trial.plan.choice and candidates.shape[1] > 1:
            self._chooser = self._chooser or Chooser(trial.plan.choice, candidates.shape[1])
            if not near.test:
                self._chooser.record(candidates, self._order.labels.stream[rows])
            horizons = self._horizons(near)
            if len(self._watched):
                own = slice(*self._watched.searchsorted([rows.start, rows.stop]))
                self._taken[own] = self._chooser.chosen(horizons[self._watched[own] - start])
            predictions = self._chooser.pick(candidates, horizons)
        if near.test and trial.test is not None:
            trial.test[rows] = predictions
        else:
            trial.online[rows] = predictions
            trial.score(rows.stop)

    def vote(self, parts: list[Neighbourhood], pool: Executor) -> None:
        """On runs of consecutive rows."""
        if self.trial.error:
            return
        with self.trial.running():
            if self.trial.plan.built_in:
                votes: Iterator[Any] = pool.map(
                    self._rule.vote, [part.neighbours for part in parts]
                )
            else:
                votes = (self._users(self._rule, part) for part in parts)
            for part, candidates in zip(parts, votes, strict=True):
                self._keep(part, candidates)

    def instead(self, near: Neighbourhood) -> NDArray[np.int32] | None:
        """What the watched rows would get from these neighbours, by the same choices.

        A fresh copy of the rule answers, so that one with a memory learns nothing from it.
        """
        trial, unlearned, predictions = self.trial, self.trial.unlearned, None
        if not trial.error:
            with trial.running():
                rule = trial.build()
                votes = (
                    rule.vote(near.neighbours) if trial.plan.built_in else self._users(rule, near)
                )
                predictions = votes[np.arange(len(near)), self._taken]
        trial.unlearned = unlearned
        return predictions
