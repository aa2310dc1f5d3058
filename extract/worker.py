"""One worker: takes units of work from images or stored features to finished shards.

A pool of threads reads, decodes and encodes small batches. Pillow and torch release the
interpreter's lock, so the threads run at once and share one copy of the weights. Batches are
gathered in their listed order, and each keeps its own rows, so a failure never shifts a label.

On a GPU, some rows of every shard are made again on the CPU before the shard is written.
"""

import random
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from extract.images import Unreadable, decoded
from extract.network.backbone import load_backbone
from extract.network.devices import (
    Mismatch,
    card_name,
    check_features,
    check_pixels,
    memory_reported,
)
from extract.network.encoder import SAMPLE_IMAGES, Encoder, usual_batch
from extract.network.jpeg import JpegDecoder
from extract.network.projector import Output
from extract.plan import PROJECTOR, JobFolder, weights_path
from extract.settings import WorkerOptions
from extract.sources.archives import read_bytes
from extract.sources.source import Row
from extract.stored import StoredUnit, stored_units
from extract.tally import Report, Skipped, decoding_advice, report_of
from stream.errors import InputError
from stream.runtime.progress import log
from stream.store.columns import COLUMNS, as_integer
from stream.store.manifest import MANIFEST
from stream.store.parts import Parts, Unit, units_of

_STORED_VALUES = 2**20
_ROWS_PER_CHECK = 1024
_JPEGS_AT_ONCE = 64
_BATCHES_JUDGED = 4  # For each thread, before a worker says what limits it.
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


class _Image(NamedTuple):
    row: Row
    number: int  # Among the split's listed rows.
    pixels: Tensor  # (height, width, 3) uint8


class ImageWorker:
    """A backbone on one device, and the threads that feed it."""

    def __init__(self, folder: JobFolder, resources: WorkerOptions) -> None:
        device, settings = resources.device, folder.settings
        self._folder, self._preprocessing = folder, folder.preprocessing
        self._card = card_name(device)
        if settings.decode == "gpu" and not self._card:
            raise InputError("--decode gpu needs a CUDA device. Run the job where there is one.")
        # A thread that waits for a GPU needs no core, so two more keep the GPU's queue full.
        self.threads = resources.threads + (2 if self._card else 0)
        self._batch = resources.batch or usual_batch(device)
        self._fault: Mismatch | None = None
        self._so_far: Report | None = Report()  # None once the worker has judged its limit.
        self._jpegs = None
        if settings.decode == "gpu":
            self._jpegs = JpegDecoder(device, self._preprocessing)
            log.info("JPEGs are decoded on %s, by %s.", device, self._jpegs.library)
        record, size = folder.plan.backbone or {}, self._preprocessing.size
        network = load_backbone(record, size, weights_path(folder.store), settings.backbone or "")
        self.encoder = Encoder(
            network, self._preprocessing, device, settings.precision, self._batch, self._sample()
        )

    def do(self, work: Work) -> Iterator[Report]:
        """Write the units' shards, reporting as it goes."""
        if self._fault:  # A cluster may hand this worker more units before the job stops.
            raise self._fault
        try:
            with closing(in_order(self._tasks(work.units, work.output), self.threads)) as pieces:
                for report in _written(work, pieces):
                    self._judge_limit(report)
                    yield report
        except Mismatch as mismatch:
            discarded = _discard_shards(self._folder, str(self._card))
            self._fault = Mismatch(
                f"{mismatch} The {discarded:,} shards that this card had written are discarded "
                f"({self._card}). Run the command again on another GPU or with --device cpu, or "
                "start again with --replace --precision float32 --decode exact."
            )
            raise self._fault from None

    def decoded(self, rows: Sequence[Row], first: int, report: Report) -> list[_Image]:
        """The rows' images, numbered from `first`. Those that are unreadable go into `report`."""
        images, step = [], _JPEGS_AT_ONCE if self._jpegs else 1
        for start in range(0, len(rows), step):  # Files can be large, so only a few are held.
            read = []
            with _timed(report, "reading"):
                for number, row in enumerate(rows[start : start + step], first + start):
                    with _or_skipped(report, number, row):
                        read.append((row, number, self._content(row)))
            with _timed(report, "decoding"):
                on_gpu = self._jpegs([content for *_, content in read]) if self._jpegs else [None]
                for (row, number, content), given in zip(read, on_gpu, strict=False):
                    with _or_skipped(report, number, row):
                        pixels = self._by_pillow(content) if given is None else given
                        images.append(_Image(row, number, pixels))
        report.skipped.sort()
        return images

    def _content(self, row: Row) -> bytes:
        assert row.location
        return read_bytes(self._folder.root, row.location)

    def _by_pillow(self, content: bytes) -> Tensor:
        draft = self._folder.settings.decode == "draft"
        return torch.from_numpy(decoded(content, self._preprocessing, draft=draft))

    def _sample(self) -> list[Tensor]:
        """The same images for every part and every rerun, so that all choose the same precision."""
        rows = self._folder.rows_of(units_of(self._folder.plan.counts)[0])
        spread = rows[:: max(1, len(rows) // (2 * SAMPLE_IMAGES))]
        images = (image for row in spread for image in self.decoded([row], 0, Report()))
        found = [image.pixels for image in islice(images, SAMPLE_IMAGES)]
        return found or [torch.full((*self._preprocessing.size, 3), 128, dtype=torch.uint8)]

    def _tasks(self, units: Sequence[Unit], output: Output) -> Iterator[Callable[[], _Piece]]:
        for unit in units:
            rows = self._folder.rows_of(unit)
            start = sum(self._folder.plan.unit_rows[unit.split][: unit.number])
            numbers, draws = range(start, start + len(rows)), random.Random(str(unit))
            stretches = (
                numbers[n : n + _ROWS_PER_CHECK] for n in range(0, len(rows), _ROWS_PER_CHECK)
            )
            checked = [draws.choice(stretch) for stretch in stretches] if self._card else []
            for first in numbers[:: self._batch]:
                batch = rows[first - start : first - start + self._batch]
                due = [number for number in checked if first <= number < first + len(batch)]
                yield partial(self._piece, unit, batch, first, due, output)

    def _piece(
        self, unit: Unit, rows: Sequence[Row], first: int, checked: list[int], output: Output
    ) -> _Piece:
        """One batch, from its files to its rows as they are stored."""
        report = Report(len(rows), precisions=[self.encoder.precision], card=self._card)
        images = self.decoded(rows, first, report)
        with _timed(report, "model"):
            features = torch.empty(0, self._folder.plan.backbone_dim)
            if images:
                features = self.encoder([image.pixels for image in images])
        if checked and images:
            with _timed(report, "checking"):
                for number in checked:  # The nearest image stands in for one that was left out.
                    at = int(np.argmin([abs(image.number - number) for image in images]))
                    self._check(images[at], features[at])
        if self._card and not features.isfinite().all():  # The CPU tells whose fault that is.
            at = int(features.isfinite().all(1).int().argmin())
            self._check(images[at], features[at])
        with _timed(report, "model"):
            arrays = output(features)
        columns = _columns([image.row for image in images], rows[0], self._folder.plan.text_columns)
        return _Piece(unit, arrays | columns, report)

    def _check(self, image: _Image, features: Tensor) -> None:
        """Compare what the GPU made of an image, amid all its other work, with the CPU's result."""
        what = f"'{image.row.id}'"
        if self._jpegs:
            with suppress(Unreadable):  # nvJPEG reads some damaged files that Pillow refuses.
                check_pixels(image.pixels, self._by_pillow(self._content(image.row)), what)
        wanted = self.encoder.on_cpu([image.pixels])
        precision = (
            "float32" if self.encoder.precision == "float32" else self._folder.settings.precision
        )
        check_features(features[None], wanted, precision, what)

    def _judge_limit(self, report: Report) -> None:
        """Say once, early in the run, if decoding is what holds it back."""
        if self._so_far is None:
            return
        self._so_far.add(Report(report.listed, seconds=report.seconds))
        if self._so_far.listed >= max(_BATCHES_JUDGED * self.threads * self._batch, 256):
            seconds, self._so_far = self._so_far.seconds, None
            decoder, on_gpu = self._folder.settings.decode, self._card is not None
            if advice := decoding_advice(seconds, self.threads, decoder, on_gpu=on_gpu):
                log.info("%s", advice)


@contextmanager
def _or_skipped(report: Report, number: int, row: Row) -> Iterator[None]:
    try:
        yield
    except Unreadable as cause:
        report.skipped.append(Skipped(number, row.id, row.label, str(cause)))


def _discard_shards(folder: JobFolder, card: str) -> int:
    """Undo what a GPU has written, in any run of this job. Returns the number of shards."""

    def discard(parts: Parts) -> list[Unit]:
        records = ((unit, parts.record(unit)) for unit in units_of(parts.counts))
        units = [unit for unit, record in records if record and report_of(record).card == card]
        for unit in units:  # No job takes another's record. Finishing removes the shard's file.
            replace(parts, job="discarded").write(unit, {"features": np.empty((0, 0))}, {})
        return units

    units = []
    if folder.settings.projector != "train" or folder.projector_path.exists():
        units += discard(folder.parts())
    if fitted_on := discard(folder.backbone_parts()):
        folder.projector_path.unlink(missing_ok=True)
        if not (folder.store / MANIFEST).exists():
            (folder.store / PROJECTOR).unlink(missing_ok=True)
    return len({*units, *fitted_on})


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


def do_units(work: Work, resources: WorkerOptions) -> Generator[Report]:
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
