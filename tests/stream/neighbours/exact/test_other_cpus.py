"""numba compiles for whichever CPU its settings name, which reaches CPUs other than this one."""

import os
import platform
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
COMPILE_VNNI = """
import numba
from numba import float32, int64, uint8, uint32
from stream.neighbours.exact.filters import available_kernels
from stream.neighbours.exact.register_tile import Vnni, filter_tile

@numba.njit
def call(tile, codes, starts, terms, panels, bits, at):
    filter_tile(tile, codes, starts, terms, terms, panels, terms, terms, bits, at, at, at)

codes = uint32[:, :, ::1]
tile = numba.typeof(Vnni())
call.compile((tile, codes, uint32[:, ::1], float32[::1], codes, uint8[:, ::1], int64))
print(*available_kernels())
print(call.inspect_asm(call.signatures[0]))
"""
JOIN = """
import hashlib
from evaluators import replay
from stream import from_arrays
from tests.streams import labelled
import sys, pathlib

for metric in ("cosine", "euclidean"):
    store = from_arrays(*labelled(0, 900, 70))
    run = replay(store, "knn", metric=metric, scale="online", cache=sys.argv[1])
print(run.search["kernel"])
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.graph")):
    block = path.read_bytes()
    print(hashlib.sha256(block[:24] + block[32:]).hexdigest())  # Less the search's pace.
"""


def python(program, *arguments, **settings):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, env=os.environ | settings, text=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_the_vnni_kernel_compiles_to_loops_that_stay_in_registers():
    features = "+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
    output = python(COMPILE_VNNI, NUMBA_CPU_NAME="cascadelake", NUMBA_CPU_FEATURES=features)
    assert output.startswith("vnni avx512 avx2 blas")
    loops = [block for block in re.split(r"\n\.LBB\w+:", output) if "vpdpbusd" in block]
    assert loops
    for loop in loops:
        body = loop[loop.index("vpdpbusd") : loop.rindex("vpdpbusd") + 8]
        assert body.count("vpdpbusd") % 48 == 0
        assert not re.search(r"zmm.*\(%rsp\)|\(%rsp\).*zmm", body)


def test_a_cpu_without_vector_extensions_writes_the_same_graph(tmp_path):
    _, *here = python(JOIN, tmp_path / "here").split()
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "REPLAY_STREAM_KERNEL": ""}
    kernel, *there = python(JOIN, tmp_path / "there", **plain).split()
    assert kernel == "blas"
    assert len(here) == 2
    assert there == here
