"""Which cards there are and whether torch could use them, without the seconds of importing it."""

import ctypes
import re
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from stream.runtime import extras

_LEAST_TRITON = 3, 3
_MAJOR, _MINOR, _PROCESSORS = 75, 76, 16  # The driver's numbers for a device's attributes.


class Card(NamedTuple):
    """A GPU that this process may use."""

    number: int  # As in torch's `cuda:0`.
    name: str
    capability: tuple[int, int]
    processors: int

    @property
    def speedup(self) -> float:
        """Its exact search's pace over that of two CPU cores, going by its class.

        These are not measurements. From sm_80 on they are half of a multiprocessor's peak rate of
        float16 products summed in float32. Before it, Triton uses no tensor cores.
        """
        if self.capability < (8, 0):
            return 0.07 * self.processors
        if self.capability == (8, 0):  # A100
            return 0.9 * self.processors
        if self.capability[0] in (9, 10):  # H100, B200
            return 1.8 * self.processors
        return 0.3 * self.processors


class CudaDriver(NamedTuple):
    version: int  # Of CUDA, such as 12040 for 12.4.
    cards: list[Card]


def driver() -> CudaDriver | None:
    """What the NVIDIA driver says, or None if there is none."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def asked(function: str, *arguments: int) -> int:
        """The number that a function gives through its first argument, or 0 if it fails."""
        answer = ctypes.c_int(0)
        return 0 if getattr(cuda, function)(ctypes.pointer(answer), *arguments) else answer.value

    def card(number: int) -> Card:
        device, name = asked("cuDeviceGet", number), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor, processors = (
            asked("cuDeviceGetAttribute", which, device) for which in (_MAJOR, _MINOR, _PROCESSORS)
        )
        return Card(number, name.value.decode(errors="replace"), (major, minor), processors)

    count = 0 if cuda.cuInit(0) else asked("cuDeviceGetCount")  # 0 is success.
    return CudaDriver(asked("cuDriverGetVersion"), [card(number) for number in range(count)])


def team_speedup(cards: list[Card]) -> float:
    """Cards get equal shares of the work, so the slowest sets the pace of all."""
    return len(cards) * min((card.speedup for card in cards), default=0)


def best_cards() -> list[Card]:
    """The cards that are quickest together: all, but for any that would hold the others back."""
    found = driver()
    cards = sorted(found.cards if found else [], key=lambda card: -card.speedup)
    return max((cards[:count] for count in range(len(cards) + 1)), key=team_speedup)


def torch_build() -> str:
    """The text in which torch states its version and that of its CUDA; empty without torch."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return ""
    try:
        return Path(spec.origin).with_name("version.py").read_text()
    except OSError:
        return ""


def _torch_cuda() -> int | None:
    """The major version of CUDA that torch was built for."""
    found = re.search(r"""^cuda\b[^=\n]*= *['"]([0-9]+)""", torch_build(), re.MULTILINE)
    return int(found[1]) if found else None


def _triton_release() -> tuple[int, ...]:
    """torch's nightly builds bring Triton under another name, and are new enough."""
    try:
        return tuple(map(int, re.findall("[0-9]+", version("triton"))[:2]))
    except PackageNotFoundError:
        return _LEAST_TRITON


def obstacle() -> str:
    """What is missing, with its remedy; empty if nothing is."""
    if missing := extras.missing("cuda"):
        return f"it needs {' and '.join(missing)}. {extras.remedy('cuda')}"
    found, built = driver(), _torch_cuda()
    if found is None:
        return "this machine has no NVIDIA driver. Run the command where there is a GPU"
    if not found.cards:
        return "the driver finds no CUDA device. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if built is None:
        return "this torch was built without CUDA. Install a CUDA build of it"
    if _triton_release() < _LEAST_TRITON:
        return f"it needs Triton 3.3, as older ones abort the process. {extras.remedy('cuda')}"
    supported = found.version // 1000
    if built > supported:
        return (
            f"this torch needs a driver for CUDA {built}, and the driver here is for CUDA "
            f"{supported}. Update the driver, or install a torch built for CUDA {supported}"
        )
    return ""


class CardFault(Exception):
    """The cards cannot do the search. Its text is a cause and a remedy, as `obstacle` gives."""
