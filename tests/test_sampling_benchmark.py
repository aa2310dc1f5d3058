"""The sampler behind `scripts/benchmark threads`, on jobs whose shares are known."""

import hashlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts.benchmarks.sampling import sampled

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Needs /proc")]
DATA = bytes(2**24)


def without_gil(cpu_seconds):
    until = time.thread_time() + cpu_seconds
    while time.thread_time() < until:
        hashlib.sha256(DATA)


def with_gil(cpu_seconds):
    until = time.thread_time() + cpu_seconds
    while time.thread_time() < until:
        sum(range(100_000))


def on_eight_threads(job):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(job, [0.15] * 8))


def test_one_thread_is_alone_and_its_line_is_named():
    samples = sampled(lambda: without_gil(0.6))
    assert samples.alone > 0.5 > samples.under_gil
    assert samples.places.most_common(1)[0][0].endswith(" without_gil")


def test_threads_that_wait_for_a_core_have_work():
    samples = sampled(lambda: on_eight_threads(without_gil))
    assert samples.either < 0.5
    assert samples.projected_speed_up > 2


def test_threads_in_python_gain_nothing():
    samples = sampled(lambda: on_eight_threads(with_gil))
    assert samples.under_gil > 0.8
    assert samples.projected_speed_up < 1.25
