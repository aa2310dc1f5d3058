"""Both filters, in the same cases: on the CPU device, under Triton's interpreter, and on a GPU."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from stream.neighbours.cuda.engine import DEVICES_VARIABLE
from tests.gpu import ON_A_GPU
from tests.stream.neighbours.cuda import cases
from tests.streams import KINDS


@pytest.fixture(scope="module")
def interpreter():
    """Triton reads the variable when it is imported, so this takes a process of its own."""
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"TRITON_INTERPRET": "1", DEVICES_VARIABLE: "cpu"}.items():
                patch.setenv(name, value)
            process.submit(os.getpid).result()
        yield lambda case, *arguments: process.submit(case, *arguments).result()


@pytest.fixture(
    params=[
        "torch cpu",
        "triton cpu",
        pytest.param("torch cuda:0", marks=ON_A_GPU),
        pytest.param("triton cuda:0", marks=ON_A_GPU),
    ]
)
def run(request):
    interpreted = request.param == "triton cpu"
    call = request.getfixturevalue("interpreter") if interpreted else lambda f, *a: f(*a)

    def run(case, *arguments):
        return call(case, *request.param.split(), *arguments)

    run.interpreted, run.on_a_gpu = interpreted, "cuda" in request.param
    return run


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("kind", KINDS)
def test_equals_a_plain_loop_and_the_cpus_bits(run, kind, metric):
    widths, rows = (1, 250) if run.interpreted else (None if run.on_a_gpu else 4, 600)
    run(cases.property_cases, kind, metric, widths, rows)


@pytest.mark.parametrize(("dim", "k", "processors"), [(5, 16, 1), (256, 40, 1), (300, 1, 7)])
def test_a_filter_leaves_out_nothing_below_its_floor(run, dim, k, processors):
    run(cases.filter_case, dim, k, 2 if run.interpreted else -1, processors)


def test_a_cloud_that_rounding_merges_is_swept(run):
    run(cases.unresolved_cloud, 300 if run.interpreted else 1500)


def test_every_shape_under_the_interpreter(interpreter):
    from stream.neighbours.cuda.fused import SHAPES

    for shape in range(len(SHAPES)):
        interpreter(cases.filter_case, "triton", "cpu", 64, 16, shape)


def test_the_engine_takes_the_kernel_under_the_interpreter(interpreter):
    assert interpreter(cases.chosen_by_the_engine) == "triton"


def test_the_benchmark_runs_under_the_interpreter(interpreter):
    pytest.importorskip("faiss")
    said = interpreter(cases.benchmarked)
    assert "No GPU, a dry run" in said
    assert "The graphs are equal" in said
    assert all(name in said for name in ("kernel alone", "torch path", "faiss flat"))
    assert "target 3: MISSED" in said  # The interpreter is no match for BLAS.
