"""Wherever Ctrl-C or SIGTERM lands, the command stops, cleans up and prints no traceback."""

import ctypes
import subprocess
import sys
import time
import weakref
from contextlib import suppress
from signal import ITIMER_REAL, SIG_IGN, SIGINT, SIGTERM, getitimer, getsignal, raise_signal, signal

import pytest

from stream import InputError
from stream.runtime.progress import log
from stream.runtime.terminal import reporting

pytestmark = pytest.mark.usefixtures("interruptible")


class Thing:
    pass


def in_a_weakref_callback(send):
    thing = Thing()
    reference = weakref.ref(thing, lambda _: send())
    del thing
    assert reference() is None


def in_a_finaliser(send):
    type("Finalised", (), {"__del__": lambda _: send()})()


def in_a_callback_from_c(send):
    ctypes.CFUNCTYPE(None)(send)()


def caught(send):
    with suppress(BaseException):
        send()


def blamed_on_the_input(send):
    try:
        send()
    except BaseException:
        log.error("It failed.")
        raise InputError("The file is damaged.") from None


@pytest.mark.parametrize("number", [SIGINT, SIGTERM])
@pytest.mark.parametrize(
    "place",
    [in_a_weakref_callback, in_a_finaliser, in_a_callback_from_c, caught, blamed_on_the_input],
)
def test_a_stop_is_never_lost(place, number, capfd, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    monkeypatch.setattr("stream.runtime.signals._PATIENT_SECONDS", 600)
    before, steps = getsignal(number), []

    def command():
        try:
            place(lambda: raise_signal(number))
            time.sleep(60)
            steps.append("went on")
        finally:
            raise_signal(number)  # Neither a repeat nor the timer cuts the clean-up short.
            time.sleep(0.03)
            steps.append("cleaned up")

    with pytest.raises(SystemExit) as stop, reporting():
        command()
    assert (stop.value.code, steps, capfd.readouterr().err) == (128 + number, ["cleaned up"], "")
    assert (getsignal(number), getitimer(ITIMER_REAL)) == (before, (0, 0))


def test_a_stop_that_is_caught_at_the_very_end_still_sets_the_status(monkeypatch):
    monkeypatch.setattr("stream.runtime.signals._AGAIN_SECONDS", 600)
    with pytest.raises(SystemExit, match="143"), reporting():
        caught(lambda: raise_signal(SIGTERM))


def test_an_ignored_signal_stays_ignored_and_other_faults_in_finalisers_are_shown(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (seen := []).append)
    signal(SIGINT, SIG_IGN)
    with reporting():
        raise_signal(SIGINT)
        in_a_finaliser(lambda: 1 / 0)
    assert [happening.exc_type for happening in seen] == [ZeroDivisionError]


STUCK = """
import signal, time
from stream.runtime import signals

signals._PATIENT_SECONDS = 0
with signals.Stoppable():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        time.sleep(600)
"""


@pytest.mark.slow
def test_a_slow_clean_up_can_be_cut_short():
    with subprocess.Popen([sys.executable, "-c", STUCK], stderr=subprocess.PIPE) as process:
        assert b"Ctrl-C to stop at once" in process.stderr.readline()
        process.send_signal(SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", -SIGINT)
