"""The warning that a learner will take long, as soon as its first turns show it."""

from datetime import timedelta

from evaluators.driver.trial import Trial
from evaluators.protocol import USUAL_SAMPLE
from stream.runtime.progress import log

LONG_SECONDS = 600
SECONDS_TO_JUDGE = 1
_SETTLING_TURNS = 6  # The first may import a library, or set the head up.


def remedies(trial: Trial, *, sampled: bool, mergeable: bool, in_blocks: bool) -> list[str]:
    head, found = trial.head, []
    if head.batch == 1 and not in_blocks and not (sampled and mergeable):
        found.append("A larger batch, such as batch=128, is quicker.")
    if not sampled:
        saving = "far sooner" if mergeable else "from fewer predictions, but all rows are learned"
        found.append(f"--sample {USUAL_SAMPLE} estimates a_T {saving}.")
    if not (head.built_in or mergeable):
        found.append(
            "If it learns the same from two batches at once, give it `mergeable = True`, and "
            "--sample feeds it large blocks."
        )
    return found


class Pace:
    def __init__(self, trial: Trial, remedies: list[str]) -> None:
        self._head, self._remedies, self._rows, self._seconds = trial.head, remedies, 0, 0.0
        self._turns = 0

    def add(self, rows: int, seconds: float) -> None:
        """One turn, which took the learner so many rows further."""
        self._turns += 1
        if self._turns > _SETTLING_TURNS:
            self._rows += rows
            self._seconds += seconds

    def warned(self, rows_left: int) -> bool:
        if self._seconds <= SECONDS_TO_JUDGE or not self._rows:
            return False
        if (left := rows_left * self._seconds / self._rows) <= LONG_SECONDS:
            return False
        name, taking = self._head.name, timedelta(seconds=round(left))
        forecast = f"'{name}' will take {taking} or more at batch {self._head.batch}."
        log.warning("%s", " ".join([forecast, *self._remedies]))
        return True
