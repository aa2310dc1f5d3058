"""extract-features beside the usual script, on synthetic JPEGs of a photograph's size.

Contenders take turns in each round, with their models already loaded, and ratios are taken within
a round. It runs on the first GPU where there is one. With --random-weights it needs no network.
"""

import multiprocessing
import resource
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import h5py
import numpy as np
import timm
import torch
from PIL import Image
from torchvision import datasets, transforms

from extract import Settings, extract_features
from extract.network.devices import devices_named, fast_precision
from extract.network.projector import Output, Projector
from extract.plan import JobFolder, read_plan
from extract.settings import PAPER_CROP, PAPER_INTERPOLATION, PAPER_SIZE, PRECISIONS, WorkerOptions
from extract.sources.source import Row
from extract.tally import Report
from extract.worker import ImageWorker, Work, in_order
from scripts.benchmarks.measuring import machine, seconds
from stream.runtime.machine import usable_threads
from stream.runtime.terminal import print_table
from stream.store.parts import units_of

Contender = Callable[[], object]
_DISTINCT = 32
_SMALL = "resnet18.a1_in1k"
_SHARE = 0.85  # The target on a GPU.
USUAL, OURS, IN_MEMORY = "usual script", "extract-features", "its model on tensors in memory"
DECODING = "its reading and decoding alone"


def _write_photos(folder: Path, count: int, width: int, height: int) -> list[Path]:
    """Coloured noise whose spectrum falls as a photograph's does, so it compresses like one."""
    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / width
    paths = [folder / f"{n % 2}/{n}.jpg" for n in range(count)]
    for n, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if n >= _DISTINCT:
            path.hardlink_to(paths[n % _DISTINCT])
            continue
        spectrum = np.fft.rfft2(rng.standard_normal((3, height, width), np.float32)) / frequency
        planes = np.fft.irfft2(spectrum, (height, width))
        mixed = planes[0] + 0.3 * planes
        pixels = (128 + 50 * (mixed - mixed.mean()) / mixed.std()).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels.transpose(1, 2, 0)).save(path, quality=90)
    return paths


def _usual(photos: Path, settings: Settings, device: str, batch: int, workers: int) -> Contender:
    network = timm.create_model(
        str(settings.backbone), pretrained=not settings.weights, num_classes=0
    )
    if settings.weights:
        network.load_state_dict(torch.load(settings.weights))
    network.eval().to(device)
    colour = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), colour]
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder(photos, transforms.Compose(steps)),
        batch,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device != "cpu",
    )

    def run() -> object:
        torch.set_num_threads(usable_threads())
        # torch's own defaults, which our workers change for as long as they exist.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            return torch.cat([network(images.to(device)).cpu() for images, _ in loader])

    return run


def _ours(photos: Path, store: Path, settings: Settings, device: str) -> tuple[ImageWorker, Work]:
    extract_features(photos, store, settings, step="prepare", device=device)
    plan = read_plan(store)
    assert plan
    folder = JobFolder(store, photos, settings, plan)
    folder.parts().announce("")  # It makes the folder for the shards.
    projector = Projector(torch.randn(256, plan.backbone_dim), torch.zeros(256), {})
    work = Work(folder, folder.parts(), Output(projector, True, "float16"), units_of(plan.counts))
    return ImageWorker(folder, WorkerOptions(device, usable_threads(), None)), work


def _whole(worker: ImageWorker, work: Work) -> object:
    return list(worker.do(work))


def _decoded(worker: ImageWorker, work: Work) -> list[list[torch.Tensor]]:
    def batch(rows: list[Row]) -> list[torch.Tensor]:
        return [image.pixels for image in worker.decoded(rows, 0, Report())]

    rows, size = (
        [row for unit in work.units for row in work.folder.rows_of(unit)],
        worker.encoder.batch,
    )
    tasks = (partial(batch, rows[n : n + size]) for n in range(0, len(rows), size))
    return list(in_order(tasks, worker.threads))


def _in_memory(worker: ImageWorker, work: Work) -> Contender:
    tasks = [partial(worker.encoder, images) for images in _decoded(worker, work)]
    return lambda: list(in_order(tasks, worker.threads))


def _random_weights(backbone: str, path: Path) -> Path:
    """Batch norm sees some noise first, so that the activations stay in float16's range."""
    torch.manual_seed(0)
    network = timm.create_model(backbone, num_classes=0)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], network)
    torch.save(network.state_dict(), path)
    return path


def _speed(
    folder: Path, whole: Settings, decoders: Sequence[str], count: int, size: str, rounds: int
) -> None:
    device, threads = devices_named("auto")[0], usable_threads()
    count = count or (32 * threads if device == "cpu" else 8192)
    paths = _write_photos(photos := folder / "photos", count, *map(int, size.split("x")))
    tunings = (
        [(64, threads), (8, 1), (4, 0)] if device == "cpu" else [(64, threads), (256, threads)]
    )
    contenders = {
        f"{USUAL}, batch {batch}, {workers} loaders": _usual(photos, whole, device, batch, workers)
        for batch, workers in tunings
    }
    worker, work = _ours(photos, folder / "store", whole, device)
    used = worker.encoder.precision
    contenders[OURS] = partial(_whole, worker, work)
    contenders[IN_MEMORY] = _in_memory(worker, work)
    contenders[DECODING] = partial(_decoded, worker, work)
    for name in decoders or (["draft"] if device == "cpu" else ["draft", "gpu"]):
        ours = _ours(photos, folder / name, replace(whole, decode=name), device)
        contenders[f"{OURS} --decode {name}"] = partial(_whole, *ours)
        contenders[f"{DECODING}, --decode {name}"] = partial(_decoded, *ours)
    for name in {"float32", fast_precision(device)} - {used}:
        ours = _ours(photos, folder / name, replace(whole, precision=name), device)
        contenders[f"{OURS} --precision {name}"] = partial(_whole, *ours)
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            rates[name].append(count / seconds(contender))
    rates = {name: found[1:] for name, found in rates.items()}  # The first round warms up.

    def row(name: str) -> list[str]:
        ratios = np.divide(rates[OURS], rates[name])
        spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        return [name, f"{statistics.median(rates[name]):,.1f}", "" if name == OURS else spread]

    kilobytes = statistics.mean(path.stat().st_size for path in paths) / 1000
    where = "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    weights = "random" if whole.weights else "the hub's"
    click.echo(
        f"{whole.backbone} with {weights} weights on {where}, ours in {used}; {count:,} "
        f"synthetic JPEGs of {size} ({kilobytes:,.0f} kB); medians of {rounds} rounds."
    )
    print_table(["", "images/s", f"{OURS} / this"], map(row, rates), left=(0,))
    if device != "cpu":
        share = float(np.median(np.divide(rates[OURS], rates[IN_MEMORY])))
        met = "met" if share >= _SHARE else "MISSED"
        click.echo(f"The job's share of its model's rate: {share:.2f}, target {_SHARE}: {met}")


def _measured(source: Path, step: str, weights: Path | None) -> tuple[float, float]:
    settings = Settings(backbone=_SMALL, weights=weights, size=(32, 32), projector="none")
    took = seconds(
        lambda: extract_features(source, source / "store", settings, step=step, batch=32)
    )
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _memory(folder: Path, weights: Path | None) -> None:
    """Lists in the CLDatasets layout that name a few small images again and again."""
    rows = []
    for step, count in (
        ("all", 5000),
        ("all", 50_000),
        ("prepare", 300_000),
        ("prepare", 3_000_000),
    ):
        source = folder / f"{step}-{count}"
        paths = _write_photos(source / "data", _DISTINCT, 64, 48)
        names = np.array([str(path.relative_to(source / "data")) for path in paths], "S")
        (source / "order_files").mkdir()
        for name, values in (("image_paths", names), ("labels", np.arange(712))):
            with h5py.File(source / f"order_files/train_{name}.hdf5", "w") as file:
                file["store_list"] = np.resize(values, count)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            took, peak = fresh.submit(_measured, source, step, weights).result()
        work = "the whole job" if step == "all" else "--prepare"
        rows.append([work, f"{count:,}", f"{took:.0f}", f"{peak:,.0f}"])
    click.echo(f"{_SMALL} at 32x32 on synthetic images, each run in a new process.")
    print_table(["", "images", "seconds", "peak MB"], rows, left=(0,))


@click.command()
@click.option("--backbone", default="resnet50.a1_in1k", show_default=True)
@click.option("--precision", type=click.Choice(PRECISIONS), default="auto", show_default=True)
@click.option("--images", default=0, help="In a round.  [default: 32 a core, or 8,192 on a GPU]")
@click.option("--photo", default="1024x768", show_default=True, help="Width and height.")
@click.option("--rounds", default=5, show_default=True)
@click.option("--memory", is_flag=True, help="Measure memory against the number of images instead.")
@click.option("--random-weights", is_flag=True, help="Download nothing.")
@click.option(
    "--decode",
    "decoders",
    type=click.Choice(["draft", "gpu"]),
    multiple=True,
    help="A decoder to time beside 'exact'.  [default: all that the device has]",
)
def main(
    *,
    backbone: str,
    precision: str,
    images: int,
    photo: str,
    rounds: int,
    memory: bool,
    random_weights: bool,
    decoders: tuple[str, ...],
) -> None:
    """Time extract-features beside PIL, a DataLoader and eager float32 timm."""
    click.echo(machine("torch", "timm", "pillow"))
    backbone = _SMALL if memory else backbone
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights = _random_weights(backbone, folder / "random.pth") if random_weights else None
        if memory:
            _memory(folder, weights)
            return
        settings = Settings(
            backbone=backbone,
            weights=weights,
            size=PAPER_SIZE,
            crop=PAPER_CROP,
            interpolation=PAPER_INTERPOLATION,
            precision=precision,
            projector="none",
            pretrain_share=0,
            test_share=0,
        )
        _speed(folder, settings, decoders, images, photo, rounds)


if __name__ == "__main__":
    main()
