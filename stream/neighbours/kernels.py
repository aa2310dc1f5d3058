"""The former home of `exact.filters`, from which some tests still import."""

from stream.kernels.cpu import KERNEL_VARIABLE
from stream.neighbours.exact.filters import available_kernels

__all__ = ["KERNEL_VARIABLE", "available_kernels"]
