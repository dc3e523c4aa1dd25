"""Truncated SVD of a sparse matrix, by subspace iteration.

`scipy.sparse.linalg.svds` is not a drop-in replacement. It iterates to convergence, so it returns other vectors,
which would change every list. On a synthetic 100,000 x 30,000 matrix with a million entries, it took 2.7 times the
CPU time for 64 vectors that captured 0.8% more of the squared norm. It also rejects a vector count at or above the
smaller dimension, which small catalogues need.
"""

import numpy as np
from scipy.sparse import csr_array

_OVERSAMPLING = 16  # extra vectors to iterate, so that the requested ones converge faster


def compute_right_singular_vectors(
    matrix: csr_array, vector_count: int, iterations: int, rng: np.random.Generator, precision: type = np.float32
) -> np.ndarray:
    """Return float32 (columns, `vector_count`), with the leading vector last. Vectors beyond the rank are zero."""
    tolerance = 1e-6 if precision is np.float32 else 1e-12  # relative to the largest eigenvalue
    basis = rng.standard_normal((matrix.shape[1], vector_count + _OVERSAMPLING), np.float32)
    for _ in range(iterations):
        basis = (matrix.T @ (matrix @ basis)).astype(precision, copy=False)
        eigenvalues, eigenvectors = np.linalg.eigh((basis.T @ basis).astype(np.float64))
        scales = np.where(eigenvalues > tolerance * eigenvalues[-1], np.maximum(eigenvalues, 1e-300) ** -0.5, 0)
        basis = (basis @ (eigenvectors * scales).astype(precision)).astype(np.float32, copy=False)
    return basis[:, -vector_count:]
