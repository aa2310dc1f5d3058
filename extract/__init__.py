"""Images to features: a frozen backbone and a projector, run once over a source into a store."""

from extract.api import extract_features
from extract.continual.api import train_continual
from extract.settings import Settings

__all__ = ["Settings", "extract_features", "train_continual"]
