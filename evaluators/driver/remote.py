"""Learners on a cluster's workers, a trial to a unit. Predictions come back through the cache."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evaluators.driver.kept import Checkpoints, TrialKeys
from evaluators.driver.learner_pass import learner_pass
from evaluators.driver.ordered_stream import OrderedStream, StreamAddress
from evaluators.driver.resources import Resources
from evaluators.driver.trial import Predictions, Trial
from stream.neighbours.budget import on_worker
from stream.neighbours.digests import Digests
from stream.runtime.cluster import Cluster
from stream.runtime.progress import log, progress
from stream.runtime.user_code import fresh_imports


class PackedTrial(NamedTuple):
    name: str
    pickled: bytes
    folder: Path | None  # That of the user's file, for the modules that it imports.
    handover: Path  # Where the worker writes the online predictions, which are large.

    def __str__(self) -> str:
        return f"head '{self.name}'"


@dataclass(frozen=True)
class _LearnerOnWorker:
    address: StreamAddress
    resources: Resources

    def _run(self, trial: Trial) -> Predictions:
        budget = on_worker(self.resources.memory, self.resources.scratch.folder)
        stream, checkpoints = self.address.open(budget.scratch), Checkpoints.of(self.resources)
        with budget.pool:
            keys = TrialKeys(stream, Digests(None, budget.pool))
            predictions = learner_pass(stream, [trial], budget.threads, keys, checkpoints)[trial]
        if checkpoints:
            checkpoints.remove()
        return predictions

    def __call__(self, unit: PackedTrial) -> Predictions | None:
        """None if the head cannot be rebuilt here."""
        import cloudpickle

        with fresh_imports(unit.folder) if unit.folder else nullcontext():
            try:
                trial = cloudpickle.loads(unit.pickled)  # The command's own, as the unit itself is.
            except Exception:
                return None
            predictions = self._run(trial)
        with unit.handover.open("wb") as file:
            file.write(predictions.online.data)
        return replace(predictions, online=np.zeros(0, np.int32))


def _pickled(trial: Trial) -> bytes | None:
    """A head's file travels as code, since a worker cannot import it by its name."""
    import cloudpickle

    module = trial.head.module
    with ExitStack() as stack, suppress(Exception):
        if module:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(replace(trial, head=replace(trial.head, module=None))))
    return None


def learn_on(
    cluster: Cluster, stream: OrderedStream, trials: list[Trial], resources: Resources
) -> Iterator[tuple[Trial, Predictions]]:
    """Each trial with its predictions, as they finish. Heads that cannot travel are left out."""
    assert resources.cache
    folder, units = resources.cache.reserve(0).absolute(), {}
    for trial in trials:
        if pickled := _pickled(trial):
            handover = folder / f".learner.handover.{uuid.uuid4().hex[:12]}.partial"
            module = trial.head.module
            own = Path(str(module.__file__)).parent if module else None
            units[PackedTrial(trial.head.name, pickled, own, handover)] = trial
    worker = _LearnerOnWorker(stream.address(), resources.for_workers())
    try:
        with progress("Learners, on the cluster", len(units)) as task:
            for unit, predictions in cluster.run(worker, units):
                if predictions is not None:
                    predictions.online = stream.scratch.empty((len(stream.places),), np.int32)
                    predictions.online[:] = np.memmap(unit.handover, np.int32, "r")
                    unit.handover.unlink()
                    if predictions.error:
                        log.error("%s", predictions.error)
                    yield units[unit], predictions
                task.advance(0, 1)
    finally:
        for unit in units:
            unit.handover.unlink(missing_ok=True)
