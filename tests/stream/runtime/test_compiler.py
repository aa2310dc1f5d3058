import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core.compiler_lock import global_compiler_lock

from stream.runtime import compiler


def test_the_clock_stands_still_in_the_compiler(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(compiler, "perf_counter", lambda: now[0])
    started = compiler.work_clock()
    now[0] += 1
    with global_compiler_lock:
        now[0] += 8
        with global_compiler_lock:  # A function that it calls.
            now[0] += 16
        during = compiler.work_clock()
    now[0] += 2
    assert round(during - started, 6) == 1
    assert round(compiler.work_clock() - started, 6) == 3


COMPILED = "from stream.runtime.compiler import compiled\n{}\n@compiled\ndef {}():\n    return {}\n"


@pytest.mark.slow
def test_an_edit_to_a_callee_in_another_package_is_compiled(tmp_path):
    runtime = Path(compiler.__file__).parent
    shutil.copytree(runtime, tmp_path / "stream/runtime", ignore=shutil.ignore_patterns("*.pyc"))
    (tmp_path / "evaluators").mkdir()
    for package in "stream", "evaluators":
        (tmp_path / package / "__init__.py").touch()
    caller = COMPILED.format("from stream.middle import middle", "caller", "middle()")
    (tmp_path / "evaluators/caller.py").write_text(caller)
    middle = COMPILED.format("from stream import callee", "middle", "callee.value()")
    (tmp_path / "stream/middle.py").write_text(middle)

    def result_and_cache_hits(value):
        (tmp_path / "stream/callee.py").write_text(COMPILED.format("", "value", value))
        code = "from evaluators.caller import caller as f; print(f(), len(f.stats.cache_hits))"
        settings = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-B", "-c", code]
        return subprocess.check_output(command, cwd=tmp_path, env=settings, text=True).split()

    assert list(map(result_and_cache_hits, [1, 1, 2])) == [["1", "0"], ["1", "1"], ["2", "0"]]


_FIRST_REPLAY = """
import sys
import numpy as np
from evaluators import replay
from stream import from_arrays
from stream.runtime import compiler

now = [0]
compiler.perf_counter = lambda: now[0]  # Time passes only while a module is imported.
sys.addaudithook(lambda event, _: now.__setitem__(0, now[0] + (event == "import")))
rows = from_arrays(np.random.default_rng(0).normal(size=(600, 4)), np.arange(600) % 5)
print(*(int(result.seconds) for result in replay(rows, ["ncm", "sgd", "knn"]).results), now[0] > 0)
"""


@pytest.mark.slow
def test_the_first_head_is_not_charged_for_what_numba_loads():
    output = subprocess.run([sys.executable, "-c", _FIRST_REPLAY], capture_output=True, text=True)
    assert output.stdout.split() == ["0", "0", "0", "True"], output.stderr


DESCENT = """
import numpy as np
from evaluators.heads.row_steps import Descent, step_through
for dim, classes in (12, 7), (21, 40), (100, 13):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(63, dim)).astype("f"), np.arange(63) % classes
    weights, biases = np.zeros((classes, dim), "f"), np.zeros(classes, "f")
    model = Descent(weights, biases, True, 0, np.full(63, 0.1, "f"), 1.0, False)
    step_through(model, x, y, x[:0], y[:0], None)
    print(model.weights.tobytes().hex())
"""


@pytest.mark.slow
def test_the_run_that_compiles_rounds_as_those_that_load_the_cache(tmp_path):
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, again = (
        subprocess.check_output([sys.executable, "-c", DESCENT], env=settings) for _ in range(2)
    )
    assert len(set(first)) > 16  # Every hexadecimal digit, and the end of a line.
    assert first == again
