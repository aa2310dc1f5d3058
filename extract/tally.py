"""What a run has done so far: images left out and why, and the time of each stage."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stream.errors import InputError
from stream.store.parts import UnitRecord

_LEAST_JUDGED = 2000  # A few bad images at the start of a large job do not stop it.


class Skipped(NamedTuple):
    row: int  # Among the split's listed rows.
    id: str
    label: str
    cause: str


@dataclass
class Report:
    """What happened to some rows. Seconds are summed over threads."""

    listed: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    precisions: list[str] = field(default_factory=list)
    card: str | None = None  # The GPU that made the features.

    def add(self, other: "Report") -> None:
        self.listed += other.listed
        self.skipped += other.skipped
        for stage, seconds in other.seconds.items():
            self.seconds[stage] = self.seconds.get(stage, 0) + seconds
        self.precisions = sorted({*self.precisions, *other.precisions})
        self.card = self.card or other.card


def report_of(record: UnitRecord) -> Report:
    notes: dict[str, Any] = record.notes | {
        "skipped": [Skipped(*s) for s in record.notes["skipped"]]
    }
    return Report(**notes)


class Tally:
    """The sum of a run's reports. It keeps only counts, so that it stays small."""

    def __init__(self, job_rows: int, max_failures: float) -> None:
        self._least_judged, self._max_failures = min(job_rows, _LEAST_JUDGED), max_failures
        self._totals = Report()
        self.causes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    @property
    def precisions(self) -> list[str]:
        return self._totals.precisions

    def add(self, report: Report) -> None:
        self._totals.add(Report(report.listed, [], report.seconds, report.precisions))
        for skipped in report.skipped:
            cause = skipped.cause.partition(":")[0]
            self.causes[cause] += 1
            self._examples.setdefault(cause, skipped.id)

    def failures(self) -> str:
        causes = (f"{n:,} {c}, such as '{self._examples[c]}'" for c, n in self.causes.most_common())
        return f"{self.causes.total():,} of {self._totals.listed:,} images ({'; '.join(causes)})"

    def check(self, root: object) -> None:
        if self.causes.total() > self._max_failures * max(self._totals.listed, self._least_judged):
            raise InputError(
                f"Stopped, as {self.failures()} cannot be read from {root}, which is more than "
                f"--max-failures {self._max_failures:g} allows. Restore them or correct --images, "
                "or raise that share to leave them out; then run the command again."
            )

    def stages(self) -> str:
        total = max(sum(self._totals.seconds.values()), 1e-9)
        return ", ".join(f"{stage} {s / total:.0%}" for stage, s in self._totals.seconds.items())


def decoding_advice(seconds: dict[str, float], threads: int, decoder: str, *, on_gpu: bool) -> str:
    """What would help a worker whose stages took these times. Empty unless decoding limits it."""
    total = sum(seconds.values())
    share = seconds.get("decoding", 0) / total
    # A GPU is kept busy only if, on average, at least one thread is waiting for it.
    gpu_is_busy = on_gpu and threads * seconds.get("model", 0) / total >= 1
    if share < 0.5 or gpu_is_busy:
        return ""
    quicker = ["--decode draft"] if decoder == "exact" else []
    if on_gpu and decoder != "gpu":
        quicker.append("--decode gpu")
    advice = f"Decoding limits this job, with {share:.0%} of its time. More cores would help"
    if not quicker:
        return f"{advice}, and so would smaller images."
    return f"{advice}, and so would {' or '.join(quicker)}, in a job begun anew."
