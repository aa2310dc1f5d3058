"""What decides a store's rows and features, apart from what only decides how fast they come."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Final, Literal

from extract.sources.columns import ROLE_NAMES
from extract.sources.source import digest_of_file, is_own_code
from stream.errors import InputError, one_of, whole_number
from stream.runtime.user_code import file_and_name
from stream.store.times import TIME_FORMATS

AUTO: Final = "auto"  # The backbone's own.
PAPER_BACKBONE, PAPER_SIZE = "resnet50.tv2_in1k", (224, 224)
PAPER_CROP, PAPER_INTERPOLATION = 0.875, "bilinear"
INTERPOLATIONS = (AUTO, "bilinear", "bicubic")
DECODERS = ("exact", "draft", "gpu")
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
POOLINGS = ("pooled", "cls", "mean")
DTYPES = ("float16", "float32")
_MAX_SIDE = 4096


def check_share(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} must be a share from 0 to 1, such as 0.1, not {value!r}.")


def _colours(name: str, given: Any) -> tuple[float, ...]:
    values = [given] if isinstance(given, Real) else list(given)
    least = 1e-6 if name == "std" else -1
    if len(values) not in (1, 3) or not all(
        isinstance(v, Real) and least <= float(v) <= 1 for v in values
    ):
        raise InputError(
            f"{name} must be one number or three, on the scale of pixels from 0 to 1, such as 0.5, "
            f"not {given!r}."
        )
    return tuple(map(float, values)) * (3 // len(values))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the `extract-features` option of the same name. A job resumes only under the
    settings that it began with. A backbone that is named gets its own size, crop, interpolation
    and colours. With none, the defaults are the recipe of Prabhu et al. 2023.
    """

    backbone: str | None = None
    weights: str | os.PathLike[str] | None = None  # FILE, or FILE:KEY.
    pooling: str | None = None
    size: tuple[int, int] | None = None  # Height and width.
    crop: float | Literal["auto"] | None = AUTO  # None stretches the whole image to `size`.
    interpolation: str = AUTO
    mean: float | Sequence[float] | None = None  # Of pixels from 0 to 1: one value, or R, G and B.
    std: float | Sequence[float] | None = None
    decode: str = "exact"
    precision: str = "auto"
    projector: str | os.PathLike[str] = "train"  # "train", "none" or a file.
    dim: int = 256
    epochs: int | None = None
    normalise: bool = True
    dtype: str = "float16"
    layout: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    time_format: str | None = None
    shuffle: bool = False
    pretrain_share: float | None = None
    test_share: float | None = None
    seed: int = 0
    shard_rows: int | None = None

    def __post_init__(self) -> None:
        one_of("interpolation", self.interpolation, INTERPOLATIONS)
        one_of("decoder", self.decode, DECODERS)
        one_of("precision", self.precision, PRECISIONS)
        one_of("dtype", self.dtype, DTYPES)
        if self.pooling is not None:
            one_of("pooling", self.pooling, POOLINGS)
        if self.time_format is not None:
            one_of("time format", self.time_format, TIME_FORMATS)
        for role in self.columns:
            one_of("column role", role, ROLE_NAMES)
        for name, least in (("dim", 1), ("epochs", 1), ("seed", 0), ("shard_rows", 1)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
        for name in ("crop", "pretrain_share", "test_share"):
            if (value := getattr(self, name)) is not None and (name, value) != ("crop", AUTO):
                check_share(name, value)
                object.__setattr__(self, name, float(value))
        for name in ("mean", "std"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _colours(name, value))
        if isinstance(self.crop, float) and self.crop < 0.1:
            raise InputError(
                f"crop is the share of a side to keep, from 0.1 to 1, not {self.crop}."
            )
        if self.size is not None:
            sides = self.size if isinstance(self.size, tuple | list) else (self.size, self.size)
            object.__setattr__(self, "size", tuple(whole_number("size", s, 1) for s in sides))
            if len(sides) != 2 or max(sides) > _MAX_SIDE:
                raise InputError(f"size must be a height and a width of up to {_MAX_SIDE} pixels.")
        if self.dim > 2**14:
            raise InputError(f"dim is {self.dim:,}, and the limit is {2**14:,}.")


def projector_file(settings: Settings) -> Path | None:
    return None if settings.projector in ("train", "none") else Path(settings.projector)


def weights_file(settings: Settings) -> tuple[Path, str] | None:
    """The file of --weights FILE[:KEY], and the key or an empty text."""
    if settings.weights is None:
        return None
    file, _, key = str(settings.weights).rpartition(":")
    if Path(settings.weights).is_file():
        return Path(settings.weights), ""
    if Path(file).is_file():
        return Path(file), key
    raise InputError(f"{settings.weights} is not a file. Check the path given for --weights.")


def recorded(settings: Settings) -> dict[str, Any]:
    """The settings as JSON holds them, with a file known by its content and not by its place."""

    def by_content(file: Path, name: str = "") -> str:
        return f"sha256:{digest_of_file(file)}:{name}".removesuffix(":")

    fields = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(settings).items()}
    if settings.backbone and is_own_code(settings.backbone):
        fields["backbone"] = by_content(*file_and_name(settings.backbone))
    if weights := weights_file(settings):
        fields["weights"] = by_content(*weights)
    if projector := projector_file(settings):
        if not projector.is_file():
            raise InputError(
                f"{projector} is not a file. Check the path given for --projector, or give "
                "'train' or 'none'."
            )
        fields["projector"] = by_content(projector)
    return fields


def migrated(before: Mapping[str, Any], now: Mapping[str, Any]) -> Mapping[str, Any]:
    """A job's record in today's form. One without a layout has the paper's values where unset."""
    if "layout" in before:
        return before
    paper = {"backbone": PAPER_BACKBONE, "crop": PAPER_CROP, "interpolation": PAPER_INTERPOLATION}
    unset = {n: now[n] for n in paper if before.get(n) == paper[n] and now[n] in (None, AUTO)}
    return {**before, **unset, "layout": now["layout"]}  # The fingerprint covers the layout.


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The options whose recorded values differ."""
    return [name for name, value in now.items() if before.get(name) != value]


def flag(name: str) -> str:
    return "--column" if name == "columns" else f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class WorkerOptions:
    """What a job runs on. It may differ from run to run, and between the parts of one job."""

    device: str  # "auto", "cpu", "cuda" or "cuda:N".
    threads: int
    batch: int | None
