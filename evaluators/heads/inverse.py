"""The inverse of a positive definite matrix, as a root, which numpy has no routine for."""

import numpy as np

from evaluators.heads.prototypes import Doubles

_SMALL = 32  # From here on, matrix products are quicker than LAPACK's general inverse.


def _invert_triangle(lower: Doubles) -> None:
    """In place, by halves.

    scipy's `dtrtri` runs in a second BLAS, whose threads contend with numpy's. On two threads it
    made a replay of `slda` three times as slow, and one of `fecam` eight times.
    """
    if len(lower) <= _SMALL:
        lower[:] = np.tril(np.linalg.inv(lower))
        return
    half = len(lower) // 2
    first, below, second = lower[:half, :half], lower[half:, :half], lower[half:, half:]
    _invert_triangle(first)
    _invert_triangle(second)
    np.negative(second @ (below @ first), out=below)


def inverse_root(matrix: Doubles) -> Doubles:
    """W, for which W'W is the inverse. Unlike a plain inverse, that stays positive definite.

    It goes through the correlations, so columns may be of any sizes. It raises `LinAlgError` where
    rounding leaves the matrix singular.
    """
    scales = np.diag(matrix) ** -0.5
    correlations = matrix * scales
    correlations *= scales[:, None]
    root = np.asarray(np.linalg.cholesky(correlations), np.float64)
    _invert_triangle(root)
    root *= scales
    return root
