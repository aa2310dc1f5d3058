"""Which of our vector kernels this CPU can run."""

import os

from numba.core.registry import cpu_target

from stream.errors import InputError

KERNEL_VARIABLE = "REPLAY_STREAM_KERNEL"
_NEEDS = {  # The fastest comes first.
    "vnni": {"+avx512vnni", "+avx512bw"},
    "avx512": {"+avx512bw"},
    "avx2": {"+avx2"},
    "blas": set(),
}


def kernel_names() -> list[str]:
    """The kernels that run here, fastest first."""
    # The features numba compiles for: the host's, unless its NUMBA_CPU_* settings say otherwise.
    features = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
    return [name for name, needs in _NEEDS.items() if needs <= features]


def chosen_kernel_name() -> str:
    """The fastest kernel, or the one that the environment names."""
    names = kernel_names()
    name = os.environ.get(KERNEL_VARIABLE) or names[0]
    if name not in names:
        raise InputError(
            f"{KERNEL_VARIABLE} is '{name}', which this CPU cannot run. "
            f"Unset it, or set it to one of: {', '.join(names)}."
        )
    return name
