"""The optional dependencies, and what to tell a user who lacks one. None is imported here."""

import shlex
import sys
from importlib.util import find_spec

from stream.errors import InputError

_MODULES = {
    "extract": ("torch", "torchvision", "timm", "safetensors", "PIL"),
    "faiss": ("faiss",),
    "gpu": ("torch", "triton"),
    "cuda": ("torch", "triton"),
    "transformers": ("transformers",),
    "cluster": ("distributed",),
    "libsvm": ("sklearn",),
}


def missing(extra: str) -> list[str]:
    return [name for name in _MODULES[extra] if find_spec(name) is None]


def remedy(extra: str) -> str:
    """Only this environment's pip sees the installed project: another would look up its name."""
    pip = f"{shlex.quote(sys.executable)} -m pip"
    return f"Install the '{extra}' extra: {pip} install 'replay-stream[{extra}]'"


def require(extra: str, purpose: str) -> None:
    if absent := missing(extra):
        raise InputError(f"{purpose} needs {', '.join(absent)}. {remedy(extra)}")
