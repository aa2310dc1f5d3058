"""Stored streams of features: open them, import them, or wrap arrays as one."""

from stream.errors import InputError
from stream.importers.api import import_split
from stream.importers.text import text_encoding
from stream.store.folder import open_store
from stream.store.in_place import from_arrays
from stream.store.model import Split, Store
from stream.synth import synthesise

__all__ = [
    "InputError",
    "Split",
    "Store",
    "from_arrays",
    "import_split",
    "open_store",
    "synthesise",
    "text_encoding",
]
