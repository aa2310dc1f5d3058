"""extract-features beside the usual script, on synthetic JPEGs of a photograph's size.

Contenders take turns in each round, with their models already loaded, and ratios are taken within
a round. It runs on the first GPU where there is one.
"""

import multiprocessing
import resource
import statistics
import tempfile
from collections.abc import Callable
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
from extract.images import decoded
from extract.network.devices import devices_named, fast_precision
from extract.network.projector import Output, Projector
from extract.plan import JobFolder, read_plan
from extract.settings import PRECISIONS, Resources
from extract.worker import ImageWorker, Work, in_order
from scripts.benchmarks.measuring import machine, seconds
from stream.runtime.machine import usable_threads
from stream.runtime.terminal import print_table
from stream.store.parts import units_of

Contender = Callable[[], object]
_DISTINCT = 32
_SHARE = 0.85  # The target on a GPU.
USUAL, OURS, IN_MEMORY = "usual script", "extract-features", "its model on tensors in memory"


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


def _usual(photos: Path, backbone: str, device: str, batch: int, workers: int) -> Contender:
    network = timm.create_model(backbone, pretrained=True, num_classes=0).eval().to(device)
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
        with torch.inference_mode():
            return torch.cat([network(images.to(device)).cpu() for images, _ in loader])

    return run


def _ours(photos: Path, store: Path, settings: Settings, device: str) -> tuple[ImageWorker, Work]:
    extract_features(photos, store, settings, step="prepare")
    plan = read_plan(store)
    assert plan
    job = JobFolder(store, photos, settings, plan)
    projector = Projector(torch.randn(256, plan.backbone_dim), torch.zeros(256), {})
    work = Work(job, job.parts(), Output(projector, True, "float16"), units_of(plan.counts))
    return ImageWorker(job, Resources(device, usable_threads(), None)), work


def _whole(worker: ImageWorker, work: Work) -> object:
    return list(worker.do(work))


def _in_memory(worker: ImageWorker, work: Work, paths: list[Path], device: str) -> Contender:
    pixels = (decoded(path.read_bytes(), work.folder.preprocessing, False) for path in paths)
    images = [torch.from_numpy(array).to(device) for array in pixels]
    size = worker.encoder.batch
    tasks = [partial(worker.encoder, images[n : n + size]) for n in range(0, len(images), size)]
    return lambda: list(in_order(tasks, worker.threads))


def _decoding(work: Work, paths: list[Path]) -> None:
    def decode(path: Path) -> None:
        decoded(path.read_bytes(), preprocessing, False)

    preprocessing = work.folder.preprocessing
    list(in_order((partial(decode, path) for path in paths), usable_threads()))


def _speed(folder: Path, backbone: str, precision: str, count: int, size: str, rounds: int) -> None:
    device, threads = devices_named("auto")[0], usable_threads()
    count = count or (32 * threads if device == "cpu" else 8192)
    paths = _write_photos(photos := folder / "photos", count, *map(int, size.split("x")))
    tunings = (
        [(64, threads), (8, 1), (4, 0)] if device == "cpu" else [(64, threads), (256, threads)]
    )
    contenders = {
        f"{USUAL}, batch {batch}, {workers} loaders": _usual(
            photos, backbone, device, batch, workers
        )
        for batch, workers in tunings
    }
    whole = Settings(
        backbone=backbone, projector="none", precision=precision, pretrain_share=0, test_share=0
    )
    worker, work = _ours(photos, folder / "store", whole, device)
    used = worker.encoder.precision
    contenders[OURS] = partial(_whole, worker, work)
    contenders[IN_MEMORY] = _in_memory(worker, work, paths, device)
    contenders["its reading and decoding alone"] = partial(_decoding, work, paths)
    variants = {
        f"--decode {name}": replace(whole, decode=name)
        for name in (["draft"] if device == "cpu" else ["draft", "gpu"])
    }
    for other in {"float32", fast_precision(device)} - {used}:
        variants[f"--precision {other}"] = replace(whole, precision=other)
    for name, settings in variants.items():
        contenders[f"{OURS} {name}"] = partial(
            _whole, *_ours(photos, folder / name, settings, device)
        )
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            rates[name].append(count / seconds(contender))
    rates = {name: found[1:] for name, found in rates.items()}  # The first round warms up.

    def row(name: str) -> list[str]:
        ratios = np.divide(rates[OURS], rates[name])
        spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        return [name, f"{statistics.median(rates[name]):,.1f}", spread * (name != OURS)]

    kilobytes = statistics.mean(path.stat().st_size for path in paths) / 1000
    where = "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    click.echo(
        f"{backbone} on {where}, ours in {used}; {count:,} synthetic JPEGs of {size} "
        f"({kilobytes:,.0f} kB); medians of {rounds} rounds."
    )
    print_table(["", "images/s", f"{OURS} / this"], map(row, rates), left=(0,))
    if device != "cpu":
        share = float(np.median(np.divide(rates[OURS], rates[IN_MEMORY])))
        met = "met" if share >= _SHARE else "MISSED"
        click.echo(f"The job's share of its model's rate: {share:.2f}, target {_SHARE}: {met}")


def _measured(source: Path, step: str) -> tuple[float, float]:
    settings = Settings(backbone="resnet18.a1_in1k", size=(32, 32), projector="none")
    took = seconds(
        lambda: extract_features(source, source / "store", settings, step=step, batch=32)
    )
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _memory(folder: Path) -> None:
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
            took, peak = fresh.submit(_measured, source, step).result()
        work = "the whole job" if step == "all" else "--prepare"
        rows.append([work, f"{count:,}", f"{took:.0f}", f"{peak:,.0f}"])
    click.echo("resnet18.a1_in1k at 32x32 on synthetic images, each run in a new process.")
    print_table(["", "images", "seconds", "peak MB"], rows, left=(0,))


@click.command()
@click.option("--backbone", default="resnet50.a1_in1k", show_default=True)
@click.option("--precision", type=click.Choice(PRECISIONS), default="auto", show_default=True)
@click.option("--images", default=0, help="In a round.  [default: 32 a core, or 8,192 on a GPU]")
@click.option("--photo", default="1024x768", show_default=True, help="Width and height.")
@click.option("--rounds", default=5, show_default=True)
@click.option("--memory", is_flag=True, help="Measure memory against the number of images instead.")
def main(backbone: str, precision: str, images: int, photo: str, rounds: int, memory: bool) -> None:
    """Time extract-features beside PIL, a DataLoader and eager float32 timm."""
    click.echo(machine("torch", "timm", "pillow"))
    with tempfile.TemporaryDirectory() as folder:
        if memory:
            _memory(Path(folder))
        else:
            _speed(Path(folder), backbone, precision, images, photo, rounds)


if __name__ == "__main__":
    main()
