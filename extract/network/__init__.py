"""Pixels to features. Only this package imports torch."""
