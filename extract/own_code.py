"""A backbone or a data set from the user's own code, given as FILE.py:NAME."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stream.errors import InputError
from stream.runtime.user_code import defined_in, file_and_name, run_file


@contextmanager
def blamed(file: Path | None) -> Iterator[None]:
    """Reports a failure that passed through `file` with the traceback from there on."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(file):
            frames = frames.tb_next
        if file is None or (frames is None and not isinstance(error, SyntaxError)):
            raise
        lines = traceback.format_exception(type(error), error, frames)
        raise InputError(f"{file} failed:\n{''.join(lines).rstrip()}") from None


def own_definition(address: str) -> tuple[Path, Any, str]:
    """The file, what NAME is in it, and the digest of that code."""
    file, name = file_and_name(address)
    with blamed(file):
        module, digest = run_file(file)
    if isinstance(found := defined_in(module, name), nn.Module) or not callable(found):
        raise InputError(f"'{name}' in {file} is not a class or function. Name one.")
    return file, found, digest


def returned_by(address: str, seed: int) -> tuple[object, str]:
    """What NAME returns, and that digest."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        file, make, digest = own_definition(address)
        try:
            with blamed(file):
                return make(), digest
        except TypeError as error:
            raise InputError(f"{address} must need no arguments ({error}).") from None
