"""Continual representation learning: train on identities in steps, and embed unseen ones."""
