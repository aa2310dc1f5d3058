"""Dividing the training identities into disjoint steps."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream.errors import InputError
from stream.importers.identities import JUNK, identity_key, is_junk
from stream.importers.text import text_lines
from stream.runtime.progress import log

Steps = list[NDArray[np.int64]]  # Each step's identities, as ascending indices into all of them.


def seeded_steps(identities: NDArray[Any], steps: int, seed: int) -> Steps:
    real = np.flatnonzero([not is_junk(label) for label in identities])
    if len(real) < 2 * steps:
        raise InputError(
            f"{len(real)} training identities cannot fill {steps} steps with two or more each. "
            "Lower --steps, or check that the source has a folder or label for each identity."
        )
    order = np.random.RandomState(seed).permutation(real)  # Its stream never changes.
    return [np.sort(step) for step in np.array_split(order, steps)]


def listed_steps(identities: NDArray[Any], path: Path) -> Steps:
    """The steps that a file lists as lines `label: [id, id, ...]`, as CRL-person's do."""
    index = {identity_key(label): n for n, label in enumerate(identities)}
    steps: Steps = []
    taken = set()
    for number, line in text_lines(path):
        place = f"{path}, line {number}"
        match = re.fullmatch(r"[^:\[]*:\s*\[(.*)\][\s,;\"]*", line)
        if not (match or steps or re.search(r"[\[\]]|[0-9][,; ]+[0-9]", line)):  # A title.
            continue
        names = [name.strip().strip("'\"") for name in re.split("[,;]", match[1])] if match else []
        keys = [identity_key(name) for name in names if name]
        if len(keys) < 2:
            raise InputError(f"{place} lists no step. Write two or more ids, as in '0: [12, 57]'.")
        for key in keys:
            if key not in index:
                raise InputError(f"{place}: '{key}' is not a training identity. Remove it.")
            if key in taken:
                raise InputError(f"{place}: '{key}' is listed twice. Steps must be disjoint.")
            taken.add(key)
        steps.append(np.sort([index[key] for key in keys]))
    if not steps:
        raise InputError(f"{path} is empty. Write a line for each step, as in '0: [12, 57]'.")
    if left := len(set(index) - taken - {str(JUNK)}):
        log.warning("%d training identities are in no step of %s, and are left out.", left, path)
    return steps
