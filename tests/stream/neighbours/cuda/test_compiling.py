"""The kernel compiles ahead of time, down to machine code, with no GPU or driver."""

import re
import subprocess

import pytest

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from stream.neighbours.cuda.fused import SHAPES  # noqa: E402

pytestmark = pytest.mark.slow
POINTERS = ["*fp16", "*i32", "*fp32", "*fp16", "*fp32", "*fp32", "*i32"]
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # The most for one program.


def compiled(architecture, shape, width, parts):
    """As a launch would: torch's tensors are aligned."""
    constants = shape.constants(width) | {"PARTS": parts}
    kinds = [*POINTERS, "i32"]
    signature = dict(zip(shape.kernel.arg_names, kinds, strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(POINTERS))}
    source = ASTSource(shape.kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), shape.options)


def dumped(kernel, option, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = triton.knobs.nvidia.cuobjdump.path, option, folder / "kernel.cubin"
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("architecture", "shape", "width", "parts"),
    [
        (80, 3, 256, 1),
        (80, 5, 32, 43),
        (86, 4, 256, 1),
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
    assert re.search(r"cp\.async\.wait_group\s+[1-9]", kernel.asm["ptx"])  # Some stay in flight.
    assert kernel.metadata.shared <= SHARED_BYTES[architecture]
    usage = dumped(kernel, "-res-usage", tmp_path)
    assert int(re.search(r"STACK:(\d+)", usage)[1]) <= 16  # Bytes of spilled registers.


def test_on_sm_90_the_minima_are_taken_while_a_product_runs(tmp_path):
    code = dumped(compiled(90, SHAPES[0], 256, 2), "-sass", tmp_path)
    letters = {"HGMMA": "p", "WARPGROUP.DEPBAR": "|", "FMNMX": "m"}  # Product, wait and minimum.
    order = "".join(letters[name] for name in re.findall("|".join(letters), code))
    step = re.search(r"p{16}\|([pm]+)", order)  # One half's product, its wait, and what follows.
    assert step[1].count("p") == 16
    assert step[1].count("m") >= 64
