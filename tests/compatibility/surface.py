"""The public surface as a set of facts. Run this module to add the new ones to surface.txt."""

import dataclasses
import importlib
import inspect
import tomllib
from pathlib import Path

import click

from replay_stream_commands import MODULES

ROOT = Path(__file__).resolve().parents[2]
PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = "stream", "extract", "evaluators", "evaluators.identity"
RETURNED = "Store", "Split", "Run", "Result"  # Users read these, and do not construct them.


def of_signature(name, function):
    yield f"{name}()"
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        stars = {given.VAR_POSITIONAL: "*", given.VAR_KEYWORD: "**"}.get(given.kind, "")
        default = "" if given.default is given.empty else f"={given.default!r}"
        if given.kind not in (given.POSITIONAL_ONLY, given.VAR_POSITIONAL):
            yield f"{name}({stars}{'' if stars else given.name}{default})"
        if given.kind not in (given.KEYWORD_ONLY, given.VAR_KEYWORD):
            yield f"{name}(argument {place}: {stars}{given.name}{default})"


def of_members(name, kind):
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in {*fields, *dir(kind)}:
        value = inspect.getattr_static(kind, member, None)
        if member.startswith("_"):
            if member in ("__len__", "__getitem__", "__contains__"):
                yield f"{name}.{member}"
        elif inspect.isfunction(value):
            facts = of_signature(f"{name}.{member}", value)
            yield from (fact for fact in facts if "self)" not in fact)
        else:
            yield f"{name}.{member}"


def of_package(package):
    module = importlib.import_module(package)
    for short in module.__all__:
        name, thing = f"{package}.{short}", getattr(module, short)
        if inspect.isclass(thing) and issubclass(thing, Exception):
            yield f"{name} is a {thing.__base__.__name__}"
            continue
        if short not in RETURNED:
            yield from of_signature(name, thing)
        if inspect.isclass(thing):
            yield from of_members(name, thing)


def of_command(name, command):
    yield name
    for word, inner in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {word}", inner)
    arguments = [given for given in command.params if isinstance(given, click.Argument)]
    for given in command.params:
        info = given.to_info_dict()
        if given in arguments:
            lines = [f"{name} argument {arguments.index(given)}: {given.name}"]
        else:
            value = "" if given.is_flag else " VALUE"
            lines = [f"{name} {flag}{value}" for flag in (*given.opts, *given.secondary_opts)]
        yield from lines
        traits = ["repeats"] * (given.multiple or given.nargs == -1) + ["required"] * given.required
        traits += [f"takes {choice}" for choice in info["type"].get("choices", ())]
        if info["default"] is not None and info["default"] is not False:
            traits.append(f"defaults to {info['default']}")
        yield from (f"{lines[0]}, {trait}" for trait in traits)


def of_specs():
    """What users name in text, and what their own losses are handed."""
    from evaluators.heads.catalogue import BUILT_IN
    from extract.continual.losses import Batch
    from extract.continual.methods import LOSSES

    for flag, kinds in (("--head", BUILT_IN), ("--method", LOSSES)):
        for name, kind in kinds.items():
            yield f"{flag} {name}"
            yield from (f"{flag} {name}:{f.name}={f.default}" for f in dataclasses.fields(kind))
    yield from of_members("a loss's batch", Batch)


def current():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].keys() - {"test", "test-gpu", "benchmark"}
    facts = {f"extra {name}" for name in extras} | set(of_specs())
    for package in PACKAGES:
        facts |= set(of_package(package))
    for name, entry in project["scripts"].items():
        module = importlib.import_module(MODULES[entry.partition(":")[2]])
        facts |= set(of_command(name, module.main))
    return facts


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted(pinned() | current())))
