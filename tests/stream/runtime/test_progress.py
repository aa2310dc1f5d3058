from types import SimpleNamespace

import pytest

from stream.runtime import progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    return clock


def test_time_left_follows_the_work_and_the_rate_follows_the_rows(clock):
    shown = []
    task = progress.Task(1000, lambda _, text: shown.append(text))
    clock.now = 10
    task.advance(500, 250)
    assert shown == ["25%, 500 rows at 50 rows/s, 0:00:30 left"]


def test_a_resumed_task_is_paced_by_its_new_work_alone(clock):
    shown = []
    task = progress.Task(1000, lambda _, text: shown.append(text))
    clock.now = 1
    task.advance(9000, 100)
    task.resume()
    clock.now = 600
    task.advance(0, 100)
    clock.now = 610
    task.advance(500, 200)
    assert shown[1:] == [
        "10%, 9,000 rows",
        "20%, 9,000 rows",
        "40%, 9,500 rows at 50 rows/s, 0:00:30 left",
    ]
