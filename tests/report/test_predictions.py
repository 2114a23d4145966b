import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from orchestrator.report.predictions import _six_decimals


@given(st.lists(st.floats(0, 1e4, width=32), min_size=1))
@example([-0.0, 0.000307, 0.0])
def test_the_quick_formatting_gives_what_python_gives(values):
    heads, tails = _six_decimals(np.array(values, np.float32), ",")
    assert list(heads + tails) == [f"{abs(value):.6f}," for value in values]
