"""A head as it stands after the stream, for rows that the store does not have."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evaluators.core import loop
from evaluators.core.asking import Reached
from evaluators.core.graphs import Searching, plans
from evaluators.core.queries import TEST
from evaluators.core.stream import Stream
from evaluators.core.trial import SCORES, Trial
from evaluators.heads.apart import seeded
from stream import InputError
from stream.neighbours.budget import thread_pool
from stream.neighbours.settings import Search
from stream.store.checks import check_feature_shape, checked_features, rows_of


class Trained:
    """`head` is the object itself, and `classes` names the columns of `scores`.

    New rows are scaled, normalised and answered as test rows are. Their neighbours are exact.
    """

    def __init__(self, trial: Trial, searching: Searching) -> None:
        """Replays the trial here. Its stream becomes this object's own."""
        self._trial, self._searching = trial, searching
        self._reached: list[Reached] = []
        self.classes = trial.stream.labels.classes
        # What a user's head or a chooser ends as may depend on the online rows that it was asked.
        spared = not (trial.head.own or trial.head.choice)
        self._answers(trial.stream.store["train"].features[:1], TEST, offline=spared)
        self._searching = Searching(Search(), searching.k, None)
        self.head: Any = self._reached[0].head

    def _answers(self, rows: ArrayLike, name: str, *, offline: bool = True) -> NDArray[Any]:
        stream: Stream = self._trial.stream
        check_feature_shape("x", (x := np.asarray(rows)).shape, x.dtype)
        if x.shape[1] != (dim := stream.features.dim):
            raise InputError(f"x has {x.shape[1]} columns, and the stream {dim}. Give it as many.")
        stream.test_on(checked_features(x, rows_of("x")).astype(np.float32))
        stream.options = replace(stream.options, test_scores=name == SCORES)
        head = self._trial.head
        trial = replace(self._trial, head=replace(head, offline=offline or head.offline))
        with thread_pool(threads := stream.machine.threads) as pool, seeded(trial.seed):
            plan = next(iter(plans([trial], self._searching, pool)), None)
            answers = loop.run([trial], threads, plan, reached=self._reached)[trial]
        if answers.error or name not in answers.arrays:
            raise InputError(answers.error or f"'{head.name}' gives no scores. Use predict.")
        return answers.arrays[name]

    def predict(self, x: ArrayLike) -> list[Any]:
        """(n, d) -> a label for each row, as the store has them, or None where it has no answer."""
        return [self.classes[at] if at >= 0 else None for at in self._answers(x, TEST).tolist()]

    def scores(self, x: ArrayLike) -> NDArray[np.float32]:
        """(n, d) -> (n, classes), as --test-scores gives them."""
        return self._answers(x, SCORES)
