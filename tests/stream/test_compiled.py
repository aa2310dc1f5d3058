from numba.core.compiler_lock import global_compiler_lock

from stream.runtime import compiler as compiled


def test_the_clock_stands_still_in_the_compiler(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(compiled, "perf_counter", lambda: now[0])
    started = compiled.work_clock()
    now[0] += 1
    with global_compiler_lock:
        now[0] += 8
        with global_compiler_lock:  # A function that it calls.
            now[0] += 16
        during = compiled.work_clock()
    now[0] += 2
    assert round(during - started, 6) == 1
    assert round(compiled.work_clock() - started, 6) == 3
