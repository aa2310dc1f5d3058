"""From a stream to numbers: replay it, and score online heads on a_t and IR_h."""

from evaluators.check_head import check_head
from evaluators.heads.adapters import RiverHead, SklearnHead, TorchHead
from evaluators.heads.spec import Head
from evaluators.replay import replay
from evaluators.report.api import make_report
from evaluators.results import Result
from evaluators.run import Run
from evaluators.run_folder import load_run
from evaluators.study import run_study

__all__ = [
    "Head",
    "Result",
    "RiverHead",
    "Run",
    "SklearnHead",
    "TorchHead",
    "check_head",
    "load_run",
    "make_report",
    "replay",
    "run_study",
]
