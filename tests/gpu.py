"""Marks for tests that need a GPU. `scripts/gpu` runs them."""

import pytest

from stream.neighbours.cuda.probe import obstacle

_CAUSE = obstacle().partition(". ")[0]
needs_gpu = pytest.mark.skipif(bool(_CAUSE), reason=f"needs a GPU: {_CAUSE}")
ON_A_GPU = [pytest.mark.gpu, needs_gpu]
