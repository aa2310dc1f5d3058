"""Scores of embeddings on identities that were never trained on."""

from evaluators.identity.arrays import score_retrieval

__all__ = ["score_retrieval"]
