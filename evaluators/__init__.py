"""From a stream to numbers: replay it, and score online heads on a_t and IR_h."""

from evaluators.replaying import replay
from evaluators.results import Result, Run

__all__ = ["Result", "Run", "replay"]
