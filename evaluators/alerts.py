"""What a reader must know before trusting the numbers."""

from collections.abc import Iterator

from evaluators.audit.verdict import burst_warning, class_order_warning, rival_delays
from evaluators.boards import Board, conditions
from evaluators.results import RunRecord


def incomparable(boards: list[Board]) -> list[str]:
    if len(boards) < 2 or all(board.setting == board.name for board in boards):
        return []
    known = [board for board in boards if board.first.data["fingerprints"]]
    texts = [
        f"{board.name} is ranked apart, since only a saved run has fingerprints of its data. "
        "Replay it with out=, to rank it with others."
        for board in boards
        if board not in known
    ]
    every = [conditions(board.name, board.first) for board in known]
    names = dict.fromkeys(name for own in every for name in own)
    if differing := [name for name in names if len({own.get(name) for own in every}) > 1]:
        texts.append(
            f"These runs differ in their data or protocol ({', '.join(differing)}), so they are "
            f"ranked apart: {'; '.join(board.name for board in known)}."
        )
    return texts


def cautions(board: Board) -> Iterator[str]:
    """What follows from the scores. A run's own warnings have said none of it."""
    if board.class_ordered:
        yield class_order_warning(tested=board.ranked_by != "a_T")
    # Heads of one run are held against the audit of another, where that covers their delay.
    seeing = [
        (e.first.delay, e.scores["a_T"]) for e in board.online.entries if e.first.kind != "blind"
    ]
    rivals = [
        (delay, audit)
        for audit in board.audits
        for delay in rival_delays(audit, [s for s in seeing if s[0] in audit["delays"]])
    ]
    if rivals and not board.class_ordered:
        delay, audit = min(rivals, key=lambda pair: pair[0])
        yield burst_warning(audit, delay)
    if len({entry.first.batch for entry in board.online.entries}) > 1:
        yield "Mixed batches: batch size alone can move a_T by tens of points."


def missing_intervals(board: Board, scores: list[str]) -> Iterator[str]:
    """For each reason, the scores that it leaves with no interval."""
    reasons: dict[str, dict[str, None]] = {}
    for entry in board.entries:
        for score in scores if entry.first.kind != "blind" else ():
            if score in entry.scores and (why := entry.doubt(score)):
                reasons.setdefault(why, {})[score] = None
    for why, names in reasons.items():
        yield f"Where {' or '.join(names)} has no interval, {why}"


def failures(run: RunRecord) -> Iterator[str]:
    """The first and the last line of each error."""
    for result in run.results:
        if result.error:
            first, *rest = result.error.strip().splitlines()
            yield " ".join([first, *rest[-1:]])


def alerts(board: Board) -> list[str]:
    """The cautions, and all that each run said as it ran."""
    texts = list(cautions(board))
    for name, run in board.runs.items():
        texts += run.warnings
        if departed := "; ".join(run.protocol["departures"]):
            texts.append(f"{name} departs from the {run.protocol['name']} protocol: {departed}.")
        texts += [f"In {name}, {failure}" for failure in failures(run)]
        audit = run.search.get("audit") or {}
        texts += [
            f"In {name}, the search missed its recall of {audit['wanted']:g} on {split}: it found "
            f"{found['recall']:.4f} of the true neighbours. Raise --recall, or --search exact."
            for split, found in (("the stream", audit), ("the test split", audit.get("test")))
            if found and found["recall"] < audit["wanted"]
        ]
    return list(dict.fromkeys(texts))
