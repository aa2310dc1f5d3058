"""Both filters, in the same cases: on the CPU device, under Triton's interpreter, and on a GPU."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle

import pytest

from stream.neighbours.cuda.engine import DEVICES_VARIABLE
from tests.gpu import ON_A_GPU
from tests.stream.neighbours.cuda import cases
from tests.stream.neighbours.joining import EVERY_KIND
from tests.streams import KINDS

METRICS = "cosine", "euclidean"
ON_A_CARD = [pytest.param(f"{path} cuda:0", marks=ON_A_GPU) for path in ("torch", "triton")]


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
    params=["torch cpu", pytest.param("triton cpu", marks=pytest.mark.slow), *ON_A_CARD]
)
def run(request):
    interpreted = request.param == "triton cpu"
    call = request.getfixturevalue("interpreter") if interpreted else lambda f, *a: f(*a)

    def run(case, *arguments):
        return call(case, *request.param.split(), *arguments)

    run.interpreted, run.on_a_gpu = interpreted, "cuda" in request.param
    return run


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("run", ["torch cpu", *ON_A_CARD], indirect=True)
def test_equals_a_plain_loop_and_the_cpus_bits(run, kind, metric):
    run(cases.property_cases, kind, metric, None if run.on_a_gpu else 3)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "metric"), list(zip(KINDS, cycle(METRICS))))
def test_the_interpreted_kernel_does_too(interpreter, kind, metric):
    """The kernel sees only codes and knows no metric, so each kind of stream takes one."""
    interpreter(cases.property_cases, "triton", "cpu", kind, metric, 1, 250)


@pytest.mark.parametrize(("dim", "k", "processors"), [(5, 16, 1), (256, 40, 1), (300, 1, 4)])
def test_a_filter_leaves_out_nothing_below_its_floor(run, dim, k, processors):
    run(cases.filter_case, dim, k, 3 if run.interpreted else -1, processors)


def test_a_cloud_that_rounding_merges_is_swept(run):
    run(cases.unresolved_cloud, 300 if run.interpreted else 1500)


@pytest.mark.slow
def test_every_shape_under_the_interpreter(interpreter):
    from stream.neighbours.cuda.fused import SHAPES

    for shape in range(1, len(SHAPES)):
        interpreter(cases.filter_case, "triton", "cpu", 64, 16, shape, 1, 20)
    # Enough queries for both halves of a staggered program, and a second program; and two parts.
    interpreter(cases.filter_case, "triton", "cpu", 64, 16, 0, 4, 270)


@pytest.mark.slow
def test_the_engine_takes_the_kernel_under_the_interpreter(interpreter):
    assert interpreter(cases.chosen_by_the_engine) == "triton"


@pytest.mark.parametrize("shape", [0, 3])
@pytest.mark.parametrize("processors", [40, 108, 132])
def test_a_block_fills_the_card_however_many_cards_share_it(shape, processors):
    from stream.neighbours.cuda.fused import SHAPES, Fused

    kernel = Fused(SHAPES[shape], processors)
    for cards in range(1, 9):
        queries = 65_536 // cards
        programs = -(-queries // kernel.shape.queries) * kernel.parts(queries, 2**20, 16)
        assert programs / (-(-programs // processors) * processors) >= 0.9
