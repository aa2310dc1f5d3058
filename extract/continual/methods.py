"""From a method's spec, such as fkd:top=50 or mine.py:Loss, to its name and its loss."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from extract.continual.losses import Finetune, Fkd, Lfl, Lwf
from extract.own_code import blamed, own_definition
from extract.sources.source import digest_of_file
from stream.errors import InputError, one_of
from stream.runtime.specs import split_spec, value_of, written_options

LOSSES: dict[str, Any] = {
    "first-step": Finetune,
    "finetune": Finetune,
    "lfl": Lfl,
    "lwf": Lwf,
    "fkd": Fkd,
    "joint": Finetune,
}
REFERENCES = ("first-step", "joint")  # Trained once: on the first step's identities, or on all.


@dataclass(frozen=True)
class Method:
    """One --method: a loss under a name."""

    name: str  # Also its folder's.
    loss: Callable[[], Any]  # Makes a new one for each step, so that a resumed run is the same.
    record: dict[str, Any]
    file: Path | None = None

    @property
    def usual_start(self) -> bool:
        """Whether its first step is plain training, and so the same as other such methods'."""
        return self.file is None and self.name != "joint"


def _method(spec: str) -> Method:
    base, text = split_spec(spec)
    file = None
    if ".py" in base:
        file, kind, _ = own_definition(base)
        base = base.rpartition(":")[2]
        if base in LOSSES:
            raise InputError(f"'{base}' is the name of a built-in method. Rename it in {file}.")
    else:
        kind = LOSSES[one_of("method", base, LOSSES)]
    written = written_options(spec, "method", "fkd:top=50,weight=2")
    options = {key: value_of(value) for key, value in written.items()}
    signature = inspect.signature(kind)
    try:
        signature.bind(**options)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "none"
        remedy = " It must be a class whose instances take a batch." if file else ""
        raise InputError(f"'{spec}': {error}. Its options are: {known}.{remedy}") from None
    with blamed(file):
        loss = kind(**options)
    if not callable(loss):
        raise InputError(f"'{spec}' is not a loss. Give it a method __call__(self, batch).")
    name = re.sub(r"[^\w=,.:+-]", "_", f"{base}:{text}" if options else base)
    record = {"sha256": digest_of_file(file), "options": text} if file else asdict(loss)
    return Method(name, partial(kind, **options), record, file)


def methods_named(specs: Sequence[str]) -> list[Method]:
    methods = [_method(spec) for spec in dict.fromkeys(specs or LOSSES)]
    names = [method.name.casefold() for method in methods]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two methods would share the folder '{twice[0]}'. Rename one.")
    return methods
