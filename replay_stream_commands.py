"""The installed commands' entry points.

Importing a command takes a moment, in which Python would answer Ctrl-C with a traceback. Nothing
has been written by then, so the signal may simply end the process. This module stands outside the
packages because importing any of them is part of that moment.
"""

import signal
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


def _entry_point(command: str) -> Callable[[], object]:
    def start() -> object:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until the command installs its own.
        return import_module(MODULES[command]).main()

    return start


extract_features = _entry_point("extract_features")
feature_store = _entry_point("feature_store")
replay_report = _entry_point("replay_report")
replay_stream = _entry_point("replay_stream")
score_identities = _entry_point("score_identities")
train_continual = _entry_point("train_continual")
