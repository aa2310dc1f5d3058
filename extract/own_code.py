"""A backbone or a data set from the user's own code, given as FILE.py:NAME."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from stream.errors import InputError
from stream.runtime.user_code import code_digest, defined_in, file_and_name, run_file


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


def returned_by(address: str, seed: int) -> tuple[object, str]:
    """What NAME returns, and a digest of its file and the user's modules it imports."""
    file, name = file_and_name(address)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        with blamed(file):
            module = run_file(file)
        make = defined_in(module, name)
        if isinstance(make, nn.Module) or not callable(make):
            raise InputError(f"'{name}' in {file} is not a class or function. Name one.")
        try:
            with blamed(file):
                made = make()
        except TypeError as error:
            raise InputError(f"{address} must need no arguments ({error}).") from None
    return made, code_digest(module)
