"""Where a warning points."""

import numpy as np
import pytest
from helpers import EAGER, Tape, counting


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"epochs": 2}, "ran out"),
        ({"x": lambda: [np.array([[0.5, 2**24 + 1]], object)]}, "lose digits"),
    ],
)
def test_a_warning_from_any_depth_names_the_line_of_the_call(arguments, words):
    with pytest.warns(UserWarning, match=words) as caught:
        Tape().fit_custom(**{"x": counting(2), **arguments, **EAGER})
    assert [warning.filename for warning in caught if warning.category is UserWarning] == [__file__]
