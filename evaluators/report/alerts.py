"""What a reader must know before trusting the numbers."""

from collections.abc import Iterator

from evaluators.audit.verdict import (
    burst_warning,
    class_order_warning,
    duplicate_warning,
    rival_delays,
)
from evaluators.report.boards import Board, conditions
from evaluators.report.page import Alert
from evaluators.report.searches import missed_recall

_ENOUGH_BURSTS = 100  # With fewer, intervals fall short of 95% in simulation.
_LONG_BURST = 3  # Shuffled labels repeat too, when there are few classes.


def incomparable(boards: list[Board]) -> list[str]:
    if len(boards) < 2:
        return []
    known = [board for board in boards if board.runs[0].summary["data"]["fingerprints"]]
    texts = [
        f"{board.name} is ranked apart, since only a saved run has fingerprints of its data. "
        "Replay it with out=, to rank it with others."
        for board in boards
        if board not in known
    ]
    every = [conditions(board.runs[0]) for board in known]
    names = dict.fromkeys(name for own in every for name in own)
    if differing := [name for name in names if len({own.get(name) for own in every}) > 1]:
        texts.append(
            f"These runs differ in their data or protocol ({', '.join(differing)}), so they are "
            f"ranked apart: {'; '.join(board.name for board in known)}."
        )
    return texts


def _of_audit(board: Board) -> Iterator[str]:
    """Heads of one run are held against the audit of another, where that covers their delay."""
    seeing = [(entry["delay"], entry.a_T) for entry in board.entries if entry["kind"] != "blind"]
    rivals = [
        (delay, audit)
        for audit in board.audits
        for delay in rival_delays(audit, [s for s in seeing if s[0] in audit["delays"]])
    ]
    if rivals and not board.class_ordered:
        delay, audit = min(rivals, key=lambda pair: pair[0])
        yield burst_warning(audit, delay)
    for audit in board.audits[:1]:
        if "without_duplicates" not in audit and (audit["duplicates"] or {}).get("rows"):
            yield duplicate_warning(audit)  # A run with that field has it among its own warnings.
        summary = board.runs[0].summary
        for rows, burst, split, score in (
            (summary["protocol"]["rows"], audit["mean_burst"], "stream", "a_T"),
            (summary["data"]["rows"].get("test"), audit["test_mean_burst"], "test split", "IR"),
        ):
            if rows and burst > _LONG_BURST and rows / burst < _ENOUGH_BURSTS:
                yield (
                    f"The {split} has only {round(rows / burst):,} bursts of one label, so the "
                    f"intervals of {score} may be too narrow."
                )


def alerts(board: Board) -> list[Alert]:
    texts = list(_of_audit(board))
    if board.class_ordered:
        texts.insert(0, class_order_warning(tested=board.ranked_by != "a_T"))
    said = [text for run in board.runs for text in run.summary["warnings"]]
    texts += said
    if not any("identical predictions" in text for text in said):
        texts += [
            f"The seeds of '{entry.name}' have identical scores, so no spread is shown."
            for entry in board.entries
            if entry.repeats_itself and len({result.repeat[1] for result in entry.results}) == 1
        ]
    if len({entry["batch"] for entry in board.entries}) > 1:
        texts.append("Mixed batches: batch size alone can move a_T by tens of points.")
    missed = []
    for run in board.runs:
        rules = run.summary["protocol"]
        if departed := "; ".join(rules["departures"]):
            texts.append(f"{run.name} departs from the {rules['name']} protocol: {departed}.")
        for result in run.summary["results"]:
            if result["error"]:
                first, *rest = result["error"].strip().splitlines()
                texts.append(" ".join([f"In {run.name},", first, *rest[-1:]]))
        missed += missed_recall(run.summary["search"], run.name)
    return [*map(Alert, dict.fromkeys(texts)), *missed]
