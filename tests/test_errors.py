"""The checks that configs share."""

import pytest

from mimo_jax.errors import UserError
from mimo_jax.model.config import MoEConfig


@pytest.mark.parametrize("width", [0, -1, float("nan"), None])
def test_a_size_that_is_not_above_zero_is_named(width):
    with pytest.raises(UserError, match=f"width must be above 0; got {width}"):
        MoEConfig(experts=4, top_k=2, width=width)
