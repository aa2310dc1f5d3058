"""How users name a head: as text, as an object, or as a `Head` that adds options to either."""

from collections.abc import Iterable, Mapping
from typing import Any

from stream.errors import InputError
from stream.runtime.specs import split_spec, value_of, written_options


class Head:
    """A head with options, for `replay`: `Head(MyLearner, name="mine", batch=64, lr=0.1)`.

    `head` is a spec such as "knn:k=5" or "file.py:Name", a learner, its class, a function that
    makes one, or a neighbour rule. `tune` gives options whose best value is sought on `pretrain`.
    """

    def __init__(
        self,
        head: object,
        /,
        *,
        name: str | None = None,
        tune: Mapping[str, Iterable[Any]] | None = None,
        **options: Any,
    ) -> None:
        self._tune = {key: list(values) for key, values in (tune or {}).items()}
        self._options, self._target = options, head
        shown = [f"{key}={value}" for key, value in options.items()]
        shown += [f"{key}={'|'.join(map(str, values))}" for key, values in self._tune.items()]
        if isinstance(head, str):
            self._target, written = split_spec(head)
            self._read(head)
            base, joiner = head, "," if written else ":"
        else:
            base, joiner = getattr(head, "__name__", type(head).__name__), ":"
        self._name = name or base + (joiner + ",".join(shown) if shown else "")
        if empty := [key for key, values in self._tune.items() if not values]:
            raise InputError(f"The head '{self._name}' gives no values to try for {empty[0]}.")

    def __repr__(self) -> str:
        return f"Head({self._name!r})"

    def _read(self, spec: str) -> None:
        for key, text in written_options(spec, "head", "knn:k=5,ties=smallest").items():
            if key in self._options or key in self._tune:
                raise InputError(f"The head '{spec}' sets {key} twice. Keep one.")
            if "|" in text:
                self._tune[key] = [value_of(part.strip()) for part in text.split("|")]
            else:
                self._options[key] = value_of(text)


def parts_of(head: Head) -> tuple[str, object, dict[str, Any], dict[str, list[Any]]]:
    """Its name in results, what it names or is, its fixed options and those to tune."""
    return head._name, head._target, dict(head._options), head._tune
