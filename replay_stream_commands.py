"""The installed commands' entry points, which make the process ready before importing anything.

Importing a command takes a moment, in which Python would answer Ctrl-C with a traceback. Nothing
has been written by then, so the signal may simply end the process. This module stands outside the
packages because importing any of them is part of that moment.
"""

import os
import signal
import sys
from collections.abc import Callable
from importlib import import_module

MODULES = {
    "extract_features": "extract.cli",
    "feature_store": "stream.cli",
    "replay_report": "evaluators.report.cli",
    "replay_stream": "evaluators.cli",
    "score_identities": "evaluators.identity.cli",
    "train_continual": "extract.continual.cli",
}


def _reserve_standard_files() -> None:
    """If one is closed, the next file opened would take its number, and receive its messages."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _entry_point(command: str) -> Callable[[], object]:
    def start() -> object:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until the command installs its own.
        _reserve_standard_files()
        from stream.runtime.progress import lossy_stderr

        sys.stderr = lossy_stderr()  # For libraries and users' heads too, and the flush at exit.
        return import_module(MODULES[command]).main()

    return start


extract_features = _entry_point("extract_features")
feature_store = _entry_point("feature_store")
replay_report = _entry_point("replay_report")
replay_stream = _entry_point("replay_stream")
score_identities = _entry_point("score_identities")
train_continual = _entry_point("train_continual")
