"""The comparison on which most other tests rest can fail."""

import math

import numpy as np
import pytest
from helpers import assert_close


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ({"loss": [math.nan]}, {"loss": [math.nan]}),
        (np.array([]), 1.0),
        (np.ones((2, 1)), 1.0),
        ([1.0], [1.0, 1.0]),
        ({"a": 1}, {"a": 1, "b": 1}),
        (1.001, 1.0),
    ],
)
def test_assert_close_refuses(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(actual, expected)
