"""Ctrl-C and SIGTERM unwind a command, so that its partial files are removed.

Python raises a signal's exception wherever the main thread happens to be. In a finaliser or a
callback from C it is printed and dropped, and a library may catch it or turn it into another. So
the request is remembered, and a timer raises it again until the command is unwinding.
"""

import contextlib
import os
import signal
import sys
import time
from types import FrameType

_AGAIN_SECONDS, _PATIENT_SECONDS = 0.01, 2.0


class _Stop(KeyboardInterrupt):
    """What a signal raises. A SystemExit from within a head would count as the head's failure."""


def _is_unwinding() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, _Stop):
        error = error.__context__
    return error is not None


def _would_skip_a_clean_up(frame: FrameType | None) -> bool:
    """Whether `frame` is between the two halves of a context manager, or under this file."""
    if frame is not None and frame.f_globals is vars(contextlib):
        return True
    while frame is not None and frame.f_globals is not globals():
        frame = frame.f_back
    return frame is not None


class Stoppable:
    """Once a stop is asked for, the block ends with that signal's status, whatever it raises."""

    def __init__(self) -> None:
        self.asked = 0  # The signal's number.
        self._since, self._offered = 0.0, False
        self._undo, self._hook = contextlib.ExitStack(), sys.unraisablehook

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.asked:
            self.asked, self._since = number, time.monotonic()
            self._undo.callback(self._stop_timer, signal.signal(signal.SIGALRM, self._handle))
            signal.setitimer(signal.ITIMER_REAL, _AGAIN_SECONDS, _AGAIN_SECONDS)
        elif number != signal.SIGALRM and self._offered:  # Launchers send the first one twice.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not self._offered and time.monotonic() - self._since > _PATIENT_SECONDS:
            self._offered = True
            with contextlib.suppress(OSError):  # Not print, which this may have interrupted.
                os.write(2, b"Stopping. Press Ctrl-C to stop at once; finished work is kept.\n")
        if not _is_unwinding() and not _would_skip_a_clean_up(frame):
            raise _Stop

    @staticmethod
    def _stop_timer(earlier: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        # By default a tick that is still on its way would end the process.
        signal.signal(signal.SIGALRM, earlier if callable(earlier) else lambda *_: None)

    def _unraisable(self, happening: "sys.UnraisableHookArgs") -> None:
        if not self.asked:
            self._hook(happening)

    def __enter__(self) -> "Stoppable":
        sys.unraisablehook = self._unraisable
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:  # As for a job in the background.
                self._undo.callback(signal.signal, number, signal.signal(number, self._handle))
        return self

    def __exit__(self, *_error: object) -> None:
        self._undo.close()
        sys.unraisablehook = self._hook
        if self.asked:
            raise SystemExit(128 + self.asked) from None
