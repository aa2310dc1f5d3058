"""The kernel compiles ahead of time, down to machine code, with no GPU or driver."""

import re
import subprocess

import pytest

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from stream.neighbours.cuda.fused import SHAPES, least_scores  # noqa: E402

POINTERS = ["*fp16", "*i32", "*fp32", "*fp16", "*fp32", "*fp32", "*i32"]
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # The most for one program.


def compiled(architecture, shape, width, parts):
    """As a launch would: torch's tensors are aligned."""
    constants = shape.constants(width) | {"PARTS": parts}
    kinds = [*POINTERS, "i32"]
    signature = dict(zip(least_scores.arg_names, kinds, strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(POINTERS))}
    source = ASTSource(least_scores, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), shape.options)


@pytest.mark.parametrize(
    ("architecture", "shape", "width", "parts"),
    [
        (80, 0, 256, 1),
        (80, 2, 2048, 2),
        (80, 4, 32, 43),
        (86, 3, 256, 1),
        (90, 0, 256, 2),
        (90, 1, 256, 1),
        (90, 2, 2048, 1),
    ],
)
def test_it_uses_tensor_cores_overlaps_its_loads_and_fits_the_card(
    architecture, shape, width, parts, tmp_path
):
    kernel = compiled(architecture, SHAPES[shape], width, parts)
    product = r"wgmma\.mma_async\S*f32\.f16\.f16" if architecture == 90 else r"mma\S*f32\.f16\.f16"
    assert re.search(product, kernel.asm["ptx"])
    assert "cp.async" in kernel.asm["ptx"]
    assert kernel.metadata.shared <= SHARED_BYTES[architecture]
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"
    usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert int(re.search(r"STACK:(\d+)", usage)[1]) <= 16  # Bytes of spilled registers.
