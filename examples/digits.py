"""The handwritten digits that scikit-learn bundles (Alpaydin and Kaynak, UCI repository)."""

import numpy as np
from sklearn.datasets import load_digits

Examples = tuple[np.ndarray, np.ndarray]


def load() -> tuple[Examples, Examples, Examples]:
    """Returns the training, validation and test parts: 8 by 8 images from 0 to 1, and labels."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    parts = np.split(order, [1200, 1450])
    return tuple(
        ((digits.images[rows] / 16).astype("float32"), digits.target[rows]) for rows in parts
    )
