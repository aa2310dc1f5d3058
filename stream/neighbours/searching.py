"""The former home of `exact.join`, from which a test still imports."""

from stream.neighbours.exact.join import ExactJoin

__all__ = ["ExactJoin"]
