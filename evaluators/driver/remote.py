"""Learners on a cluster's workers, a trial to a unit. Predictions come back through the cache."""

import sys
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from evaluators.driver.labels import Labels
from evaluators.driver.learner_pass import LearnerPass
from evaluators.driver.resources import Resources
from evaluators.driver.trial import Trial
from evaluators.heads.plans import Plan
from evaluators.protocol import Protocol
from stream.neighbours.budget import on_worker
from stream.neighbours.digests import Digests
from stream.rows import RowOptions
from stream.runtime.cluster import Cluster
from stream.runtime.progress import log, progress
from stream.store.views import StoreAddress, stream_rows


class Unit(NamedTuple):
    name: str
    plan: bytes
    delay: int
    seed: int
    source: Path | None
    file: Path

    def __str__(self) -> str:
        return f"head '{self.name}'"


@dataclass(frozen=True)
class _OnWorker:
    address: StoreAddress
    options: RowOptions
    rules: Protocol
    resources: Resources

    def _run(self, plan: Plan, delay: int, seed: int) -> Trial:
        place = on_worker(self.resources.memory, self.resources.scratch.folder)
        own = replace(self.resources, threads=place.threads, scratch=place.scratch)
        store = self.address.open()
        inputs = stream_rows(store, self.options, place.scratch)
        labels = Labels.read(store, self.rules, place.scratch)
        learners = LearnerPass(inputs, self.rules, labels, own)
        trial = Trial(plan, delay, seed, self.rules, labels)
        with place.pool:
            if checkpoints := learners.run([trial], learners.keys(Digests(None, place.pool))):
                checkpoints.remove()
        return trial

    def __call__(self, unit: Unit) -> dict[str, Any] | None:
        """None if the head cannot be rebuilt here."""
        import cloudpickle

        if unit.source and str(unit.source.parent) not in sys.path:
            sys.path.append(str(unit.source.parent))
        try:
            plan = cloudpickle.loads(unit.plan)  # The command's own, as the unit itself is.
        except Exception:
            return None
        trial = self._run(plan, unit.delay, unit.seed)
        with unit.file.open("wb") as file:
            for predictions in (
                trial.online,
                trial.online[:0] if trial.test is None else trial.test,
            ):
                file.write(predictions.data)
        return {name: getattr(trial, name) for name in ("seconds", "updates", "unlearned", "error")}


def _packed(plan: Plan) -> bytes | None:
    """A head's file travels as code, since a worker cannot import it by its name."""
    import cloudpickle

    own = str(plan.source)
    modules = [m for m in list(sys.modules.values()) if vars(m).get("__file__") == own]
    with ExitStack() as stack, suppress(Exception):
        for module in modules if plan.source else ():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(plan))
    return None


def _take_over(trial: Trial, file: Path, facts: dict[str, Any]) -> None:
    found = np.memmap(file, np.int32, "r")
    trial.online[:] = found[: len(trial.online)]
    if trial.test is not None:
        trial.test[:] = found[len(trial.online) :]
    vars(trial).update(facts)
    if trial.error:
        log.error("%s", trial.error)
    else:
        trial.score(len(trial.online))


def learn_on(
    cluster: Cluster,
    address: StoreAddress,
    learners: LearnerPass,
    trials: list[Trial],
    folder: Path,
    finished: Callable[[Trial], None],
) -> list[Trial]:
    """Returns the trials whose heads cannot travel."""
    there = replace(learners.resources, cache=None, scheduler=None).absolute()
    worker = _OnWorker(address, learners.inputs.options, learners.protocol, there)
    units, left = {}, list(trials)
    for trial in trials:
        if plan := _packed(trial.plan):
            file = folder.absolute() / f".learner.handover.{uuid.uuid4().hex[:12]}.partial"
            units[Unit(trial.plan.name, plan, trial.delay, trial.seed, trial.plan.source, file)] = (
                trial
            )
    try:
        with progress("Learners, on the cluster", len(units)) as task:
            for unit, facts in cluster.run(worker, units):
                if facts is not None:
                    _take_over(units[unit], unit.file, facts)
                    unit.file.unlink()
                    finished(units[unit])
                    left.remove(units[unit])
                task.advance(0, 1)
    finally:
        for unit in units:
            unit.file.unlink(missing_ok=True)
    for trial in left:
        log.warning("'%s' cannot be sent to a worker, so it runs here.", trial.plan.name)
    return left
