"""Whether torch could use a CUDA device, found without the seconds that importing it takes."""

import ctypes
import re
from importlib.util import find_spec
from pathlib import Path

from stream.runtime import extras


def _torch_cuda() -> int | None:
    """The major version of CUDA that torch was built for."""
    if not (spec := find_spec("torch")) or not spec.origin:
        return None
    try:
        text = Path(spec.origin).with_name("version.py").read_text()
    except OSError:
        return None
    found = re.search(r"""^cuda\b[^=\n]*= *['"]([0-9]+)""", text, re.MULTILINE)
    return int(found[1]) if found else None


def _driver() -> tuple[int, int] | None:
    """The devices that this process may use, and the driver's major version of CUDA."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    devices, version = ctypes.c_int(0), ctypes.c_int(0)
    cuda.cuDriverGetVersion(ctypes.pointer(version))
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.pointer(devices)):  # 0 is success.
        return 0, version.value // 1000
    return devices.value, version.value // 1000


def obstacle() -> str:
    """What is missing, with its remedy; empty if nothing is."""
    if missing := extras.missing("gpu"):
        return f"it needs {' and '.join(missing)}. {extras.remedy('gpu')}"
    if (driver := _driver()) is None:
        return "this machine has no NVIDIA driver. Run the command where there is a GPU"
    if not driver[0]:
        return "the driver finds no CUDA device. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if (built := _torch_cuda()) is None:
        return "this torch was built without CUDA. Install a CUDA build of it"
    if built > driver[1]:
        return (
            f"this torch needs a driver for CUDA {built}, and the driver here is for CUDA "
            f"{driver[1]}. Update the driver, or install a torch built for CUDA {driver[1]}"
        )
    return ""
