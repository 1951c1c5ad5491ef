"""Which leaves of a pytree count as arrays."""

import jax.numpy as jnp
import numpy as np
import pytest

from densor._common.pytrees import is_array


@pytest.mark.parametrize("dtype", [bool, np.uint8, ">f8", jnp.bfloat16, np.complex64])
def test_numpy_arrays_of_numbers_are_arrays(dtype):
    assert is_array(np.zeros(2, dtype))


@pytest.mark.parametrize("dtype", ["U1", "S1", np.dtypes.StringDType(), object, "datetime64[s]", "timedelta64[s]"])
def test_numpy_arrays_of_anything_else_are_not(dtype):
    assert not is_array(np.zeros(2, dtype))
