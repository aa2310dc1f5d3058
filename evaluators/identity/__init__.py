"""Scores of embeddings on identities that were never trained on."""

from evaluators.identity.api import score_retrieval

__all__ = ["score_retrieval"]
