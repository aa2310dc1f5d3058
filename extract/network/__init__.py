"""Pixels to features: the backbone, the devices that run it, and the projector."""
