"""Chains that are compiled as one native function.

XLA may abort on an operation that it cannot compile in this way, so the operations are tried in a separate process.
"""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import run_python
from mcmc.densities import assert_moments, sample

from densor import whole_loops


def test_the_listed_operations_give_the_values_and_gradients_of_plain_jax():
    output = run_python(
        "from mcmc import operations; operations.check_densities(); operations.check_with_libraries()",
        JAX_PLATFORMS="cpu",
    )
    assert "reversals" in output and "(32, 32)" in output


def test_sampling_works_with_the_hint_turned_off(monkeypatch):
    monkeypatch.setenv("DENSOR_WHOLE_LOOPS", "0")
    monkeypatch.setattr(whole_loops.hint, "set_xla_metadata", lambda *_, **__: pytest.fail("The hint was given."))
    assert_moments(sample(lambda x: -jnp.sum(x[np.array([0, 0, 1])] ** 2), np.ones(2)).draws, 0, np.array([0.25, 0.5]))
