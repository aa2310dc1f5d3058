"""One step of training, and embedding a set. An epoch's randomness depends on its number alone."""

import copy
import io
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from extract.continual.losses import Batch
from extract.continual.model import FORMAT, Model, TrainableBackbone
from extract.continual.options import Recipe
from extract.continual.readers import Numbers, RowReader, read_ahead
from extract.network.devices import check_features
from stream.errors import InputError
from stream.runtime.atomic import replacing
from stream.runtime.formats import NewerFormat, check_format
from stream.runtime.progress import progress

CHECKPOINT_SECONDS = 60.0
COMPARISON_SECONDS = 5.0  # Between batches of a GPU's embeddings that the CPU repeats.
_COMPARED_ROWS = 4  # Of such a batch.


@dataclass(frozen=True)
class StepRows:
    """One step's rows. `labels` covers all the training rows, and is -1 for other steps'."""

    reader: RowReader
    labels: Numbers
    seed: int
    number: int  # From 1.
    title: str


def reseed(*key: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def rate_share(recipe: Recipe, done: int, updates: int) -> float:
    """The share of the learning rate to use after `done` of a step's `updates`."""
    rising = min(1, (done + 1) / max(1, recipe.warmup * updates))
    falling = (1 + math.cos(math.pi * done / updates)) / 2 if recipe.schedule == "cosine" else 1
    return rising * falling


def _erased(pixels: Tensor, chance: float) -> Tensor:
    """Blanks a rectangle whose sides are 15% to 60% of the image's."""
    inside = []
    for side in pixels.shape[1:3]:
        length = side * (0.15 + 0.45 * torch.rand(len(pixels), 1))
        offsets = torch.arange(side) + 0.5 - (side - length) * torch.rand(len(pixels), 1)
        inside.append((offsets >= 0) & (offsets < length))
    inside[0] &= torch.rand(len(pixels), 1) < chance
    ys, xs = (mask.to(pixels.device) for mask in inside)
    return pixels.masked_fill((ys[:, :, None] & xs[:, None, :])[..., None], 0)


def augmented(pixels: Tensor, recipe: Recipe) -> Tensor:
    """Standardised images (n, height, width, 3), flipped, shifted and erased at random.

    The whole batch is done at once, on its device. A shift repeats the edge.
    """
    n, height, width, _ = pixels.shape
    if recipe.flip or recipe.shift:
        moves = torch.randint(-recipe.shift, recipe.shift + 1, (2, n, 1))
        ys = (torch.arange(height) + moves[0]).clamp(0, height - 1)
        xs = (torch.arange(width) + moves[1]).clamp(0, width - 1)
        if recipe.flip:
            xs = torch.where(torch.rand(n, 1) < 0.5, xs.flip(1), xs)
        lines = ((ys + height * torch.arange(n)[:, None]) * width).to(pixels.device)
        places = lines[:, :, None] + xs.to(pixels.device)[:, None, :]
        pixels = pixels.reshape(-1, 3).index_select(0, places.flatten()).view(pixels.shape)
    return _erased(pixels, recipe.erase) if recipe.erase else pixels


@dataclass(frozen=True)
class Trainer:
    """Makes, trains and runs an experiment's models on one device.

    On a GPU, samples of the embeddings are made again on the CPU, and a difference is a `Mismatch`.
    """

    recipe: Recipe
    backbone: TrainableBackbone
    device: str
    background: Executor | None  # Reads the next batch meanwhile.

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def new_model(self, seed: int) -> Model:
        reseed(seed)
        model = Model(self.backbone, self.recipe)
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[no-any-return,call-overload]

    def _inputs(self, values: NDArray[Any], *, augment: bool) -> Tensor:
        inputs = torch.from_numpy(values).to(self.device)
        if inputs.ndim == 2:
            return inputs
        mean, std = (  # A whole line of pixels each, which vectorises where three values do not.
            255 * torch.tensor([c] * inputs.shape[2], device=self.device)
            for c in (self.backbone.mean, self.backbone.std)
        )
        pixels = (inputs.float() - mean) / std
        return (augmented(pixels, self.recipe) if augment else pixels).permute(0, 3, 1, 2)

    def _optimiser(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        recipe = self.recipe
        shared: dict[str, Any] = {"lr": 0.0, "weight_decay": recipe.weight_decay, "fused": True}
        if recipe.optimiser == "adam":
            return torch.optim.Adam(parameters, betas=(recipe.momentum, 0.999), **shared)
        shared["fused"] = False  # The fused form cannot skip a parameter that has no gradient.
        return torch.optim.SGD(parameters, momentum=recipe.momentum, foreach=True, **shared)

    def fit(self, model: Model, loss_kind: Callable[[], Any], step: StepRows, saved: Path) -> None:
        """Train one step. `saved` holds the state after its latest epoch, to resume from."""
        recipe, rows = self.recipe, np.flatnonzero(step.labels >= 0)
        reseed(step.seed, step.number)
        model.begin_step(int(step.labels.max()) + 1)
        old = copy.deepcopy(model).eval().requires_grad_(False) if step.number > 1 else None
        loss_of = loss_kind()
        trained = nn.ModuleList([model])
        if isinstance(loss_of, nn.Module):
            trained.append(loss_of)
        optimiser = self._optimiser(list(trained.to(self.device).train().parameters()))
        first = _restored(saved, trained, optimiser) if saved.exists() else 0
        count = min(-(-len(rows) // recipe.batch), len(rows) // 2)  # Batch norm needs two rows.
        rate = recipe.lr if step.number == 1 else recipe.later_lr
        latest = time.monotonic()
        with progress(step.title, (recipe.epochs - first) * len(rows)) as task:
            for epoch in range(first, recipe.epochs):
                reseed(step.seed, step.number, epoch + 1)
                batches = np.array_split(rows[torch.randperm(len(rows)).numpy()], count)
                total = torch.zeros((), device=self.device)
                for n, (read, values) in enumerate(
                    read_ahead(step.reader, batches, self.background)
                ):
                    if len(read) < 2:
                        continue
                    share = rate_share(recipe, epoch * count + n, recipe.epochs * count)
                    optimiser.param_groups[0]["lr"] = rate * share
                    labels = torch.from_numpy(step.labels[read]).to(self.device)
                    batch = Batch(
                        self._inputs(values, augment=True), labels, step.number, model, old
                    )
                    loss = _checked(loss_of(batch), step)
                    optimiser.zero_grad()
                    loss.backward()
                    optimiser.step()
                    total += loss.detach()
                    task.advance(len(read))
                if not total.isfinite():
                    raise InputError(
                        f"{step.title}: the loss is not finite in epoch {epoch + 1}. Lower "
                        "--lr or the method's weight, and train into another folder."
                    )
                task.status = f"loss {float(total) / count:.3f}"
                task.advance(0)
                if time.monotonic() - latest >= CHECKPOINT_SECONDS:
                    self._check_trained(model, step, rows)
                    _save(saved, epoch + 1, trained, optimiser)
                    latest = time.monotonic()
        self._check_trained(model, step, rows)

    def _check_trained(self, model: Model, step: StepRows, rows: Numbers) -> None:
        """Before weights from a GPU are saved: compare a batch of the step's rows with the CPU."""
        if self.on_gpu:
            _, values = step.reader.read(rows[:: -(-len(rows) // self.recipe.batch)])
            if len(values):
                found = self._embedded(model.eval(), values)
                self._compare(found, model.cpu_copy(), values, step.title)
                model.train()

    def _embedded(self, model: Model, values: NDArray[Any]) -> Tensor:
        """One batch's embeddings (n, dim), on the CPU."""
        with torch.no_grad():
            batch = self._inputs(values, augment=False)
            embeddings = model.embed(batch)
            if self.recipe.mirror and batch.ndim == 4:
                embeddings += model.embed(batch.flip(3))
        return embeddings.cpu()

    def _compare(self, found: Tensor, reference: Model, values: NDArray[Any], what: str) -> None:
        """Embed rows from the batch's start to its end again, with the CPU's `reference`."""
        sample = np.unique(np.linspace(0, len(values) - 1, _COMPARED_ROWS).astype(np.int64))
        wanted = replace(self, device="cpu")._embedded(reference, values[sample])
        check_features(found[torch.from_numpy(sample)], wanted, self.recipe.precision, what)

    def embeddings(
        self, model: Model, reader: RowReader, rows: Numbers, what: str
    ) -> Iterator[NDArray[Any]]:
        """The rows' embeddings, a batch at a time. `what` names them in a `Mismatch`.

        On a GPU the first batch is compared, the last, and one every few seconds between them.
        """
        model.eval()
        reference, due = model.cpu_copy() if self.on_gpu else None, time.monotonic()
        batches = np.split(rows, range(self.recipe.batch, len(rows), self.recipe.batch))
        for number, (_, values) in enumerate(read_ahead(reader, batches, self.background), 1):
            found = self._embedded(model, values)
            if reference is not None and (time.monotonic() >= due or number == len(batches)):
                self._compare(found, reference, values, what)
                due = time.monotonic() + COMPARISON_SECONDS
            yield found.numpy()


def _checked(loss: object, step: StepRows) -> Tensor:
    if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
        raise InputError(
            f"{step.title}: a loss must return one number as a tensor with a gradient, such as "
            "cross_entropy(batch.logits, batch.labels)."
        )
    return loss


def _save(path: Path, epochs: int, trained: nn.Module, optimiser: torch.optim.Optimizer) -> None:
    state = {"weights": trained.state_dict(), "optimiser": optimiser.state_dict()}
    content = io.BytesIO()
    torch.save({"format": FORMAT, "epochs": epochs} | state, content)
    with replacing(path) as temporary:  # torch would hide a full disk's OSError in its own error.
        temporary.write_bytes(content.getbuffer())


@contextmanager
def _reading_checkpoint(path: Path) -> Iterator[None]:
    try:
        yield
    except (NewerFormat, FileNotFoundError, torch.OutOfMemoryError):
        raise
    except Exception:  # torch raises many kinds.
        raise InputError(
            f"{path} is damaged, or is not from train-continual. Move it away, and run the command "
            "again."
        ) from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The state that `_save` wrote. Any other file is refused."""
    with _reading_checkpoint(path):
        state = torch.load(path, "cpu", weights_only=True)
        check_format(path, state["format"], FORMAT)
        return {key: state[key] for key in ("epochs", "weights", "optimiser")}


def _restored(path: Path, trained: nn.Module, optimiser: torch.optim.Optimizer) -> int:
    """Load a checkpoint, and return how many epochs it has done."""
    state = read_checkpoint(path)
    with _reading_checkpoint(path):
        trained.load_state_dict(state["weights"])
        optimiser.load_state_dict(state["optimiser"])
        return int(state["epochs"])
