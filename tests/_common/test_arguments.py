"""The conversion of users' arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from densor._common.arguments import as_array
from densor._common.pytrees import is_inexact, partition

TABLE = [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (TABLE, np.int64),
        (np.array(TABLE, ">f4"), np.float32),
        (np.array(TABLE, ">i2"), np.int16),
        (np.ma.masked_equal(TABLE, 0), np.int64),
        (np.array(TABLE, ">c8"), np.complex64),
        (np.array(TABLE, jnp.bfloat16), jnp.bfloat16),
        (pd.DataFrame(TABLE, dtype="Float64"), np.float64),
        (pd.DataFrame(TABLE, dtype="Int64"), np.int64),
        (pd.DataFrame(TABLE).astype({0: "Int8", 1: "float32"}), np.float64),
        (pd.Series([np.array([1.0, 2.0]), np.array([3.0, 4.0])]), np.float64),
    ],
)
def test_array_likes_become_native_numpy_arrays(value, dtype):
    array = as_array("x", value)
    assert type(array) is np.ndarray
    assert array.dtype == np.dtype(dtype)
    assert array.tolist() == TABLE


def test_arrays_that_jax_accepts_are_not_copied():
    for array in (np.ones(3), np.ones(3, bool), jnp.ones(3)):
        assert as_array("x", array) is array


def test_traced_values_pass_alone_and_in_lists():
    found = jax.jit(lambda x: as_array("x", x) * as_array("y", [x, 3.0]))(2.0)
    assert found.tolist() == [4, 6]


@pytest.mark.parametrize("dtype", ["Float32", "Int64"])
def test_a_missing_value_in_a_series_becomes_nan(dtype):
    np.testing.assert_array_equal(as_array("x", pd.Series([1, None], dtype=dtype)), [1, np.nan])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("1.5", "holds text"),
        (pd.DataFrame({"a": [1.0], "b": ["2"]}), "holds text"),
        (pd.DataFrame([[1, 2], [3, None]], dtype="Float64"), r"entry \[1, 1\] is <NA>.*missing values"),
        ([1.0, None], r"entry \[1\] is None"),
        ([[1, 2], [3]], "ragged list"),
        ({"a": 1}, "not dict"),
        (np.array([1], "m8[s]"), "timedelta64"),
        (np.array([1], "M8[s]"), "datetime64"),
        (np.ma.masked_equal([1, 2], 2), "masked array"),
    ],
)
def test_what_is_not_numbers_is_refused_by_name(value, message):
    with pytest.raises(TypeError, match=f"`data`.*{message}"):
        as_array("data", value)


def test_big_endian_leaves_of_a_pytree_can_cross_jit():
    tree = {"image": np.array([1, 2], ">f4"), "count": np.array(3, ">i2"), "name": "scan"}
    product = jax.jit(lambda packed: packed.combine()["image"] * packed.combine()["count"])
    assert product(partition(tree)).tolist() == [3, 6]
    assert [leaf.dtype for leaf in partition(tree, is_inexact).leaves] == [np.float32]
