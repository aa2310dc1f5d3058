"""What decides a store's rows and features, apart from what only decides how fast they come."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from extract.sources.columns import ROLE_NAMES
from extract.sources.source import digest_of_file
from stream.errors import InputError, one_of, whole_number
from stream.runtime.user_code import file_and_name
from stream.store.times import TIME_FORMATS

INTERPOLATIONS = ("bilinear", "bicubic")
DECODERS = ("exact", "draft", "gpu")
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
POOLINGS = ("pooled", "cls", "mean")
DTYPES = ("float16", "float32")
_MAX_SIDE = 4096


def check_share(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} must be a share from 0 to 1, such as 0.1, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the `extract-features` option of the same name. A job resumes only under the
    settings that it began with. The defaults are the recipe of Prabhu et al. 2023.
    """

    backbone: str = "resnet50.tv2_in1k"
    weights: str | os.PathLike[str] | None = None  # FILE, or FILE:KEY.
    pooling: str | None = None
    size: tuple[int, int] | None = None  # Height and width.
    crop: float | None = 0.875  # None stretches the whole image to `size`.
    interpolation: str = "bilinear"
    decode: str = "exact"
    precision: str = "auto"
    projector: str | os.PathLike[str] = "train"  # "train", "none" or a file.
    dim: int = 256
    epochs: int | None = None
    normalise: bool = True
    dtype: str = "float16"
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
            if (value := getattr(self, name)) is not None:
                check_share(name, value)
                object.__setattr__(self, name, float(value))
        if self.crop is not None and self.crop < 0.1:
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


def is_own_code(backbone: str) -> bool:
    return backbone.endswith(".py") or ".py:" in backbone


def recorded(settings: Settings) -> dict[str, Any]:
    """The settings as JSON holds them, with a file known by its content and not by its place."""

    def by_content(file: Path, name: str = "") -> str:
        return f"sha256:{digest_of_file(file)}:{name}".removesuffix(":")

    fields = asdict(settings) | {"size": settings.size and list(settings.size)}
    if is_own_code(settings.backbone):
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
