"""experiment.json: what was trained and how, so that a rerun continues the same experiment."""

import json
from pathlib import Path
from typing import Any

from extract.settings import changes
from stream.errors import InputError
from stream.importers.experiment import FORMAT, RECORD, read_record
from stream.runtime.atomic import discard_partials, locked, replacing

_CHANGED = {
    "recipe": "another --{option}",
    "data": "another {name}",
    "methods": "other code or options for the method '{name}'",
    "evals": "another set as '{name}'",
}


def update_record(folder: Path, now: dict[str, Any]) -> None:
    """Methods, seeds and scored sets may be added to an experiment. Nothing else may change."""
    now = json.loads(json.dumps({"format": FORMAT} | now))
    with locked(folder, wait=True):
        before = read_record(folder)
        if "recipe" not in before and any(folder.glob("[!.]*")):
            raise InputError(f"{folder} holds other files. Choose a new or an empty folder.")
        for part, described in _CHANGED.items():
            earlier = before.get(part, {})
            if changed := [name for name in changes(earlier, now[part]) if name in earlier]:
                other = described.format(name=changed[0], option=changed[0].replace("_", "-"))
                raise InputError(
                    f"{folder} was begun with {other}. Run it as it was begun "
                    f"(see {RECORD} there), or choose another folder."
                )
            now[part] = earlier | now[part]
        runs = before.get("runs", {})
        now["runs"] = runs | {n: max(count, runs.get(n, 0)) for n, count in now["runs"].items()}
        now["separate_ids"] = sorted({*before.get("separate_ids", []), *now["separate_ids"]})
        discard_partials(folder / RECORD)
        if now != before:
            with replacing(folder / RECORD) as temporary:
                temporary.write_text(json.dumps(now, indent=1) + "\n")
