"""One worker: takes units of work from images or stored features to finished shards.

A pool of threads reads, decodes and encodes small batches. Pillow and torch release the
interpreter's lock, so the threads run at once and share one copy of the weights. Batches are
gathered in their listed order, and each keeps its own rows, so a failure never shifts a label.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extract.images import decoded
from extract.network.backbone import load_backbone
from extract.network.devices import memory_reported
from extract.network.encoder import SAMPLE_IMAGES, Encoder, usual_batch
from extract.network.jpeg import decoded_on
from extract.network.projector import Output
from extract.plan import JobFolder, weights_path
from extract.settings import Resources
from extract.sources.archives import Unreadable, read_bytes
from extract.sources.source import Row
from extract.stored import StoredUnit, stored_units
from extract.tally import Report, Skipped
from stream.errors import InputError
from stream.runtime.progress import log
from stream.store.columns import COLUMNS, as_integer
from stream.store.parts import Parts, Unit, units_of

_STORED_VALUES = 2**20
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Work:
    """Units to do, and where their shards go."""

    folder: JobFolder
    parts: Parts
    output: Output
    units: Sequence[Unit]


class _Piece(NamedTuple):
    unit: Unit
    arrays: Arrays
    report: Report


@contextmanager
def _timed(report: Report, stage: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        report.seconds[stage] = report.seconds.get(stage, 0) + time.perf_counter() - started


def _columns(rows: Sequence[Row], like: Row, text_columns: Sequence[str]) -> Arrays:
    def names(role: str, texts: list[Any]) -> NDArray[Any]:
        if role in text_columns:
            return np.array(texts, object)
        return np.array([as_integer(text) for text in texts], np.int64)

    columns = {"labels": names("labels", [row.label for row in rows])}
    columns["ids"] = np.array([row.id for row in rows], object)
    if like.time is not None:
        columns["times"] = np.array([row.time for row in rows], np.float64)
    if like.group is not None:
        columns["groups"] = names("groups", [row.group for row in rows])
    return columns


class ImageWorker:
    def __init__(self, folder: JobFolder, resources: Resources) -> None:
        device = resources.device
        # A thread that waits for a GPU needs no core, so two more keep the GPU's queue full.
        self.threads = resources.threads + (0 if device == "cpu" else 2)
        if folder.settings.decode == "gpu" and device == "cpu":
            raise InputError("--decode gpu needs a CUDA device. Run the job where there is one.")
        self._folder, self._device, self._preprocessing = folder, device, folder.preprocessing
        size = self._preprocessing.size
        network = load_backbone(folder.plan.backbone or {}, size, weights_path(folder.store))
        self._batch = resources.batch or usual_batch(device)
        settings = self._preprocessing, device, folder.settings.precision, self._batch
        self.encoder = Encoder(network, *settings, self._sample())

    def _sample(self) -> list[Tensor]:
        """The same images for every part and every rerun, so that all choose the same precision."""
        rows = self._folder.rows_of(units_of(self._folder.plan.counts)[0])
        spread = rows[:: max(1, len(rows) // (2 * SAMPLE_IMAGES))]
        images = (self._pixels(row, 0, Report()) for row in spread)
        found = list(islice((image for image in images if image is not None), SAMPLE_IMAGES))
        return found or [torch.full((*self._preprocessing.size, 3), 128, dtype=torch.uint8)]

    def _pixels(self, row: Row, number: int, report: Report) -> Tensor | None:
        decoder = self._folder.settings.decode
        assert row.location
        try:
            with _timed(report, "reading"):
                content = read_bytes(self._folder.root, row.location)
            with _timed(report, "decoding"):
                if decoder == "gpu":
                    pixels = decoded_on(self._device, content, self._preprocessing)
                    if pixels is not None:
                        return pixels
                return torch.from_numpy(
                    decoded(content, self._preprocessing, draft=decoder == "draft")
                )
        except Unreadable as cause:
            report.skipped.append(Skipped(number, row.id, row.label, str(cause)))
            return None

    def _piece(self, unit: Unit, rows: Sequence[Row], first: int, output: Output) -> _Piece:
        report = Report(len(rows), precisions=[self.encoder.precision])
        images = [(row, self._pixels(row, n, report)) for n, row in enumerate(rows, first)]
        kept = [(row, image) for row, image in images if image is not None]
        with _timed(report, "model"):
            nothing = torch.empty(0, self._folder.plan.backbone_dim)
            arrays = output(self.encoder([image for _, image in kept]) if kept else nothing)
        columns = _columns([row for row, _ in kept], rows[0], self._folder.plan.text_columns)
        return _Piece(unit, arrays | columns, report)

    def _tasks(self, units: Sequence[Unit], output: Output) -> Iterator[Callable[[], _Piece]]:
        for unit in units:
            rows = self._folder.rows_of(unit)
            start = sum(self._folder.plan.unit_rows[unit.split][: unit.number])
            for first in range(0, len(rows), self._batch):
                batch = rows[first : first + self._batch]
                yield partial(self._piece, unit, batch, start + first, output)

    def do(self, work: Work) -> Iterator[Report]:
        with closing(in_order(self._tasks(work.units, work.output), self.threads)) as pieces:
            yield from _written(work, pieces)


def _projected(unit: Unit, stored: StoredUnit, output: Output, threads: int) -> _Piece:
    """A stored unit, projected. Each product runs on one thread, so `threads` moves no rounding."""
    step, norms = max(1, _STORED_VALUES // stored.dim), stored.norms()

    def project(first: int) -> tuple[Arrays, Report]:
        with _timed(times := Report(), "reading"):
            features = stored.features(slice(first, first + step), norms)
        with _timed(times, "model"):
            return output(features), times

    tasks = (partial(project, first) for first in range(0, stored.shard.rows, step))
    pieces, reports = zip(*in_order(tasks, threads), strict=True)
    report = replace(stored.report, seconds={})
    for times in reports:
        report.add(times)
    columns = {name: stored.column(name) for name in stored.columns if name != "norms"}
    return _Piece(unit, _concatenated(pieces) | columns, report)


def _concatenated(pieces: Sequence[Arrays]) -> Arrays:
    names = [name for name in ("features", *COLUMNS) if name in pieces[0]]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in names}


def _written(work: Work, pieces: Iterable[_Piece]) -> Iterator[Report]:
    """Writes each unit's shard once its last piece has come and has been reported."""
    held, whole = [], Report()
    for unit, arrays, report in pieces:
        yield report
        held.append(arrays)
        whole.add(report)
        if whole.listed == work.folder.size_of(unit):
            writing = Report()
            with _timed(writing, "writing"):
                work.parts.write(unit, _concatenated(held), asdict(whole))
            yield writing
            held, whole = [], Report()


def do_units(work: Work, resources: Resources) -> Generator[Report]:
    """Write the units' shards on the one device that `resources` names, reporting as it goes."""
    stored = stored_units(work.folder, work.units)
    pieces = (_projected(u, s, work.output, resources.threads) for u, s in stored.items())
    yield from _written(work, pieces)
    if units := [unit for unit in work.units if unit not in stored]:
        with memory_reported():
            worker = ImageWorker(work.folder, resources)
            log.info("Running on %s in %s.", resources.device, worker.encoder.precision)
            with closing(worker.encoder):
                yield from worker.do(replace(work, units=units))


Result = TypeVar("Result")


def in_order(tasks: Iterable[Callable[[], Result]], threads: int) -> Generator[Result]:
    """Results in the tasks' order, with only a few of them under way or waiting."""
    waiting: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for task in tasks:
            waiting.append(pool.submit(task))
            if len(waiting) > 4 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
