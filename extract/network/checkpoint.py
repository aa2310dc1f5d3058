"""Finding a network's weights in a checkpoint, under whatever keys and prefixes it was saved with.

Only tensors are read. Any class that the file names gets an inert stand-in, so no code is run.
"""

import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from stream.errors import InputError
from stream.runtime.progress import log

Tensors = dict[str, Tensor]
# Where timm's training script saves a network, in the order in which timm prefers them.
_TIMM_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")
_DEEPEST = 8


class _Inert:
    """Stands for a pickled object, such as a training script's options."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _content(file: Path) -> Any:
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    names = ["argparse.Namespace"]  # torch cannot list the names in a file of its older format.
    if zipfile.is_zipfile(file):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals([(_Inert, name) for name in names]):
        return torch.load(file, "cpu", weights_only=True)


def _flattened(content: object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield prefix.removesuffix(".").replace("_orig_mod.", ""), content  # torch.compile's mark.
    elif isinstance(content, Mapping) and depth < _DEEPEST:
        for key, value in content.items():
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)


def _read(file: Path) -> tuple[Tensors, str | None]:
    """Every tensor by its dotted path, and the key under which timm would look."""
    try:
        content = _content(file)
    except Exception:  # A damaged or refused pickle raises many kinds.
        content = None
    if not (tensors := dict(_flattened(content))):
        raise InputError(
            f"{file} cannot be read as plain tensors, and pickled objects are never loaded. "
            "Save the model's state_dict() as .safetensors or .pth."
        )
    return tensors, next(
        (k for k in _TIMM_KEYS if isinstance(content, dict) and k in content), None
    )


def _networks(tensors: Tensors, wanted: Tensors) -> dict[str, Tensors]:
    """The tensors below each prefix that any wanted name follows."""
    prefixes = {""}
    for path in tensors:
        words = path.split(".")
        cuts = (n for n in range(1, len(words)) if ".".join(words[n:]) in wanted)
        prefixes.update(".".join(words[:n]) + "." for n in cuts)
    return {
        prefix.removesuffix("."): {
            path.removeprefix(prefix): tensor
            for path, tensor in tensors.items()
            if path.startswith(prefix)
        }
        for prefix in sorted(prefixes)
    }


def _faults(found: Tensors, wanted: Tensors, optional: tuple[str, ...]) -> list[str]:
    """A part that the network lacks altogether, such as a head, is no fault."""
    parts = {key.partition(".")[0] for key in wanted}
    needed = [key for key in wanted if "num_batches" not in key and not key.startswith(optional)]
    spare = [key for key in found if key not in wanted and not key.startswith(optional)]
    shared = [key for key in wanted if key in found]
    return [
        *(f"it has no {key}" for key in needed if key not in found),
        *(f"{key} has no place" for key in spare if key.partition(".")[0] in parts),
        *(f"{key} has another shape" for key in shared if found[key].shape != wanted[key].shape),
    ]


def _chosen(
    file: Path, fits: dict[str, Tensors], wanted: Collection[str], usual: str | None
) -> str:
    """The place of the one network that is meant."""
    first, *others = fits
    if all(
        torch.equal(tensor, fits[other].get(key, tensor))
        for other in others
        for key, tensor in fits[first].items()
        if key in wanted
    ):
        return first
    places = ", ".join(f"'{place}'" for place in fits)
    for place in fits:
        if place.removesuffix(".module") == usual:
            log.warning("%s holds %s. Taking '%s', as timm does.", file, places, place)
            return place
    raise InputError(
        f"{file} holds {len(fits)} networks that fit: {places}. Say which, as in "
        f"--weights {file}:{max(fits)}"
    )


def load_checkpoint(
    network: nn.Module, name: str, file: Path, key: str, optional: tuple[str, ...] = ()
) -> list[str]:
    """Load `network`, which messages call `name`. Returns the names of the weights left unset.

    `key` is any part of the place to take them from, or empty. Weights whose names start with one
    of `optional` may be missing from either side.
    """
    (tensors, usual), wanted = _read(file), network.state_dict()
    networks = _networks(tensors, wanted)
    faults = {place: _faults(found, wanted, optional) for place, found in networks.items()}
    fits = {place: found for place, found in networks.items() if not faults[place]}
    if not fits:
        nearest = max(networks, key=lambda place: len(networks[place].keys() & wanted.keys()))
        raise InputError(
            f"{file} does not fit '{name}': {faults[nearest][0]} ({len(faults[nearest]):,} such "
            "faults). Name the architecture that it was saved from with --backbone."
        )
    if key:
        named = [key] if key in fits else [place for place in fits if f".{key}." in f".{place}."]
        if not named:
            places = ", ".join(f"'{place}'" if place else "its top level" for place in fits)
            raise InputError(f"{file} holds no '{name}' under '{key}'. Choose from: {places}.")
        fits = {place: fits[place] for place in named}
    place = _chosen(file, fits, wanted, usual)
    found = fits[place]
    if place:
        log.info("Weights: '%s' in %s.", place, file)
    spare = {k.partition(".")[0] for k in found if k not in wanted and not k.startswith(optional)}
    if spare:
        log.warning("'%s' has no place for these in %s: %s.", name, file, ", ".join(sorted(spare)))
    network.load_state_dict(found, strict=False)
    return [key for key in wanted if key not in found and "num_batches" not in key]
