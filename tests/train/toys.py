"""A small regression problem and ways to compare pytrees, for the training tests and their child processes."""

import sys
from pathlib import Path

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import or_one
from numpy.testing import assert_allclose

from densor import train

TIMEOUT = 300  # A wait of this many seconds counts as a hang. Nothing here needs nearly as long.
ADAM = optax.adam(0.05)
_random = np.random.RandomState(0)
ROWS = {"x": _random.randn(40, 3).astype(np.float32), "y": _random.randn(40).astype(np.float32)}
MODEL = {"w": np.array([0.5, -1.0, 2.0], np.float32), "b": np.array(0.25, np.float32)}


def squared_error(model, batch, key):
    return jnp.mean((batch["x"] @ model["w"] + model["b"] - batch["y"]) ** 2)


def noisy_error(model, state, batch, key):
    """A loss that uses the key, a state and metrics, so that a run which loses any of them gives another result."""
    x = batch["x"] * jax.random.bernoulli(key, 0.8, batch["x"].shape) - state["mean"]
    loss = squared_error(model, {**batch, "x": x}, key)
    return (loss, {"size": jnp.abs(x).mean()}), {"mean": 0.9 * state["mean"] + 0.1 * batch["x"].mean(0)}


def batch_at(step):
    return jax.tree.map(lambda x: x.take(np.arange(8) + 7 * step, axis=0, mode="wrap"), ROWS)


def fit_plain(data=batch_at, *, loss=squared_error, model=MODEL, optimizer=ADAM, **options):
    defaults = {"key": jax.random.key(0), "steps": 12, "devices": or_one(4)}
    return train.fit(loss, model, data, optimizer, **{**defaults, **options})


def fit_noisy(data=ROWS, **options):
    defaults = {"state": {"mean": np.zeros(3, np.float32)}, "has_aux": True, "batch_size": 8}
    return fit_plain(data, loss=noisy_error, **{**defaults, **options})


def contents(result):
    """Return the fields of a `FitResult` as a pytree that can be compared."""
    return result.model, result.state, result.opt_state, result.losses, result.metrics, result.skipped


def _pairs(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        yield jax.tree_util.keystr(path), _on_host(a), _on_host(b)


def _on_host(x):
    is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def assert_close(actual, expected, tolerance=1e-5):
    """Compare two pytrees. The default tolerance is about a hundred roundings in float32 of numbers near 1."""
    for name, a, b in _pairs(actual, expected):
        assert a.shape == b.shape, name
        assert_allclose(a.astype(complex), b.astype(complex), rtol=tolerance, atol=tolerance, err_msg=name)


def assert_identical(actual, expected):
    for name, a, b in _pairs(actual, expected):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), f"{name}: {a} is not {b}"


def child_environment():
    return helpers.child_environment(JAX_PLATFORMS="cpu")


def script(name):
    return [sys.executable, str(Path(__file__).with_name(name))]
