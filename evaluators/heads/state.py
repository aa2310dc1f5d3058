"""Checkpoints for built-in learners, whose state is arrays, numbers and other such learners."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


class ArrayState:
    """Saves the attributes whose names start with an underscore, and `updates`."""

    def _state(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k.startswith("_") or k == "updates"}

    def state_dict(self) -> dict[str, NDArray[Any]]:
        state: dict[str, NDArray[Any]] = {}
        for name, value in self._state().items():
            if isinstance(value, ArrayState):
                state |= {f"{name}.{key}": inner for key, inner in value.state_dict().items()}
            elif isinstance(value, np.random.Generator):
                state[name] = np.array(json.dumps(value.bit_generator.state))
            elif not callable(value):
                state[name] = np.asarray(value)
        return state

    def load_state_dict(self, state: Mapping[str, NDArray[Any]]) -> None:
        for name, value in self._state().items():
            if isinstance(value, ArrayState):
                inner = {
                    k.partition(".")[2]: v for k, v in state.items() if k.startswith(f"{name}.")
                }
                value.load_state_dict(inner)
            elif isinstance(value, np.random.Generator):
                value.bit_generator.state = json.loads(state[name].item())
            elif not callable(value):
                setattr(self, name, state[name] if state[name].ndim else state[name].item())


def with_room(table: NDArray[Any], rows: int, width: int) -> NDArray[Any]:
    """`table`, or a longer copy padded with zeros: a learner is not told how many classes come."""
    if rows <= len(table):
        return table
    longer = np.zeros((max(rows, 2 * len(table)), width), table.dtype)
    if len(table):
        longer[: len(table)] = table
    return longer
