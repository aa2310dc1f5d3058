"""From a stream to numbers: replay it, and score online heads on a_t and IR_h."""

from evaluators.checking import check_head
from evaluators.heads.adapters import RiverHead, SklearnHead, TorchHead
from evaluators.heads.specs import Head
from evaluators.replaying import replay
from evaluators.results import Result, Run

__all__ = ["Head", "Result", "RiverHead", "Run", "SklearnHead", "TorchHead", "check_head", "replay"]
