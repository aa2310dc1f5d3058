"""How heads and training methods are written: NAME:key=value,... or FILE.py:NAME:key=value,..."""

import ast
import re
import warnings

from stream.errors import InputError

_FILE_SPEC = re.compile(r"(.+?\.py(?::\w+)?)(?:[:,](.*))?", re.DOTALL)


def split_spec(spec: str) -> tuple[str, str]:
    """NAME or FILE.py:NAME, and the options as they were written."""
    if match := _FILE_SPEC.fullmatch(spec.strip()):
        return match[1], match[2] or ""
    name, _, written = spec.strip().partition(":")
    return name.strip(), written


def written_options(spec: str, kind: str, example: str) -> dict[str, str]:
    """Each option's text. `kind` is the flag that takes such specs, and `example` is one."""
    options: dict[str, str] = {}
    for item in filter(str.strip, split_spec(spec)[1].split(",")):
        key, equals, text = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise InputError(
                f"In the {kind} '{spec}', '{item}' is not key=value. Write options as in "
                f"'{example}', and give each {kind} its own --{kind}."
            )
        if key in options:
            raise InputError(f"The {kind} '{spec}' sets {key} twice. Keep one.")
        options[key] = text
    return options


def value_of(text: str) -> object:
    """A number, True, False, None or quoted text; anything else stays as it was typed."""
    if text in ("true", "false"):
        return text == "true"
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
